//go:build linux

package postgres_test

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"golang.org/x/sync/errgroup"

	"github.com/berth/berth/components/postgres"
	"github.com/berth/berth/components/postgres/pgtest"
	"github.com/berth/berth/internal/netnstest"
)

func TestMain(m *testing.M) {
	postgres.RunHelper(os.Args)
	netnstest.Main(m)
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func TestServer(t *testing.T) {
	t.Parallel()
	options := pgtest.Options(t)
	options.Budget = 5
	// What a killed initdb left is redone.
	must(t, os.MkdirAll(filepath.Join(options.Dir, "server", "data.new", "base"), 0o700))
	server := pgtest.Start(t, options)
	const hostile = `one"; DROP DATABASE two; --`
	one, two := pgtest.Open(t, server, hostile), pgtest.Open(t, server, "two")

	t.Run("a role opens its own database only", func(t *testing.T) {
		must(t, one.Ping(t.Context()))
		for _, other := range []string{"two", "postgres", "template1"} {
			cfg := one.Config().ConnConfig
			cfg.Database, cfg.Tracer = other, nil
			if _, err := pgx.ConnectConfig(t.Context(), cfg); !strings.Contains(fmt.Sprint(err), "permission denied") {
				t.Errorf("opening %s gives %v", other, err)
			}
		}
	})

	t.Run("a caller who leaves costs no connection", func(t *testing.T) {
		conn, err := one.Acquire(t.Context())
		must(t, err)
		defer conn.Release()
		leaving, cancel := context.WithTimeout(t.Context(), 50*time.Millisecond)
		defer cancel()
		_, _ = conn.Exec(leaving, `SELECT pg_sleep(0.2)`) // it fails if the caller has left before it begins
		must(t, conn.Ping(t.Context()))
	})

	t.Run("a missing database is not made unasked", func(t *testing.T) {
		if _, err := server.Open(t.Context(), postgres.Database{Name: "lost", Connections: 2}); !errors.Is(err, postgres.ErrNoDatabase) {
			t.Errorf("got %v, want ErrNoDatabase", err)
		}
	})

	t.Run("busy pools share the budget", func(t *testing.T) {
		var clients errgroup.Group
		var most atomic.Int64
		for _, pool := range []*postgres.Pool{one, two, pgtest.Open(t, server, "three")} {
			for range 8 {
				clients.Go(func() error {
					for range 10 {
						if _, err := pool.Exec(t.Context(), `SELECT pg_sleep(0.005)`); err != nil {
							return err
						}
						most.Store(max(most.Load(), int64(server.Connections())))
					}
					return nil
				})
			}
		}
		must(t, clients.Wait())
		if most.Load() != 5 {
			t.Errorf("at most %d connections were open, want the budget of 5", most.Load())
		}
	})

	t.Run("migrations run once, and a newer format is refused", func(t *testing.T) {
		steps := []string{`CREATE TABLE t (n integer)`, `INSERT INTO t VALUES (1)`}
		must(t, errors.Join(two.Migrate(t.Context(), "part", steps[0]), two.Migrate(t.Context(), "part", steps...), two.Migrate(t.Context(), "part", steps...)))
		if err := two.Migrate(t.Context(), "part", steps[0]); !strings.Contains(fmt.Sprint(err), "format 2") {
			t.Errorf("an older Berth gets %v", err)
		}
		if err := two.Migrate(t.Context(), "part", append(steps, steps[1], "nonsense")...); err == nil {
			t.Error("a broken step passes")
		}
		var rows int
		if must(t, two.QueryRow(t.Context(), `SELECT count(*) FROM t`).Scan(&rows)); rows != 1 {
			t.Errorf("the table has %d rows, want 1", rows)
		}
	})
}

func TestACrowdKeepsToItsShareAndItsConnections(t *testing.T) {
	options := pgtest.Options(t)
	options.Budget = 12
	server := pgtest.Start(t, options)
	crowded, err := server.Open(t.Context(), postgres.Database{Name: "crowded", Create: true, Connections: 100})
	must(t, err)
	defer crowded.Close()
	pools := []*postgres.Pool{pgtest.Open(t, server, "one"), pgtest.Open(t, server, "two")}
	for range 100 {
		pools = append(pools, crowded)
	}
	var clients errgroup.Group
	for _, pool := range pools {
		clients.Go(func() error {
			// Those who give up in the queue, or after it, must leave their turn behind.
			hasty, cancel := context.WithTimeout(t.Context(), time.Millisecond)
			defer cancel()
			_ = pool.Ping(hasty)
			for range 10 {
				if _, err := pool.Exec(t.Context(), `SELECT pg_sleep(0.005)`); err != nil {
					return err
				}
			}
			return nil
		})
	}
	must(t, clients.Wait())
	var opened int
	if must(t, crowded.QueryRow(t.Context(), `SELECT sessions FROM pg_stat_database WHERE datname = 'crowded'`).Scan(&opened)); opened > 40 {
		t.Errorf("1,000 queries opened %d connections", opened)
	}
	for range 4 {
		conn, err := crowded.Acquire(t.Context())
		must(t, err)
		defer conn.Release()
	}
	waiting, cancel := context.WithTimeout(t.Context(), 200*time.Millisecond)
	defer cancel()
	if err := crowded.Ping(waiting); !errors.Is(err, context.DeadlineExceeded) {
		t.Errorf("a caller beyond a third of the budget gets %v", err)
	}
}

func TestForeignDataIsLeftAlone(t *testing.T) {
	t.Parallel()
	for version, want := range map[string]string{"9\n": "PostgreSQL 9", "": "not a PostgreSQL major version", "missing": "damaged"} {
		options := pgtest.Options(t)
		data := filepath.Join(options.Dir, "server", "data")
		must(t, os.MkdirAll(filepath.Join(data, "base"), 0o700))
		if version != "missing" {
			must(t, os.WriteFile(filepath.Join(data, "PG_VERSION"), []byte(version), 0o600))
		}
		if _, err := postgres.Start(t.Context(), options); !strings.Contains(fmt.Sprint(err), want) {
			t.Errorf("PG_VERSION %q gives %v, want %q", version, err, want)
		}
		if _, err := os.Stat(filepath.Join(data, "base")); err != nil {
			t.Errorf("PG_VERSION %q: %v", version, err)
		}
	}
}

func TestErrorsKeepThePasswordOut(t *testing.T) {
	t.Parallel()
	for _, url := range []string{"postgres://u:hunter2@/db?host=" + t.TempDir(), "postgres://u:hunter2@h:port/db"} {
		if _, err := postgres.Connect(t.Context(), url, 2); err == nil || strings.Contains(err.Error(), "hunter2") {
			t.Errorf("got %v", err)
		}
	}
}
