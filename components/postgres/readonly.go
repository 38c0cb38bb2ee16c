//go:build linux

package postgres

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/jackc/pgerrcode"
	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgxpool"
)

const (
	// readOnlyLifetime is how long a read-only connection is used. It can stay read-only after its database takes
	// writes again, or lead to a server that is no longer the primary, and only a new connection shows that.
	readOnlyLifetime = time.Second
	readOnlySinceKey = "berth.readOnlySince"
)

// ErrReadOnly reports a database that takes no writes, as during a failover.
var ErrReadOnly = errors.New("the database is read-only")

// IsReadOnly reports whether err comes from a database that takes no writes.
func IsReadOnly(err error) bool {
	refusal, ok := errors.AsType[*pgconn.PgError](err)
	return ok && refusal.Code == pgerrcode.ReadOnlySQLTransaction || errors.Is(err, ErrReadOnly)
}

// readOnlySession needs no query, since the server reports both settings whenever they change.
func readOnlySession(conn *pgconn.PgConn) bool {
	return conn.ParameterStatus("in_hot_standby") == "on" || conn.ParameterStatus("default_transaction_read_only") == "on"
}

// usable is a pool's PrepareConn hook, which has read-only connections replaced.
func usable(_ context.Context, conn *pgx.Conn) (bool, error) {
	data := conn.PgConn().CustomData()
	if !readOnlySession(conn.PgConn()) {
		delete(data, readOnlySinceKey)
		return true, nil
	}
	if since, ok := data[readOnlySinceKey].(time.Time); ok {
		return time.Since(since) < readOnlyLifetime, nil
	}
	data[readOnlySinceKey] = time.Now()
	return true, nil
}

// CheckWritable returns an error unless the server takes writes.
func (s *Server) CheckWritable(ctx context.Context) error { return checkWritable(ctx, s.admin) }

// CheckWritable returns an error unless the pool's database takes writes.
func (p *Pool) CheckWritable(ctx context.Context) error { return checkWritable(ctx, p.Pool) }

func checkWritable(ctx context.Context, pool *pgxpool.Pool) error {
	var name string
	var readOnly bool
	if err := pool.QueryRow(ctx, `SELECT current_database(), current_setting('transaction_read_only')::bool`).Scan(&name, &readOnly); err != nil {
		return fmt.Errorf("PostgreSQL does not answer: %w", err)
	}
	if readOnly {
		return fmt.Errorf("%s: %w", name, ErrReadOnly)
	}
	return nil
}
