//go:build linux

package postgres_test

import (
	"crypto/tls"
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/vishvananda/netlink"

	"github.com/berth/berth/components/pki"
	"github.com/berth/berth/components/postgres"
	"github.com/berth/berth/components/postgres/pgtest"
)

// startExternal runs a server that has the user hired, with no more than the documented rights, and returns its URL.
func startExternal(t *testing.T, options postgres.Embedded) string {
	t.Helper()
	pgtest.Start(t, options)
	pgtest.Exec(t, pgtest.Superuser(t, options, "postgres"), `CREATE ROLE hired LOGIN CREATEDB CREATEROLE PASSWORD 'secret'`,
		`GRANT CONNECT ON DATABASE postgres TO hired`)
	return "postgres://hired:secret@/postgres?host=" + options.Sockets
}

func connect(t *testing.T, url string) *postgres.Server {
	t.Helper()
	server, err := postgres.Connect(t.Context(), url, 4)
	must(t, err)
	t.Cleanup(func() { server.Close() })
	return server
}

func wantError(t *testing.T, what string, err error, words string) {
	t.Helper()
	if !strings.Contains(fmt.Sprint(err), words) {
		t.Errorf("%s gives %v, want %q", what, err, words)
	}
}

func testTool(t *testing.T, name string) string {
	t.Helper()
	path, err := exec.LookPath(name)
	if err == nil {
		path, err = filepath.EvalSymlinks(path)
	}
	if err != nil {
		t.Fatalf("%v: `make test-tools` installs it", err)
	}
	return path
}

func TestExternalServer(t *testing.T) {
	options := pgtest.Options(t)
	url, admin := startExternal(t, options), pgtest.Superuser(t, options, "postgres")
	at := func(address, query string) string { return "postgres://hired:secret@" + address + "/postgres" + query }

	t.Run("another host proves its name, unless the URL says otherwise", func(t *testing.T) {
		// The address is on the loopback device of the tests' own namespace.
		const host = "192.168.5.1"
		lo, err := netlink.LinkByName("lo")
		must(t, err)
		must(t, netlink.AddrReplace(lo, &netlink.Addr{IPNet: netlink.NewIPNet(net.ParseIP(host))}))
		ca, err := pki.NewCA("database")
		must(t, err)
		authority := filepath.Join(t.TempDir(), "ca.crt")
		must(t, os.WriteFile(authority, ca.CertPEM(), 0o600))
		certified := func(name string) string {
			leaf, err := ca.Issue(pki.Leaf{Name: name, Hosts: []string{name}, NotAfter: time.Now().Add(time.Hour)})
			must(t, err)
			return proxy{to: options, tls: &tls.Config{Certificates: []tls.Certificate{*leaf.TLS()}}}.listen(t, host)
		}
		right, misnamed := certified(host), certified("other.test")
		plain, local := proxy{to: options}.listen(t, host), proxy{to: options}.listen(t, "127.0.0.1")
		t.Setenv("PGSSLMODE", "prefer")
		for url, want := range map[string]string{
			at(plain, ""):                           "add sslmode=disable",
			at(plain, "?sslmode="):                  "add sslmode=disable",
			at("127.0.0.1:1,"+plain, ""):            "add sslmode=disable",
			at(right, ""):                           "add sslrootcert=FILE",
			at(misnamed, "?sslrootcert="+authority): "a host name that the server's certificate has",
			at(right, "?sslrootcert="+authority):    "<nil>",
			at(misnamed, "?sslmode=require"):        "<nil>",
			at(plain, "?sslmode=disable"):           "<nil>",
			at(local, ""):                           "<nil>",
		} {
			server, err := postgres.Connect(t.Context(), url, 2)
			if wantError(t, url, err, want); err == nil {
				must(t, server.Close())
			}
		}
		must(t, pgtest.Open(t, connect(t, at(right, "?sslrootcert="+authority)), "verified").Ping(t.Context()))
	})

	t.Run("a password is sent hashed, and plain only to a server that refuses that", func(t *testing.T) {
		for _, refuses := range []bool{false, true} {
			var plain atomic.Bool
			address := proxy{to: options, rewrite: func(query string) string {
				hashed := strings.Contains(query, "PASSWORD 'SCRAM-SHA-256$")
				if hashed && refuses {
					return `DO $$ BEGIN RAISE internal_error USING MESSAGE =
						'Received HTTP code 400 from control plane: {"error":"Neon only supports being given plaintext passwords"}'; END $$`
				} else if !hashed && strings.Contains(query, "PASSWORD '") {
					plain.Store(true)
				}
				return query
			}}.listen(t, "127.0.0.1")
			must(t, pgtest.Open(t, connect(t, at(address, "")), fmt.Sprint("refuses_", refuses)).Ping(t.Context()))
			if plain.Load() != refuses {
				t.Errorf("the server refuses hashes: %t; a plain password was sent: %t", refuses, plain.Load())
			}
		}
	})

	t.Run("roles get the option that PostgreSQL 16 asks for", func(t *testing.T) {
		// The first release made its roles so.
		pgtest.Exec(t, admin, `SET ROLE hired`, `CREATE ROLE earlier LOGIN`, `GRANT earlier TO hired`, `CREATE DATABASE earlier OWNER earlier`, `RESET ROLE`)
		server := connect(t, url)
		for _, name := range []string{"earlier", "later"} {
			pgtest.Open(t, server, name)
			var has bool
			if must(t, admin.QueryRow(t.Context(), `SELECT pg_has_role('hired', $1, 'MEMBER WITH ADMIN OPTION')`, name).Scan(&has)); !has {
				t.Errorf("the role %s lacks it", name)
			}
		}
	})

	t.Run("a pool writes again after its database was read-only", func(t *testing.T) {
		pool := pgtest.Open(t, connect(t, url), "paused")
		write := func() error {
			_, err := pool.Exec(t.Context(), `CREATE TABLE IF NOT EXISTS written ()`)
			return err
		}
		pgtest.Exec(t, admin, `ALTER DATABASE paused SET default_transaction_read_only = on`)
		if errWrite, errCheck := write(), pool.CheckWritable(t.Context()); !postgres.IsReadOnly(errWrite) || !postgres.IsReadOnly(errCheck) {
			t.Fatalf("a write gives %v, and the check %v", errWrite, errCheck)
		}
		pgtest.Exec(t, admin, `ALTER DATABASE paused RESET default_transaction_read_only`)
		pgtest.Eventually(t, write)
		must(t, pool.CheckWritable(t.Context()))
	})

	t.Run("a pool logs in again after its password was lost", func(t *testing.T) {
		pool := pgtest.Open(t, connect(t, url), "forgotten")
		pgtest.Exec(t, admin, `ALTER ROLE forgotten PASSWORD 'the one before'`)
		pgtest.Eventually(t, func() error { return pool.Ping(t.Context()) })
	})

	t.Run("of several hosts, one that takes writes is used", func(t *testing.T) {
		standby := proxy{to: options, rewrite: func(query string) string {
			return strings.Replace(query, "show transaction_read_only", "SELECT 'on'", 1)
		}}.listen(t, "127.0.0.1")
		primary := proxy{to: options}.listen(t, "127.0.0.1")
		conn, err := pgtest.Open(t, connect(t, at(standby+","+primary, "")), "several").Acquire(t.Context())
		must(t, err)
		defer conn.Release()
		if got := conn.Conn().PgConn().Conn().RemoteAddr().String(); got != primary {
			t.Errorf("the connection leads to %s, want %s", got, primary)
		}
	})

	t.Run("PgBouncer is named as the cause", func(t *testing.T) {
		_, err := postgres.Connect(t.Context(), at(pgbouncer(t, options, ""), ""), 2)
		wantError(t, "connecting", err, "connect directly")
		// This is the usual advice on that refusal, after which the roles that Berth makes cannot log in.
		lenient := connect(t, at(pgbouncer(t, options, "ignore_startup_parameters = synchronous_commit"), ""))
		wantError(t, "using a database", pgtest.Open(t, lenient, "pooled").Migrate(t.Context(), "part"), "connect directly")
	})
}

