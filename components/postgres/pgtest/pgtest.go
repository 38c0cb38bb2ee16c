//go:build linux

// Package pgtest starts a real embedded PostgreSQL for a test. The test's TestMain must call postgres.RunHelper first.
package pgtest

import (
	"context"
	"crypto/rand"
	"log/slog"
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/berth/berth/components/postgres"
	"github.com/berth/berth/components/process"
	"github.com/berth/berth/components/programs"
)

// user lies just below the ids that appliances claim.
const user = 0x6fff0000

// Options describes a server in new directories and a new cgroup, which go when the test ends.
func Options(t testing.TB) postgres.Embedded {
	t.Helper()
	found, err := programs.Postgres{}.Find(t.Context())
	if err != nil {
		t.Fatal(err)
	}
	root, err := process.RootGroup()
	if err != nil {
		t.Fatal(err)
	}
	// A socket's path must be short, and one with the test's name in it is not.
	dir, err := os.MkdirTemp("", "pg")
	if err != nil {
		t.Fatal(err)
	}
	group := root.Child("berth-test-" + rand.Text())
	t.Cleanup(func() {
		if err := group.Remove(); err != nil {
			t.Error(err)
		}
		os.RemoveAll(dir)
	})
	return postgres.Embedded{
		Programs: found.Dir, Major: found.Major, Dir: filepath.Join(dir, "data"), Sockets: filepath.Join(dir, "sockets"),
		User: user, Group: group, Budget: 20, Log: slog.New(slog.DiscardHandler),
	}
}

// Start runs a server until the test ends.
func Start(t testing.TB, options postgres.Embedded) *postgres.Server {
	t.Helper()
	server, err := postgres.Start(context.Background(), options)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() {
		if err := server.Close(); err != nil {
			t.Error(err)
		}
	})
	return server
}

// Open makes a database and returns a pool that lasts until the test ends.
func Open(t testing.TB, server *postgres.Server, name string) *postgres.Pool {
	t.Helper()
	pool, err := server.Open(t.Context(), postgres.Database{Name: name, Create: true, Connections: 4})
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(pool.Close)
	return pool
}

// Superuser connects to a database of a server that runs with these options, until the test ends.
func Superuser(t testing.TB, options postgres.Embedded, database string) *pgx.Conn {
	t.Helper()
	password, err := os.ReadFile(filepath.Join(options.Dir, "password"))
	if err != nil {
		t.Fatal(err)
	}
	conn, err := pgx.Connect(t.Context(), "postgres://postgres:"+string(password)+"@/"+database+"?host="+options.Sockets)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { conn.Close(context.Background()) })
	return conn
}

// Exec runs statements, each in a transaction of its own.
func Exec(t testing.TB, conn *pgx.Conn, statements ...string) {
	t.Helper()
	for _, statement := range statements {
		if _, err := conn.Exec(t.Context(), statement); err != nil {
			t.Fatalf("%s: %v", statement, err)
		}
	}
}

// Eventually fails the test unless try succeeds within a minute.
func Eventually(t testing.TB, try func() error) {
	t.Helper()
	for deadline := time.Now().Add(time.Minute); ; time.Sleep(50 * time.Millisecond) {
		if err := try(); err == nil {
			return
		} else if time.Now().After(deadline) {
			t.Fatal(err)
		}
	}
}
