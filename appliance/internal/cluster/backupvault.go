//go:build linux

package cluster

import (
	"context"
	"errors"
	"fmt"

	"github.com/jackc/pgx/v5"

	"github.com/berth/berth/appliance/internal/backup"
	"github.com/berth/berth/components/openbao/server"
	"github.com/berth/berth/components/postgres"
)

// This file copies a cluster's own vault, whose rows stay sealed.

type vaultSnapshot struct{ tx *postgres.Snapshot }

// snapshotVault returns nil for an instance that has no vault of its own.
func (r *Reconciler) snapshotVault(ctx context.Context, id string) (*vaultSnapshot, error) {
	tx, err := r.Postgres.Snapshot(ctx, vaultDatabaseName(id), nil)
	if errors.Is(err, postgres.ErrNoDatabase) {
		return nil, nil
	} else if err != nil {
		return nil, err
	}
	s, made := &vaultSnapshot{tx}, false
	if err = tx.QueryRow(ctx, `SELECT to_regclass('kv') IS NOT NULL`).Scan(&made); made {
		return s, nil
	}
	if s.close(); err != nil {
		return nil, fmt.Errorf("read the cluster's vault: %w", err)
	}
	return nil, nil
}

func (s *vaultSnapshot) each(ctx context.Context, visit func(backup.Entry) error) error {
	rows, _ := s.tx.Query(ctx, `SELECT parent_path, path, key, value FROM kv`)
	var e backup.Entry
	if _, err := pgx.ForEachRow(rows, []any{&e.Parent, &e.Path, &e.Key, &e.Value}, func() error { return visit(e) }); err != nil {
		return fmt.Errorf("copy the cluster's vault: %w", err)
	}
	return nil
}

func (s *vaultSnapshot) close() {
	if s != nil {
		s.tx.Close()
	}
}

// loadVault gives a new instance what a backup has of a vault. The file's objects must have been read.
func (r *Reconciler) loadVault(ctx context.Context, id string, file *backup.Reader) error {
	if keys := file.Manifest.VaultKeys; keys != nil {
		if err := r.Vault.Create(ctx, vaultKeysPath(id), keys); err != nil {
			return err
		}
	}
	if !file.Manifest.Vault {
		return nil
	}
	pool, err := r.Postgres.Open(ctx, postgres.Database{Name: vaultDatabaseName(id), Create: true, Connections: 1, Own: true})
	if err != nil {
		return err
	}
	defer pool.Close()
	if err := pool.Migrate(ctx, "vault", server.Schema); err != nil {
		return err
	}
	_, err = pool.CopyFrom(ctx, pgx.Identifier{"kv"}, []string{"parent_path", "path", "key", "value"}, pgx.CopyFromFunc(func() ([]any, error) {
		e, err := file.Entry()
		if e == nil || err != nil {
			return nil, err
		}
		return []any{e.Parent, e.Path, e.Key, e.Value}, nil
	}))
	if err != nil {
		return fmt.Errorf("fill the cluster's vault: %w", err)
	}
	return nil
}