// pgbouncer runs one in front of a server until the test ends, and returns its address.
func pgbouncer(t *testing.T, to postgres.Embedded, settings string) string {
	t.Helper()
	free, err := net.Listen("tcp", "127.0.0.1:0")
	must(t, err)
	must(t, free.Close())
	// It refuses to run as root, and the server's user can reach only this directory.
	dir := filepath.Dir(to.Sockets)
	must(t, os.Chmod(dir, 0o755))
	program, err := os.ReadFile(testTool(t, "pgbouncer"))
	must(t, err)
	dir, err = os.MkdirTemp(dir, "pgbouncer")
	must(t, err)
	must(t, os.Chmod(dir, 0o755))
	for name, content := range map[string][]byte{
		"pgbouncer": program,
		"users":     []byte(`"hired" "secret"`),
		"config.ini": fmt.Appendf(nil, "[databases]\n* = host=%s\n[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = %d\nunix_socket_dir =\n"+
			"auth_type = scram-sha-256\nauth_file = users\n%s\n", to.Sockets, free.Addr().(*net.TCPAddr).Port, settings),
	} {
		must(t, os.WriteFile(filepath.Join(dir, name), content, 0o755))
	}
	cmd := exec.CommandContext(t.Context(), "./pgbouncer", "config.ini")
	cmd.Dir, cmd.Stderr = dir, t.Output()
	cmd.SysProcAttr = &syscall.SysProcAttr{Credential: &syscall.Credential{Uid: uint32(to.User), Gid: uint32(to.User)}}
	must(t, cmd.Start())
	t.Cleanup(func() { _ = cmd.Wait() })
	pgtest.Eventually(t, func() error {
		conn, err := net.Dial("tcp", free.Addr().String())
		if err == nil {
			conn.Close()
		}
		return err
	})
	return free.Addr().String()
}

func TestRolesFromBeforePostgres16(t *testing.T) {
	t.Parallel()
	options := pgtest.Options(t)
	options.Programs, options.Major = filepath.Dir(testTool(t, "postgres16")), 16
	url, admin := startExternal(t, options), pgtest.Superuser(t, options, "postgres")
	// pg_upgrade leaves this of a role that the first release made under PostgreSQL 15.
	pgtest.Exec(t, admin, `CREATE ROLE upgraded LOGIN`, `GRANT upgraded TO hired`, `CREATE DATABASE upgraded OWNER upgraded`)
	server := connect(t, url)
	for _, name := range []string{"upgraded", "fresh"} {
		must(t, pgtest.Open(t, server, name).Migrate(t.Context(), "part", `CREATE TABLE t ()`))
		must(t, server.Drop(t.Context(), name))
	}
	var left string
	must(t, admin.QueryRow(t.Context(), `SELECT string_agg(name, ', ') FROM (
		SELECT 'database ' || datname FROM pg_database WHERE datname IN ('upgraded', 'fresh') UNION ALL
		SELECT 'role ' || rolname || coalesce(rolpassword, ' without a password') FROM pg_authid WHERE rolname IN ('upgraded', 'fresh')) AS found (name)`).Scan(&left))
	if left != "role upgraded without a password" {
		t.Errorf("what is left: %s", left)
	}
}
