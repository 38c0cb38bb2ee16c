//go:build linux

package records

import (
	"context"
	"errors"
	"fmt"

	"github.com/jackc/pgx/v5"

	"github.com/berth/berth/appliance/api"
)

// A credential that is in a backup has a row in backed_up, which outlasts its record and its cluster. The trigger
// copies each revocation there, so that no backup brings the credential back.
const backupsSchema = `
	CREATE TABLE backed_up (serial text PRIMARY KEY, not_after timestamptz, revoked_at timestamptz);
	CREATE FUNCTION remember_revocation() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
		UPDATE backed_up SET revoked_at = NEW.revoked_at WHERE serial = NEW.serial AND revoked_at IS NULL;
		RETURN NULL;
	END $$;
	CREATE TRIGGER remember_revocation AFTER UPDATE OF revoked_at ON credentials FOR EACH ROW EXECUTE FUNCTION remember_revocation();
	CREATE TABLE restores (
		instance text PRIMARY KEY, appliance text NOT NULL, namespace text NOT NULL, name text NOT NULL,
		version text NOT NULL, replaces text NOT NULL, port integer NOT NULL, denies boolean NOT NULL)`

const restoreColumns = `instance, appliance, namespace, name, version, replaces, port, denies`

// Restore is the record of a restore that has begun, and has been neither finished nor undone.
type Restore struct {
	// Instance is the new id, and Appliance the one that is at work on it.
	Instance, Appliance string
	Namespace, Name     string
	// Version is the Kubernetes that it starts with.
	Version string
	// Replaces is the instance that the cluster had before, if it existed, and Port that one's.
	Replaces string
	Port     int
	// Denies is true if the backup says that the owner was revoked.
	Denies bool
}

// ErrNoRestore reports that no restore is at work on an instance, or that what it had made is gone.
var ErrNoRestore = errors.New("no such restore")

// BeginRestore comes before any side effect of a restore.
func (r *Records) BeginRestore(ctx context.Context, s Restore) error {
	return r.exec(ctx, "record the restore", `INSERT INTO restores (`+restoreColumns+`) VALUES ($1, $2, $3, $4, $5, $6, $7, $8)`,
		s.Instance, s.Appliance, s.Namespace, s.Name, s.Version, s.Replaces, s.Port, s.Denies)
}

// Restores lists those of every appliance.
func (r *Records) Restores(ctx context.Context) ([]Restore, error) {
	return queryAll[Restore](ctx, r, "read the restores", `SELECT `+restoreColumns+` FROM restores`)
}

// EndRestore forgets a restore.
func (r *Records) EndRestore(ctx context.Context, instance string) error {
	return r.exec(ctx, "record the end of the restore", `DELETE FROM restores WHERE instance = $1`, instance)
}

// ExportCredentials lists an instance's credentials for a backup. From then on their revocations are remembered until they expire.
func (r *Records) ExportCredentials(ctx context.Context, instance string) ([]api.Credential, error) {
	if err := r.exec(ctx, "delete the expired credentials of backups", `DELETE FROM backed_up WHERE not_after < least(now(), $1)`, r.Clock.Now()); err != nil {
		return nil, err
	}
	// The lock puts a revocation either before this statement or after it.
	return queryAll[api.Credential](ctx, r, "read the credentials", `WITH listed AS (SELECT * FROM credentials WHERE instance = $1 FOR SHARE),
		noted AS (INSERT INTO backed_up SELECT serial, not_after FROM listed WHERE `+valid+` ORDER BY serial ON CONFLICT DO NOTHING)
		SELECT `+credentialColumns+` FROM listed ORDER BY created_at`, instance)
}

// ImportCredentials gives an instance those of a backup. One that is revoked in it, or was revoked here at any time, is revoked.
func (r *Records) ImportCredentials(ctx context.Context, instance string, credentials []api.Credential) error {
	var batch pgx.Batch
	for _, c := range credentials {
		if c.Revoked && c.RevokedAt == nil {
			c.RevokedAt = &c.CreatedAt
		}
		batch.Queue(`WITH known AS (INSERT INTO backed_up VALUES ($2, $5, $6)
				ON CONFLICT (serial) DO UPDATE SET revoked_at = coalesce(backed_up.revoked_at, excluded.revoked_at) RETURNING revoked_at)
			INSERT INTO credentials (instance, serial, subject, created_at, not_after, revoked_at, role) SELECT $1, $2, $3, $4, $5, revoked_at, $7 FROM known`,
			instance, c.Serial, c.Subject, c.CreatedAt, c.NotAfter, c.RevokedAt, c.Role)
	}
	if err := r.db.SendBatch(ctx, &batch).Close(); err != nil {
		return fmt.Errorf("record the credentials: %w", err)
	}
	return nil
}

// Transfer gives a restored instance the ports, the host names and the credentials of the one that it replaces, if any. It can be repeated.
func (r *Records) Transfer(ctx context.Context, s Restore) error {
	r.allocating.Lock()
	defer r.allocating.Unlock()
	err := pgx.BeginFunc(ctx, r.db, func(tx pgx.Tx) error {
		var spare int
		if err := tx.QueryRow(ctx, `SELECT port FROM instances WHERE id = $1 FOR UPDATE`, s.Instance).Scan(&spare); errors.Is(err, pgx.ErrNoRows) {
			return ErrNoRestore
		} else if err != nil {
			return err
		}
		var batch pgx.Batch
		if s.Port != 0 && s.Port != spare {
			// Ports are unique after each statement, so the swap takes three.
			const setPort = `UPDATE instances SET port = $2 WHERE id = $1`
			batch.Queue(setPort, s.Replaces, -s.Port)
			batch.Queue(setPort, s.Instance, s.Port)
			batch.Queue(setPort, s.Replaces, spare)
		}
		batch.Queue(`UPDATE hosts SET instance = $1 WHERE instance = $2`, s.Instance, s.Replaces)
		batch.Queue(`UPDATE ports SET instance = $1 WHERE instance = $2`, s.Instance, s.Replaces)
		// They move, so that a revocation which comes too late for the old instance fails instead of being lost.
		batch.Queue(`WITH moved AS (DELETE FROM credentials WHERE instance = $2 RETURNING *)
			INSERT INTO credentials (instance, serial, subject, created_at, not_after, revoked_at, role)
			SELECT $1, serial, subject, created_at, not_after, revoked_at, role FROM moved
			ON CONFLICT (instance, serial) DO UPDATE SET revoked_at = coalesce(credentials.revoked_at, excluded.revoked_at)`, s.Instance, s.Replaces)
		batch.Queue(`UPDATE credentials SET revoked_at = backed_up.revoked_at FROM backed_up
			WHERE instance = $1 AND credentials.serial = backed_up.serial AND credentials.revoked_at IS NULL AND backed_up.revoked_at IS NOT NULL`, s.Instance)
		return tx.SendBatch(ctx, &batch).Close()
	})
	if err != nil {
		return fmt.Errorf("move the port and the credentials to the restored cluster: %w", err)
	}
	return nil
}
