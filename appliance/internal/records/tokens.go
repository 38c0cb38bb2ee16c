//go:build linux

package records

import (
	"context"
	"crypto/rand"
	"crypto/sha256"
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/berth/berth/appliance/api"
)

const gatewaySchema = `
	CREATE TABLE tokens (
		sum bytea PRIMARY KEY, id text NOT NULL, kind text NOT NULL, gateway text NOT NULL, account text NOT NULL, name text NOT NULL,
		max_clusters bigint NOT NULL, created_at timestamptz NOT NULL, expires_at timestamptz NOT NULL);
	CREATE INDEX ON tokens (gateway, account);
	CREATE TABLE accounts (gateway text, account text, PRIMARY KEY (gateway, account))`

const tokenColumns = `id, kind, gateway, account, name, max_clusters, created_at, expires_at, local_nodes`

// MaxTokens is how many valid tokens of one kind an account has at a gateway.
const MaxTokens = 64

// TokenKind says where a token counts.
type TokenKind string

// The kinds of token.
const (
	// BrowserToken is a tenant's cookie, and LoginToken what `berth login` keeps.
	BrowserToken TokenKind = "browser"
	LoginToken   TokenKind = "login"
	// CIToken manages only the clusters that it made.
	CIToken TokenKind = "ci"
	// LinkToken is exchanged, once, for an OperatorToken, which is the operator's cookie. Neither has a gateway.
	LinkToken     TokenKind = "link"
	OperatorToken TokenKind = "operator"
)

// Token is the record of a secret, of which only the hash is kept.
type Token struct {
	ID   string
	Kind TokenKind
	// Gateway is a UID, or empty for a token of the control API. The empty Account is the operator.
	Gateway, Account string
	// Name is a label or, in a session, the account's handle.
	Name                 string
	MaxClusters          int64
	CreatedAt, ExpiresAt time.Time
	// LocalNodes is how many each of its clusters may have.
	LocalNodes int32
}

// Shown returns what a list says about a token for CI.
func (t Token) Shown() api.Token {
	return api.Token{
		ID: t.ID, Name: t.Name, MaxClusters: t.MaxClusters, CreatedAt: t.CreatedAt, ExpiresAt: t.ExpiresAt, LocalNodes: t.LocalNodes, Direct: t.Gateway == "",
	}
}

// The errors that callers tell apart.
var (
	ErrNoToken       = errors.New("the token has expired, was revoked, or never was one")
	ErrTooManyTokens = fmt.Errorf("an account has at most %d tokens: revoke one", MaxTokens)
)

func sumOf(secret string) []byte {
	sum := sha256.Sum256([]byte(secret))
	return sum[:]
}

// AddToken gives a token its id and its times, and returns its secret. A session that is one too many ends the oldest.
func (r *Records) AddToken(ctx context.Context, t *Token, lifetime time.Duration) (secret string, err error) {
	r.minting.Lock()
	defer r.minting.Unlock()
	if err := r.exec(ctx, "delete the expired tokens", `DELETE FROM tokens WHERE expires_at <= least(now(), $1)`, r.Clock.Now()); err != nil {
		return "", err
	}
	held, err := r.Tokens(ctx, t.Kind, t.Gateway, t.Account)
	if len(held) >= MaxTokens && t.Kind == CIToken {
		err = ErrTooManyTokens
	} else if len(held) >= MaxTokens {
		err = r.DropToken(ctx, held[0])
	}
	if err != nil {
		return "", err
	}
	secret, t.ID, t.CreatedAt = rand.Text(), strings.ToLower(rand.Text()[:12]), time.Now()
	t.ExpiresAt = t.CreatedAt.Add(lifetime).Truncate(time.Second)
	return secret, r.exec(ctx, "record the token", `INSERT INTO tokens (sum, `+tokenColumns+`) VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9, $10)`,
		sumOf(secret), t.ID, t.Kind, t.Gateway, t.Account, t.Name, t.MaxClusters, t.CreatedAt, t.ExpiresAt, t.LocalNodes)
}

