//go:build linux

// Package plc is a directory of did:plc identities. It checks each operation, and keeps one line of history for each DID.
package plc

import (
	"context"
	"encoding/json"
	"fmt"
	"log/slog"
	"net/http"
	"sync"

	"github.com/bluesky-social/indigo/atproto/identity"
	"github.com/bluesky-social/indigo/atproto/syntax"
	"github.com/jackc/pgx/v5"

	"github.com/berth/berth/components/atproto/xrpc"
	"github.com/berth/berth/components/postgres"
	"github.com/berth/berth/internal/refusal"
)

// Anyone who reaches a directory may write to it, so these bound what strangers can store.
const (
	maxHistory    = 100
	maxOperations = 10_000
)

// Directory is the store of operations.
type Directory struct {
	db      *postgres.Pool
	writing sync.Mutex
}

// Open makes the directory's table if need be.
func Open(ctx context.Context, db *postgres.Pool) (*Directory, error) {
	return &Directory{db: db}, db.Migrate(ctx, "plc",
		`CREATE TABLE plc_operations (did text, position integer, operation json NOT NULL, PRIMARY KEY (did, position))`)
}

func (d *Directory) history(ctx context.Context, did syntax.DID) ([]Operation, error) {
	rows, _ := d.db.Query(ctx, `SELECT operation FROM plc_operations WHERE did = $1 ORDER BY position`, did)
	history, err := pgx.CollectRows(rows, pgx.RowTo[Operation])
	if err != nil {
		return nil, fmt.Errorf("read the operations of %s: %w", did, err)
	}
	return history, nil
}

// Submit adds an operation to a DID's history.
func (d *Directory) Submit(ctx context.Context, did syntax.DID, op Operation) error {
	d.writing.Lock()
	defer d.writing.Unlock()
	history, err := d.history(ctx, did)
	if err != nil {
		return err
	}
	var last *Operation
	if len(history) > 0 {
		last = &history[len(history)-1]
	}
	if err := op.follows(did, last); err != nil {
		return xrpc.Invalid("%v", err)
	}
	if _, err := d.db.Exec(ctx, `INSERT INTO plc_operations VALUES ($1, $2, $3)`, did, len(history), op); err != nil {
		return fmt.Errorf("store an operation of %s: %w", did, err)
	}
	return nil
}

func (d *Directory) registered(ctx context.Context, did syntax.DID) ([]Operation, error) {
	history, err := d.history(ctx, did)
	if err == nil && len(history) == 0 {
		err = &refusal.Error{Status: http.StatusNotFound, Name: "NotFound", Message: "DID not registered: " + did.String()}
	}
	return history, err
}

// Last returns a DID's newest operation.
func (d *Directory) Last(ctx context.Context, did syntax.DID) (Operation, error) {
	history, err := d.registered(ctx, did)
	if err != nil {
		return Operation{}, err
	}
	return history[len(history)-1], nil
}

// Document returns a DID's document.
func (d *Directory) Document(ctx context.Context, did syntax.DID) (identity.DIDDocument, error) {
	last, err := d.Last(ctx, did)
	return last.document(did), err
}

// Handler serves the directory.
func (d *Directory) Handler(log *slog.Logger) http.Handler {
	mux := xrpc.Mux{ServeMux: http.NewServeMux(), Log: log}
	route := func(pattern string, answer func(*http.Request, syntax.DID) (any, error)) {
		mux.Route(pattern, func(r *http.Request) (any, error) {
			did, err := syntax.ParseDID(r.PathValue("did"))
			if err != nil {
				return nil, xrpc.Invalid("%.200s", err)
			}
			return answer(r, did)
		})
	}
	mux.Route("GET /health", func(r *http.Request) (any, error) { return struct{}{}, d.db.Ping(r.Context()) })
	route("GET /{did}", func(r *http.Request, did syntax.DID) (any, error) { return d.Document(r.Context(), did) })
	route("GET /{did}/log", func(r *http.Request, did syntax.DID) (any, error) { return d.registered(r.Context(), did) })
	route("POST /{did}", d.post)
	return mux
}

func (d *Directory) post(r *http.Request, did syntax.DID) (any, error) {
	text, err := xrpc.Input[json.RawMessage](r)
	if err != nil {
		return nil, err
	}
	op, err := parse(text)
	if err != nil {
		return nil, xrpc.Invalid("the body is not an operation: %.200s", err)
	}
	var count, own int
	if err := d.db.QueryRow(r.Context(), `SELECT count(*), count(*) FILTER (WHERE did = $1) FROM plc_operations`, did).Scan(&count, &own); err != nil {
		return nil, fmt.Errorf("count the operations: %w", err)
	}
	if count >= maxOperations {
		return nil, xrpc.Invalid("this directory is full at %d operations", maxOperations)
	} else if own >= maxHistory {
		return nil, xrpc.Invalid("a DID has at most %d operations here", maxHistory)
	}
	return struct{}{}, d.Submit(r.Context(), did, op)
}
