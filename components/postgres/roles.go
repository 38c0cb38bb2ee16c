//go:build linux

package postgres

import (
	"context"
	"crypto/hmac"
	"crypto/pbkdf2"
	"crypto/rand"
	"crypto/sha256"
	"encoding/base64"
	"errors"
	"fmt"
	"strings"
	"sync/atomic"
	"time"

	"github.com/jackc/pgerrcode"
	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgxpool"
)

// roles makes and removes the roles that own the databases.
//
// Up to PostgreSQL 15, CREATEROLE lets a user change any role. From 16 on that takes the ADMIN OPTION on the role, which
// only its creation under 16 gives by itself, and which a user who lacks it cannot get.
type roles struct {
	admin *pgxpool.Pool
	// plainPasswords is set once the server has refused a hashed one.
	plainPasswords atomic.Bool
}

// roleState is what the server's user may do with a role.
type roleState struct{ exists, adminOption, before16 bool }

func (s roleState) manageable() bool { return s.adminOption || s.before16 }

func (r *roles) inspect(ctx context.Context, name string) (s roleState, err error) {
	err = r.admin.QueryRow(ctx, `SELECT count(*) > 0, coalesce(bool_or(pg_has_role(oid, 'MEMBER WITH ADMIN OPTION')), false),
		current_setting('server_version_num')::int < 160000 FROM pg_roles WHERE rolname = $1`, name).Scan(&s.exists, &s.adminOption, &s.before16)
	return s, err
}

// ensure makes a role if it is missing, with the server's user as a member, since only a member may give it a database.
func (r *roles) ensure(ctx context.Context, name string) error {
	state, err := r.inspect(ctx, name)
	if err != nil {
		return err
	}
	grant := "GRANT " + identifier(name) + " TO CURRENT_USER"
	if state.before16 {
		grant += " WITH ADMIN OPTION"
	}
	if !state.exists {
		_, err = r.admin.Exec(ctx, "CREATE ROLE "+identifier(name)+" LOGIN; "+grant)
	} else if state.before16 && !state.adminOption {
		_, err = r.admin.Exec(ctx, grant)
	}
	return err
}

// setPassword sends only a hash, so that no statement log sees the password, unless the server refuses hashes, as Neon does.
// The password needs no quoting.
func (r *roles) setPassword(ctx context.Context, name, password string) error {
	state, err := r.inspect(ctx, name)
	if err != nil {
		return err
	}
	if !r.plainPasswords.Load() {
		verifier, err := scramVerifier(password)
		if err == nil {
			err = r.alterPassword(ctx, name, state, "'"+verifier+"'")
		}
		if refusal, ok := errors.AsType[*pgconn.PgError](err); !ok || !strings.Contains(refusal.Message, "plaintext password") {
			return err
		}
		r.plainPasswords.Store(true)
	}
	return r.alterPassword(ctx, name, state, "'"+password+"'")
}

func (r *roles) alterPassword(ctx context.Context, name string, state roleState, literal string) error {
	role := identifier(name)
	return pgx.BeginFunc(ctx, r.admin, func(tx pgx.Tx) error {
		statement := "ALTER ROLE " + role + " LOGIN PASSWORD " + literal
		if !state.manageable() {
			// Any role may change its own password.
			statement = "SET LOCAL ROLE " + role + "; ALTER ROLE " + role + " PASSWORD " + literal
		}
		_, err := tx.Exec(ctx, statement)
		return err
	})
}

// restorePasswordOnRefusal has a refused login set the role's password again for the next one, since a failover can
// lose the change that Open made.
func (r *roles) restorePasswordOnRefusal(cfg *pgconn.Config) {
	keepOpen, name, password := cfg.OnPgError, cfg.User, cfg.Password
	cfg.OnPgError = func(conn *pgconn.PgConn, refusal *pgconn.PgError) bool {
		if refusal.Code == pgerrcode.InvalidPassword {
			ctx, cancel := context.WithTimeout(context.Background(), 5*time.Second)
			defer cancel()
			_ = r.setPassword(ctx, name, password) // the next refusal tries again
		}
		return keepOpen(conn, refusal)
	}
}

// drop removes a role if it exists. One that the server's user may not remove is left without a password.
func (r *roles) drop(ctx context.Context, name string) error {
	state, err := r.inspect(ctx, name)
	if err != nil || !state.exists {
		return err
	}
	if !state.manageable() {
		return r.alterPassword(ctx, name, state, "NULL")
	}
	_, err = r.admin.Exec(ctx, "DROP ROLE IF EXISTS "+identifier(name))
	return err
}

// scramVerifier returns what PostgreSQL stores for a password (RFC 5803), so that no statement log sees the password.
func scramVerifier(password string) (string, error) {
	const iterations = 4096
	salt := []byte(rand.Text())
	salted, err := pbkdf2.Key(sha256.New, password, salt, iterations, sha256.Size)
	if err != nil {
		return "", err
	}
	key := func(label string) []byte {
		mac := hmac.New(sha256.New, salted)
		mac.Write([]byte(label))
		return mac.Sum(nil)
	}
	stored, encode := sha256.Sum256(key("Client Key")), base64.StdEncoding.EncodeToString
	return fmt.Sprintf("SCRAM-SHA-256$%d:%s$%s:%s", iterations, encode(salt), encode(stored[:]), encode(key("Server Key"))), nil
}
