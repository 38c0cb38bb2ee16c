//go:build linux

// Package markettest starts a local market in a test's process, on loopback. It needs root and the host's PostgreSQL.
package markettest

import (
	"context"
	"log/slog"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"syscall"
	"testing"
	"time"

	"github.com/berth/berth/components/localmarket"
	"github.com/berth/berth/components/postgres"
	"github.com/berth/berth/components/programs"
)

const nobody = 65534

func check(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// Postgres starts a server that lasts as long as the test. It opens no TCP port.
func Postgres(t testing.TB) *postgres.Server {
	t.Helper()
	installation, err := programs.Postgres{Cache: programs.Cache(t.TempDir())}.Find(t.Context())
	check(t, err)
	// The test's own directory is closed to other users, and its path is too long for a socket.
	dir, err := os.MkdirTemp("", "berth-pg-")
	check(t, err)
	t.Cleanup(func() { _ = os.RemoveAll(dir) })
	check(t, os.Chown(dir, nobody, nobody))
	command := func(name string, args ...string) *exec.Cmd {
		cmd := exec.Command(filepath.Join(installation.Dir, name), append(args, "-D", filepath.Join(dir, "data"))...)
		cmd.Dir, cmd.SysProcAttr = dir, &syscall.SysProcAttr{Credential: &syscall.Credential{Uid: nobody, Gid: nobody}}
		return cmd
	}
	if output, err := command("initdb", "--no-sync", "--auth=trust", "--username=postgres").CombinedOutput(); err != nil {
		t.Fatalf("initdb: %v: %s", err, output)
	}
	process := command("postgres", "-F", "-h", "", "-k", dir)
	check(t, process.Start())
	t.Cleanup(func() {
		_ = process.Process.Signal(syscall.SIGINT)
		_ = process.Wait()
	})
	for deadline := time.Now().Add(2 * time.Minute); ; time.Sleep(20 * time.Millisecond) {
		server, err := postgres.Connect(t.Context(), "user=postgres sslmode=disable host="+dir, 50)
		if err == nil || time.Now().After(deadline) {
			check(t, err)
			t.Cleanup(func() { _ = server.Close() })
			return server
		}
	}
}

// Options returns those of a new market with a server of its own. Their listener is open.
func Options(t testing.TB) localmarket.Options {
	t.Helper()
	db, err := Postgres(t).Open(t.Context(), postgres.Database{Name: "market", Create: true, Connections: 4, Own: true})
	check(t, err)
	t.Cleanup(db.Close)
	secrets, err := localmarket.NewSecrets()
	check(t, err)
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	check(t, err)
	t.Cleanup(func() { _ = listener.Close() })
	return localmarket.Options{Domain: "test.market.internal", Listener: listener, DB: db, Secrets: secrets, Log: slog.Default()}
}

// Start starts a market that lasts as long as the test.
func Start(t testing.TB, options localmarket.Options) *localmarket.Market {
	t.Helper()
	market, err := localmarket.Start(context.Background(), options)
	check(t, err)
	t.Cleanup(market.Close)
	return market
}
