//go:build linux

// Package repos keeps signed AT Protocol repositories and their firehose in PostgreSQL.
//
// Only records and each repository's newest commit are stored. A Merkle tree follows from its records, so it is
// built when first needed and kept in memory. A commit and its event are written in one transaction.
package repos

import (
	"context"
	"errors"
	"fmt"
	"sync"

	"github.com/bluesky-social/indigo/atproto/syntax"
	"github.com/jackc/pgx/v5"

	"github.com/berth/berth/components/atproto/xrpc"
	"github.com/berth/berth/components/postgres"
	"github.com/berth/berth/internal/refusal"
)

// Store holds the repositories of all of a market's PDSes. It is safe for concurrent use.
type Store struct {
	db *postgres.Pool

	// mu makes writes take turns, so that events become visible in the order of their numbers. It guards heads.
	mu    sync.Mutex
	heads map[syntax.DID]*head

	newsMu sync.Mutex
	news   chan struct{}
}

// Open makes the store's tables if need be.
func Open(ctx context.Context, db *postgres.Pool) (*Store, error) {
	return &Store{db: db, heads: map[syntax.DID]*head{}, news: make(chan struct{})}, db.Migrate(ctx, "repos", `
		CREATE TABLE repos (did text PRIMARY KEY, handle text NOT NULL UNIQUE, pds text NOT NULL, commit bytea NOT NULL, head text NOT NULL, rev text NOT NULL);
		CREATE TABLE records (
			did text REFERENCES repos, collection text, rkey text, cid text NOT NULL, value bytea NOT NULL, PRIMARY KEY (did, collection, rkey));
		CREATE INDEX ON records (collection, did);
		CREATE TABLE events (seq bigint PRIMARY KEY, pds text NOT NULL, at timestamptz NOT NULL DEFAULT now(), frame bytea NOT NULL)`)
}

// Account is a repository's owner and its newest commit.
type Account struct {
	DID    syntax.DID    `json:"did"`
	Handle syntax.Handle `json:"-"`
	// PDS is the name of the server that hosts it.
	PDS    string `json:"-"`
	Head   string `json:"head"`
	Rev    string `json:"rev"`
	Active bool   `json:"active"`
}

const selectAccounts = `SELECT did, handle, pds, head, rev, true FROM repos WHERE $1 IN ('', pds) AND `

// NoRepo is the name of Find's refusal.
const NoRepo = "RepoNotFound"

// Find returns the account that has a DID or a handle. An empty pds stands for every one.
func (s *Store) Find(ctx context.Context, pds string, id syntax.AtIdentifier) (Account, error) {
	rows, _ := s.db.Query(ctx, selectAccounts+`(did = $2 OR handle = $2)`, pds, id.Normalize().String())
	account, err := pgx.CollectOneRow(rows, pgx.RowToStructByPos[Account])
	if errors.Is(err, pgx.ErrNoRows) {
		return account, xrpc.Refuse(NoRepo, "%s has no repository here", id)
	}
	return account, err
}

// Missing reports whether err is Find's refusal.
func Missing(err error) bool {
	refused := refusal.As(err)
	return refused != nil && refused.Name == NoRepo
}

// accounts lists by DID those that have a record in a collection, or all if that is empty.
func (s *Store) accounts(ctx context.Context, pds string, collection syntax.NSID, after string, limit int64) ([]Account, error) {
	rows, _ := s.db.Query(ctx, selectAccounts+`did > $2 AND ($3 = '' OR EXISTS (SELECT FROM records WHERE records.did = repos.did AND collection = $3))
		ORDER BY did LIMIT $4`, pds, after, collection, limit)
	return pgx.CollectRows(rows, pgx.RowToStructByPos[Account])
}

// Record is a stored record.
type Record struct {
	Collection syntax.NSID
	Key        syntax.RecordKey
	CID        string
	// Value is DAG-CBOR.
	Value []byte
}

func (r Record) path() string { return r.Collection.String() + "/" + r.Key.String() }

const selectRecords = `SELECT collection, rkey, cid, value FROM records WHERE did = $1`

func (s *Store) records(ctx context.Context, where string, args ...any) ([]Record, error) {
	rows, _ := s.db.Query(ctx, selectRecords+where, args...)
	records, err := pgx.CollectRows(rows, pgx.RowToStructByPos[Record])
	if err != nil {
		return nil, fmt.Errorf("read records: %w", err)
	}
	return records, nil
}

// Get returns the record at a key, in a list that is empty if there is none.
func (s *Store) Get(ctx context.Context, did syntax.DID, collection syntax.NSID, key syntax.RecordKey) ([]Record, error) {
	return s.records(ctx, ` AND collection = $2 AND rkey = $3`, did, collection, key)
}

// List returns a collection's records after a key, from the highest key down unless ascending.
func (s *Store) List(ctx context.Context, did syntax.DID, collection syntax.NSID, after syntax.RecordKey, ascending bool, limit int64) ([]Record, error) {
	order := `($3 = '' OR rkey < $3) ORDER BY rkey DESC`
	if ascending {
		order = `rkey > $3 ORDER BY rkey`
	}
	return s.records(ctx, ` AND collection = $2 AND `+order+` LIMIT $4`, did, collection, after, limit)
}

// Collections returns the collections in which a repository has records.
func (s *Store) Collections(ctx context.Context, did syntax.DID) ([]string, error) {
	rows, _ := s.db.Query(ctx, `SELECT DISTINCT collection FROM records WHERE did = $1 ORDER BY 1`, did)
	return pgx.CollectRows(rows, pgx.RowTo[string])
}
