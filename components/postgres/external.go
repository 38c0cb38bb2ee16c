//go:build linux

package postgres

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"net/netip"
	"net/url"
	"slices"
	"strings"

	"github.com/jackc/pgerrcode"
	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgxpool"
)

// Connect uses the external server at a URL. Tenants share at most budget connections, and fewer if the server allows fewer.
func Connect(ctx context.Context, address string, budget int) (*Server, error) {
	cfg, err := parseURL(address)
	if err != nil {
		// The library's message quotes the URL.
		return nil, errors.New("postgres.url cannot be used: check its host, port and options, and the files that they name")
	}
	s, err := newServer(ctx, cfg, budget)
	if err != nil {
		return nil, err
	}
	var able bool
	var allowed int
	err = s.admin.QueryRow(ctx, `SELECT rolsuper OR (rolcreatedb AND rolcreaterole),
		current_setting('max_connections')::int - current_setting('superuser_reserved_connections')::int
		FROM pg_roles WHERE rolname = current_user`).Scan(&able, &allowed)
	s.budget.tokens = make(chan struct{}, min(budget, max(allowed-reserved, 2)))
	if err == nil && !able {
		err = fmt.Errorf("its user lacks privileges: run ALTER ROLE %s CREATEDB CREATEROLE", identifier(cfg.ConnConfig.User))
	}
	if err != nil {
		s.admin.Close()
		return nil, fmt.Errorf("use the server in postgres.url: %w", explainLogin(err))
	}
	return s, nil
}

// parseURL differs from libpq in two defaults: a server on another host must prove its name, and of several
// hosts only one that takes writes is used.
func parseURL(address string) (*pgxpool.Config, error) {
	parsed, err := url.Parse(address)
	if err != nil {
		return nil, err
	}
	cfg, err := pgxpool.ParseConfig(address)
	if err != nil {
		return nil, err
	}
	servers := append([]*pgconn.FallbackConfig{{Host: cfg.ConnConfig.Host, Port: cfg.ConnConfig.Port}}, cfg.ConnConfig.Fallbacks...)
	add := func(key, value string) {
		if parsed.Query().Get(key) == "" {
			parsed.RawQuery = strings.TrimPrefix(strings.TrimSuffix(parsed.RawQuery, "&")+"&"+key+"="+value, "&")
			address = parsed.String()
		}
	}
	if slices.ContainsFunc(servers, func(s *pgconn.FallbackConfig) bool { return !onThisHost(s.Host) }) {
		add("sslmode", "verify-full")
	}
	if slices.ContainsFunc(servers, func(s *pgconn.FallbackConfig) bool { return s.Host != servers[0].Host || s.Port != servers[0].Port }) {
		add("target_session_attrs", "read-write")
	}
	return pgxpool.ParseConfig(address)
}

func onThisHost(host string) bool {
	ip, _ := netip.ParseAddr(host) // a name gives the zero address
	return strings.HasPrefix(host, "/") || strings.EqualFold(host, "localhost") || ip.IsLoopback()
}

// explainLogin adds the way out to an error that came from connecting.
func explainLogin(err error) error {
	if !errors.As(err, new(*pgconn.ConnectError)) {
		return err
	}
	refusal, refused := errors.AsType[*pgconn.PgError](err)
	switch {
	// PgBouncer gives this code for a start-up parameter, a role or a database that it does not know.
	case refused && refusal.Code == pgerrcode.ProtocolViolation:
		return fmt.Errorf("%w; Berth cannot work through a connection pooler such as PgBouncer: have postgres.url connect directly to PostgreSQL", err)
	case errors.As(err, new(*tls.CertificateVerificationError)):
		return fmt.Errorf("%w; use a host name that the server's certificate has, and add sslrootcert=FILE to postgres.url if its authority is a private one", err)
	// pgx has no type for this error.
	case !refused && strings.Contains(err.Error(), "server refused TLS"):
		return fmt.Errorf("%w; turn TLS on at the server, or on a network that you trust add sslmode=disable to postgres.url", err)
	}
	return err
}
