//go:build linux

package server

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"os"
	"path/filepath"

	"github.com/berth/berth/components/postgres"
	"github.com/berth/berth/components/vault"
	"github.com/berth/berth/internal/accept"
)

// Schema is the first step of the part "vault" of a server's database.
const Schema = `CREATE TABLE kv (parent_path text COLLATE "C" NOT NULL, path text COLLATE "C", key text COLLATE "C", value bytea, PRIMARY KEY (path, key));
CREATE INDEX parent_path_idx ON kv (parent_path)`

const keysFormat = 1

// keys is the secret in the appliance's vault. It names no instance, so that a restore can copy it.
//
// It is stored without keys before the server is initialised, and with them before the server admits anyone. So while it
// has none, the database holds nothing of the tenant's, and an initialisation that was cut short can begin again.
type keys struct {
	Format    int    `json:"format"`
	UnsealKey string `json:"unsealKey,omitempty"`
	RootToken string `json:"rootToken,omitempty"`
	// Copied is true while these are another vault's too. Next are the new ones, from just before the data is replaced.
	Copied bool  `json:"copied,omitempty"`
	Next   *keys `json:"next,omitempty"`
}

func (k keys) complete() bool { return k.UnsealKey != "" }

// parseKeys returns the zero value for no secret.
func parseKeys(secret []byte) (k keys, err error) {
	if secret == nil {
		return k, nil
	}
	// The decoder's message would quote the secret.
	damaged := json.Unmarshal(secret, &k) != nil
	switch {
	case k.Format > keysFormat:
		return keys{}, fmt.Errorf("it has format %d and this Berth knows formats up to %d: run the newer Berth that wrote it", k.Format, keysFormat)
	case damaged || k.Format < 1 || k.complete() != (k.RootToken != ""):
		return keys{}, errors.New("it is damaged: put back the one that Berth wrote, or restore the cluster from a backup")
	}
	return k, nil
}

var (
	errKeysLost = errors.New("the vault has data but its keys are gone: put that secret back, or restore the cluster from a backup")
	errDataLost = errors.New("the vault has keys but its data is gone: put that database back, or restore the cluster from a backup")
)

// match refuses keys and data of which one is lost, since a new vault would hide that or destroy the other.
func match(k keys, hasData bool) error {
	switch {
	case k.Format == 0 && hasData:
		return errKeysLost
	case k.complete() && !hasData:
		return errDataLost
	}
	return nil
}

// prepare opens the database and returns its keys. If they are not complete, the database is empty and no process runs.
func (s *Server) prepare(ctx, lifetime context.Context) (keys, error) {
	o := s.options
	secret, err := o.Keys.Get(ctx, o.KeysPath)
	if err != nil && !errors.Is(err, vault.ErrNotFound) {
		return keys{}, fmt.Errorf("read the vault's keys: %w", err)
	}
	found, err := parseKeys(secret)
	if err != nil {
		return keys{}, fmt.Errorf("read secret %s: %w", o.KeysPath, err)
	}
	var used usage
	if err = s.open(ctx, lifetime, !found.complete()); err == nil {
		used, err = s.measure(ctx)
	}
	if err != nil && !errors.Is(err, postgres.ErrNoDatabase) {
		return keys{}, err
	}
	if err := match(found, used.rows > 0); err != nil {
		return keys{}, fmt.Errorf("secret %s and database %s: %w", o.KeysPath, o.Database, err)
	}
	if found.complete() {
		return found, nil
	}
	if found.Format == 0 {
		return found, s.store(ctx, o.Keys.Create, keys{})
	}
	s.stop()
	if err = s.pool.Load().Evict(ctx); err == nil {
		_, err = s.pool.Load().Exec(ctx, `TRUNCATE kv`)
	}
	if err != nil {
		return keys{}, fmt.Errorf("undo an interrupted initialisation: %w", err)
	}
	return found, nil
}

func (s *Server) store(ctx context.Context, write func(context.Context, string, []byte) error, k keys) error {
	k.Format = keysFormat
	secret, err := json.Marshal(k)
	if err == nil {
		err = write(ctx, s.options.KeysPath, secret)
	}
	if err != nil {
		return fmt.Errorf("store the vault's keys: %w", err)
	}
	return nil
}

// open takes the database from whoever had it, and serves it until lifetime ends. It does so once, so that a daemon
// which has lost the database to another never takes it back.
func (s *Server) open(ctx, lifetime context.Context, create bool) error {
	if s.pool.Load() != nil {
		return nil
	}
	pool, err := s.options.Postgres.Open(ctx, postgres.Database{Name: s.options.Database, Create: create, Connections: sessions + 1, Lent: true})
	if err != nil {
		return err
	}
	if err = pool.Evict(ctx); err == nil {
		err = pool.Migrate(ctx, "vault", Schema)
	}
	var listener net.Listener
	if err == nil {
		listener, err = s.listen()
	}
	if err != nil {
		pool.Close()
		return err
	}
	s.pool.Store(pool)
	s.relay.Go(func() { pool.Relay(lifetime, listener) })
	return nil
}

// listen makes a socket that only the server's user can open, under the name that PostgreSQL's clients look for.
func (s *Server) listen() (listener net.Listener, err error) {
	dir, user := s.options.Sockets, s.options.User
	if err = errors.Join(os.MkdirAll(dir, 0o750), os.Chown(dir, 0, user)); err == nil {
		listener, err = accept.ListenUnix(filepath.Join(dir, ".s.PGSQL.5432"), user)
	}
	if err != nil {
		return nil, fmt.Errorf("make the socket of the vault's database: %w", err)
	}
	return listener, nil
}

type usage struct{ rows, bytes int64 }

func (s *Server) measure(ctx context.Context) (used usage, err error) {
	err = s.pool.Load().QueryRow(ctx, `SELECT count(*), coalesce(sum(octet_length(value)), 0)::bigint FROM kv`).Scan(&used.rows, &used.bytes)
	if err != nil {
		return used, fmt.Errorf("measure the vault's database: %w", err)
	}
	return used, nil
}