// Token returns the valid token that has a secret, or ErrNoToken.
func (r *Records) Token(ctx context.Context, gateway, secret string) (Token, error) {
	return queryOne[Token](ctx, r, "read the tokens", ErrNoToken,
		`SELECT `+tokenColumns+` FROM tokens WHERE sum = $1 AND gateway = $2 AND expires_at > now()`, sumOf(secret), gateway)
}

// TakeLink uses up a LinkToken. Of two calls with one secret, one gets ErrNoToken.
func (r *Records) TakeLink(ctx context.Context, secret string) error {
	_, err := queryOne[Token](ctx, r, "read the tokens", ErrNoToken,
		`DELETE FROM tokens WHERE sum = $1 AND kind = $2 AND expires_at > now() RETURNING `+tokenColumns, sumOf(secret), LinkToken)
	return err
}

// Tokens lists an account's valid tokens of one kind, oldest first.
func (r *Records) Tokens(ctx context.Context, kind TokenKind, gateway, account string) ([]Token, error) {
	return queryAll[Token](ctx, r, "read the tokens",
		`SELECT `+tokenColumns+` FROM tokens WHERE kind = $1 AND gateway = $2 AND account = $3 AND expires_at > now()
		ORDER BY created_at`, kind, gateway, account)
}

// DropToken ends a token.
func (r *Records) DropToken(ctx context.Context, t Token) error {
	return r.exec(ctx, "revoke the token", `DELETE FROM tokens WHERE gateway = $1 AND account = $2 AND id = $3`, t.Gateway, t.Account, t.ID)
}

// RevokeToken ends a CI token and, by calling revoke, what was issued with it. It returns ErrNoToken for an unknown id.
func (r *Records) RevokeToken(ctx context.Context, gateway, account, id string, revoke func(Token) error) error {
	t, err := queryOne[Token](ctx, r, "read the tokens", ErrNoToken,
		`SELECT `+tokenColumns+` FROM tokens WHERE kind = $1 AND gateway = $2 AND account = $3 AND id = $4 AND expires_at > now()`, CIToken, gateway, account, id)
	if err != nil {
		return err
	}
	// The first round can be repeated if it fails, and the second ends what was issued meanwhile.
	if err := revoke(t); err != nil {
		return err
	}
	return errors.Join(r.DropToken(ctx, t), revoke(t))
}

// DropSessions ends an account's sessions in browsers and on command lines.
func (r *Records) DropSessions(ctx context.Context, gateway, account string) error {
	return r.exec(ctx, "end the sessions", `DELETE FROM tokens WHERE gateway = $1 AND account = $2 AND kind <> $3`, gateway, account, CIToken)
}

// AddAccount records that a gateway is about to keep an account's grant.
func (r *Records) AddAccount(ctx context.Context, gateway, account string) error {
	return r.exec(ctx, "record the account", `INSERT INTO accounts VALUES ($1, $2) ON CONFLICT DO NOTHING`, gateway, account)
}

// Accounts lists those whose grants a gateway keeps.
func (r *Records) Accounts(ctx context.Context, gateway string) ([]string, error) {
	rows, _ := r.db.Query(ctx, `SELECT account FROM accounts WHERE gateway = $1 ORDER BY account`, gateway)
	all, err := pgx.CollectRows(rows, pgx.RowTo[string])
	if err != nil {
		return nil, fmt.Errorf("read the gateway's accounts: %w", err)
	}
	return all, nil
}

// DropGateway forgets a gateway's accounts and tokens.
func (r *Records) DropGateway(ctx context.Context, gateway string) error {
	return r.exec(ctx, "delete the gateway's accounts and tokens",
		`WITH gone AS (DELETE FROM tokens WHERE gateway = $1) DELETE FROM accounts WHERE gateway = $1`, gateway)
}
