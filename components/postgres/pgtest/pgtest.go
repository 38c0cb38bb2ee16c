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
