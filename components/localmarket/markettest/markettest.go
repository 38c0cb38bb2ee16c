//go:build linux

// Package markettest starts a local market in a test's process, on loopback. It needs root and the host's PostgreSQL.
package markettest

import (
	"context"
	"crypto/rand"
	"log/slog"
	"net"
	"os"
	"strings"
	"testing"

	"github.com/berth/berth/components/localmarket"
	"github.com/berth/berth/components/postgres"
	"github.com/berth/berth/components/postgres/pgtest"
)

// A test binary is also the helper that starts its PostgreSQL.
func init() { postgres.RunHelper(os.Args) }

func check(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// Options returns those of a new market with a server of its own. Their listener is open.
func Options(t testing.TB) localmarket.Options {
	t.Helper()
	return OptionsOn(t, pgtest.Start(t, pgtest.Options(t)))
}

// OptionsOn returns those of a new market with its own database on a server.
func OptionsOn(t testing.TB, server *postgres.Server) localmarket.Options {
	t.Helper()
	db := pgtest.Open(t, server, "market_"+strings.ToLower(rand.Text()))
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
