//go:build linux

package postgres_test

import (
	"context"
	"net"
	"path/filepath"
	"strings"
	"sync"
	"testing"

	"github.com/jackc/pgx/v5"

	"github.com/berth/berth/components/postgres"
	"github.com/berth/berth/components/postgres/pgtest"
)

func TestRelay(t *testing.T) {
	t.Parallel()
	options := pgtest.Options(t)
	server, dir := pgtest.Start(t, options), t.TempDir()
	pool, err := server.Open(t.Context(), postgres.Database{Name: "lent", Create: true, Connections: 4, Lent: true})
	must(t, err)
	defer pool.Close()
	listener, err := net.Listen("unix", filepath.Join(dir, ".s.PGSQL.5432"))
	must(t, err)
	ctx, stop := context.WithCancel(t.Context())
	var relay sync.WaitGroup
	relay.Go(func() { pool.Relay(ctx, listener) })
	defer relay.Wait()
	defer stop()
	connect := func() (*pgx.Conn, error) {
		return pgx.Connect(ctx, "user=postgres dbname=postgres sslmode=disable host="+dir)
	}

	t.Log("whatever a client asks for, it is the pool's role, and each session gives its connection back")
	var conn *pgx.Conn
	for range 3 * pool.Config().MaxConns {
		if conn != nil {
			must(t, conn.Close(ctx))
		}
		conn, err = connect()
		must(t, err)
		var who string
		must(t, conn.QueryRow(ctx, `SELECT session_user || $1 || current_database()`, "@").Scan(&who))
		if who != "lent@lent" {
			t.Fatalf("the session is %s", who)
		}
	}
	defer func() { conn.Close(ctx) }()

	t.Log("a busy client does not stay on a read-only session")
	admin := pgtest.Superuser(t, options, "postgres")
	pgtest.Exec(t, admin, `ALTER DATABASE lent SET default_transaction_read_only = on`)
	must(t, conn.Close(ctx))
	conn, err = connect()
	must(t, err)
	pgtest.Exec(t, admin, `ALTER DATABASE lent RESET default_transaction_read_only`)
	pgtest.Eventually(t, func() error {
		_, err := conn.Exec(ctx, `CREATE TABLE IF NOT EXISTS written ()`)
		if conn.IsClosed() {
			next, err := connect()
			must(t, err)
			conn = next
		}
		return err
	})

	t.Log("the next holder of the database shuts it out")
	next := pgtest.Open(t, server, "lent")
	must(t, next.Evict(ctx))
	must(t, next.Ping(ctx))
	if conn.Ping(ctx) == nil {
		t.Error("the open session goes on")
	}
	if _, err := connect(); err == nil || !strings.Contains(err.Error(), "cannot reach the database") {
		t.Errorf("a new session gives %v", err)
	}
}
