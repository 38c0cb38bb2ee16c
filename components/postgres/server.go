//go:build linux

// Package postgres runs one PostgreSQL server, or connects to an external one, and gives each tenant
// a database that only its own role can open, within a shared budget of connections.
package postgres

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"maps"
	"net"
	"strings"
	"syscall"
	"time"

	"github.com/jackc/pgerrcode"
	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgxpool"
	"golang.org/x/sys/unix"

	"github.com/berth/berth/internal/tcpmss"
)

const (
	adminConnections = 2
	// reserved covers the connections outside the tenants' budget: Berth's own, and an operator's psql.
	reserved = 20
	// idleTimeout is short because each idle connection holds a few MiB in the server.
	idleTimeout = 20 * time.Second
	// silenceTimeout ends a connection on which nothing is acknowledged.
	silenceTimeout = 30 * time.Second
)

// ErrNoDatabase reports that a database which should exist does not.
var ErrNoDatabase = errors.New("the database does not exist")

// Transient reports whether err comes from a server that is away, starting or full, so that trying again may help.
// A statement that failed this way may have been committed all the same.
func Transient(err error) bool {
	if answer, ok := errors.AsType[*pgconn.PgError](err); ok {
		return strings.HasPrefix(answer.Code, "08") || strings.HasPrefix(answer.Code, "57P") || answer.Code == pgerrcode.TooManyConnections ||
			answer.SeverityUnlocalized == "PANIC"
	}
	return errors.As(err, new(*pgconn.ConnectError)) || errors.As(err, new(net.Error)) ||
		errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF) || errors.Is(err, pgconn.ErrConnClosed) || pgconn.SafeToRetry(err)
}

// Server is a PostgreSQL server on which Berth may make roles and databases.
type Server struct {
	admin    *pgxpool.Pool
	budget   *budget
	roles    *roles
	embedded *embedded // nil for an external server
}

func newServer(ctx context.Context, cfg *pgxpool.Config, connections int) (*Server, error) {
	cfg.MaxConns, cfg.MinConns = adminConnections, 0
	cfg.MaxConnIdleTime, cfg.HealthCheckPeriod = idleTimeout, idleTimeout/2
	cfg.PrepareConn = usable
	if cfg.ConnConfig.ConnectTimeout == 0 {
		cfg.ConnConfig.ConnectTimeout = 15 * time.Second
	}
	// Keepalives do not notice a server that vanished with a statement on its way.
	cfg.ConnConfig.DialFunc = (&net.Dialer{Timeout: cfg.ConnConfig.ConnectTimeout, Control: func(network, _ string, conn syscall.RawConn) error {
		if network == "unix" {
			return nil
		}
		return cmp.Or(tcpmss.Control(network, "", conn), conn.Control(func(fd uintptr) {
			_ = unix.SetsockoptInt(int(fd), unix.IPPROTO_TCP, unix.TCP_USER_TIMEOUT, int(silenceTimeout.Milliseconds())) // every TCP socket takes it
		}))
	}}).DialContext
	// An external server's default must not weaken what an acknowledged write means.
	cfg.ConnConfig.RuntimeParams["synchronous_commit"] = "on"
	cfg.ConnConfig.RuntimeParams["application_name"] = "berth"
	shared := &budget{tokens: make(chan struct{}, connections), pools: map[*pgxpool.Pool]struct{}{}}
	cfg.ConnConfig.Tracer = tracer{budget: shared}
	admin, err := pgxpool.NewWithConfig(context.WithoutCancel(ctx), cfg)
	if err != nil {
		return nil, fmt.Errorf("prepare connections to PostgreSQL: %w", err)
	}
	return &Server{admin: admin, budget: shared, roles: &roles{admin: admin}}, nil
}

// Version returns the server's version, and so shows that it answers.
func (s *Server) Version(ctx context.Context) (string, error) {
	var version string
	if err := s.admin.QueryRow(ctx, `SHOW server_version`).Scan(&version); err != nil {
		return "", fmt.Errorf("PostgreSQL does not answer: %w", err)
	}
	return version, nil
}

// Connections returns how many connections the tenants hold.
func (s *Server) Connections() int { return len(s.budget.tokens) }

// Budget returns how many they may hold.
func (s *Server) Budget() int { return cap(s.budget.tokens) }

// Close ends Berth's own connections and stops an embedded server.
func (s *Server) Close() error {
	s.admin.Close()
	if s.embedded == nil {
		return nil
	}
	return s.embedded.stop()
}

