//go:build linux

package postgres

import (
	"context"
	"fmt"
	"time"

	"github.com/jackc/pgx/v5"
)

// A Snapshot reads a database as of its first query, on one connection outside the tenants' budget.
type Snapshot struct {
	pgx.Tx
	pool *Pool
}

// Snapshot holds up no write. The caller closes it.
func (s *Server) Snapshot(ctx context.Context, name string, settings map[string]string) (*Snapshot, error) {
	pool, err := s.Open(ctx, Database{Name: name, Connections: 1, Own: true, Shared: true, Settings: settings})
	if err != nil {
		return nil, err
	}
	tx, err := pool.BeginTx(ctx, pgx.TxOptions{IsoLevel: pgx.RepeatableRead, AccessMode: pgx.ReadOnly})
	if err != nil {
		pool.Close()
		return nil, fmt.Errorf("begin to read %s: %w", name, err)
	}
	return &Snapshot{Tx: tx, pool: pool}, nil
}

// Close ends the snapshot.
func (s *Snapshot) Close() {
	ctx, cancel := context.WithTimeout(context.Background(), 5*time.Second)
	defer cancel()
	_ = s.Rollback(ctx) // nothing was written, and a failure closes the connection
	s.pool.Close()
}
