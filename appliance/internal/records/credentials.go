//go:build linux

package records

import (
	"context"
	"errors"
	"fmt"

	"github.com/berth/berth/appliance/api"
)

// MaxCredentials is how many valid kubeconfigs a cluster may have, and how many certificates from CSRs. As many ended ones are remembered.
const MaxCredentials = 1000

const (
	credentialColumns = `serial, subject, created_at, not_after, revoked_at IS NOT NULL, revoked_at, role`
	valid             = `(revoked_at IS NULL AND coalesce(not_after > now(), true))`
)

// These columns have a format of their own, since a release that does not know them can still use both tables.
const rolesSchema = `ALTER TABLE credentials ADD role text NOT NULL DEFAULT ''; ALTER TABLE tokens ADD local_nodes integer NOT NULL DEFAULT 0`

// The errors that callers tell apart.
var (
	ErrNoCredential       = errors.New("no credential has that serial")
	ErrTooManyCredentials = fmt.Errorf("the cluster has %d valid kubeconfigs, which is the limit: revoke some", MaxCredentials)
)

// AddCredential records a credential. One that has a record already stays as it is.
func (r *Records) AddCredential(ctx context.Context, instance string, c api.Credential) error {
	// Two statements at once would each find room below the limit.
	r.issuing.Lock()
	defer r.issuing.Unlock()
	// A certificate without a record is refused too, so forgetting an ended one admits nobody. One from a CSR gets a record
	// at its first use, so it is remembered until it expires.
	result, err := r.db.Exec(ctx, `WITH forgotten AS (DELETE FROM credentials WHERE instance = $1 AND serial IN (
			SELECT serial FROM credentials WHERE instance = $1 AND NOT `+valid+` AND NOT (role = $8 AND not_after > now())
			ORDER BY created_at DESC OFFSET $6))
		INSERT INTO credentials SELECT $1, $2, $3, $4, $5, NULL, $7
		WHERE (SELECT count(*) FROM credentials WHERE instance = $1 AND serial <> $2 AND (role = $8) = ($7 = $8) AND `+valid+`) < $6
		ON CONFLICT (instance, serial) DO UPDATE SET serial = $2`,
		instance, c.Serial, c.Subject, c.CreatedAt, c.NotAfter, MaxCredentials, c.Role, api.RoleCSR)
	if err != nil {
		return fmt.Errorf("record the credential: %w", err)
	}
	if result.RowsAffected() == 0 {
		return ErrTooManyCredentials
	}
	return nil
}

// Credentials lists an instance's credentials, oldest first.
func (r *Records) Credentials(ctx context.Context, instance string) ([]api.Credential, error) {
	return queryAll[api.Credential](ctx, r, "read the credentials",
		`SELECT `+credentialColumns+` FROM credentials WHERE instance = $1 ORDER BY created_at`, instance)
}

// Revoke ends a credential. Doing so again changes nothing.
func (r *Records) Revoke(ctx context.Context, instance, serial string) (api.Credential, error) {
	return queryOne[api.Credential](ctx, r, "record the revocation", ErrNoCredential,
		`UPDATE credentials SET revoked_at = coalesce(revoked_at, now()) WHERE instance = $1 AND serial = $2
		RETURNING `+credentialColumns, instance, serial)
}

// RevokeAll ends every credential of an instance.
func (r *Records) RevokeAll(ctx context.Context, instance string) error {
	return r.exec(ctx, "record the revocations", `UPDATE credentials SET revoked_at = now() WHERE instance = $1 AND revoked_at IS NULL`, instance)
}

// Deny shuts a subject out for good.
func (r *Records) Deny(ctx context.Context, subject string) error {
	return r.exec(ctx, "record the account's revocation", `INSERT INTO denies VALUES ($1) ON CONFLICT DO NOTHING`, subject)
}

// Denied reports whether a subject is shut out.
func (r *Records) Denied(ctx context.Context, subject string) (denied bool, err error) {
	if err := r.db.QueryRow(ctx, `SELECT EXISTS (SELECT FROM denies WHERE subject = $1)`, subject).Scan(&denied); err != nil {
		return false, fmt.Errorf("read the revoked accounts: %w", err)
	}
	return denied, nil
}