// Database describes a database and its role, which have the same name.
type Database struct {
	Name string
	// Create allows making it. Without it, a missing database is ErrNoDatabase and never an empty new one.
	Create      bool
	Connections int
	// Own exempts it from the budget, so that no tenant can starve Berth itself.
	Own bool
	// Lent exempts it from keeping to its share of the budget, since a program holds its connections while it does not use them.
	Lent bool
	// Shared leaves the role's password as it is, so that others who have the database open go on.
	Shared bool
	// Settings are run-time parameters for each connection.
	Settings map[string]string
}

// Pool is the connections to one database.
type Pool struct {
	*pgxpool.Pool
	budget *budget
}

// Close ends the pool's connections.
func (p *Pool) Close() {
	p.budget.leave(p.Pool)
	p.Pool.Close()
}

// Open returns a pool that logs in as the database's role. The role gets a new password each time,
// which lives only in the pool. A shared one logs in as the server's user, and then takes the role.
func (s *Server) Open(ctx context.Context, db Database) (*Pool, error) {
	password := rand.Text()
	err := s.provide(ctx, db, password)
	if err != nil && db.Shared && db.Create {
		// Another appliance may have been making it too.
		time.Sleep(time.Second)
		err = s.provide(ctx, db, password)
	}
	if err != nil {
		return nil, fmt.Errorf("open database %s: %w", db.Name, err)
	}
	cfg := s.admin.Config()
	cfg.ConnConfig.Database, cfg.MaxConns = db.Name, int32(db.Connections)
	if db.Shared {
		// A machine that vanishes in the middle of a statement must not keep its locks.
		maps.Copy(cfg.ConnConfig.RuntimeParams, map[string]string{
			"tcp_keepalives_idle": "4", "tcp_keepalives_interval": "2", "tcp_keepalives_count": "3",
		})
		cfg.AfterConnect = func(ctx context.Context, conn *pgx.Conn) error {
			_, err := conn.Exec(ctx, "SET ROLE "+identifier(db.Name))
			return err
		}
	} else {
		cfg.ConnConfig.User, cfg.ConnConfig.Password = db.Name, password
	}
	// A lent database may pass to another appliance, which shuts this pool out by changing the password.
	if !db.Shared && !db.Lent {
		s.roles.restorePasswordOnRefusal(&cfg.ConnConfig.Config)
	}
	maps.Copy(cfg.ConnConfig.RuntimeParams, db.Settings)
	var pool *pgxpool.Pool
	if ctx := context.WithoutCancel(ctx); db.Own {
		pool, err = pgxpool.NewWithConfig(ctx, cfg)
	} else {
		pool, err = s.budget.open(ctx, cfg, !db.Lent)
	}
	if err != nil {
		return nil, fmt.Errorf("open database %s: %w", db.Name, err)
	}
	return &Pool{Pool: pool, budget: s.budget}, nil
}

func (s *Server) provide(ctx context.Context, db Database, password string) error {
	hasDatabase, err := s.Has(ctx, db.Name)
	if err != nil {
		return err
	}
	if !hasDatabase && !db.Create {
		return ErrNoDatabase
	}
	err = s.roles.ensure(ctx, db.Name)
	if hasDatabase && db.Shared {
		// It opens as it is, also for a backup from a read-only server, or while another appliance makes the same grant.
		return nil
	}
	if err != nil {
		return err
	}
	name := identifier(db.Name)
	if !hasDatabase {
		if _, err := s.admin.Exec(ctx, "CREATE DATABASE "+name+" OWNER "+name+" TEMPLATE template0 ENCODING 'UTF8' LOCALE 'C'"); err != nil {
			return err
		}
	}
	if _, err := s.admin.Exec(ctx, "REVOKE ALL ON DATABASE "+name+" FROM PUBLIC"); err != nil {
		return err
	}
	return s.roles.setPassword(ctx, db.Name, password)
}

// Has reports whether a database exists.
func (s *Server) Has(ctx context.Context, name string) (found bool, err error) {
	if err := s.admin.QueryRow(ctx, `SELECT EXISTS (SELECT FROM pg_database WHERE datname = $1)`, name).Scan(&found); err != nil {
		return false, fmt.Errorf("look for database %s: %w", name, err)
	}
	return found, nil
}

// Drop removes a database and its role, if they exist.
func (s *Server) Drop(ctx context.Context, name string) error {
	_, err := s.admin.Exec(ctx, "DROP DATABASE IF EXISTS "+identifier(name)+" WITH (FORCE)")
	if err == nil {
		err = s.roles.drop(ctx, name)
	}
	if err != nil {
		return fmt.Errorf("drop database %s: %w", name, err)
	}
	return nil
}

func identifier(name string) string { return pgx.Identifier{name}.Sanitize() }
