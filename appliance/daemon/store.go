//go:build linux

package daemon

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"

	"github.com/berth/berth/appliance/config"
	"github.com/berth/berth/appliance/internal/records"
	"github.com/berth/berth/components/kine"
	"github.com/berth/berth/components/openbao"
	"github.com/berth/berth/components/postgres"
	"github.com/berth/berth/components/programs"
	"github.com/berth/berth/components/vault"
)

// firstClusterUser is where clusters start in the appliance's block of user ids. PostgreSQL has the block's first.
const firstClusterUser = 1024

func (d *daemon) openPostgres(ctx context.Context, installation programs.Installation) (err error) {
	if err := os.MkdirAll(d.sockets(), 0o700); err != nil {
		return fmt.Errorf("make the directory for sockets: %w", err)
	}
	cfg := d.cfg.Load().Postgres
	if cfg.URL != "" {
		d.postgres, err = postgres.Connect(ctx, cfg.URL, cfg.MaxConnections)
	} else if major, _ := postgres.DataMajor(d.state().Postgres()); major == 0 && d.stamp.Provisioned {
		err = d.lostDatabases(fmt.Errorf("%s holds no data", d.state().Postgres()))
	} else {
		d.postgres, err = postgres.Start(ctx, postgres.Embedded{
			Programs: installation.Dir, Major: installation.Major, Dir: d.state().Postgres(), Sockets: filepath.Join(d.sockets(), "postgres"),
			User: d.claim.FirstUser, Group: d.group.Child("postgres"), Budget: cfg.MaxConnections, Log: d.Log,
		})
	}
	if err != nil {
		return err
	}
	d.onStop(d.postgres.Close)
	return nil
}

// ownDatabase describes one of the appliance's own two.
func (d *daemon) ownDatabase(suffix string) postgres.Database {
	return postgres.Database{Name: "berth_" + d.stamp.Appliance + suffix, Create: !d.stamp.Provisioned, Connections: 4, Own: true}
}

func (d *daemon) lostDatabases(cause error) error {
	return fmt.Errorf("this appliance has had databases, but %w: set postgres.url as it was, restore them, or start anew with an empty --state-dir", cause)
}

// openDatabase returns a pool that lasts until the shutdown.
func (d *daemon) openDatabase(ctx context.Context, db postgres.Database) (*postgres.Pool, error) {
	pool, err := d.postgres.Open(ctx, db)
	if errors.Is(err, postgres.ErrNoDatabase) {
		return nil, d.lostDatabases(err)
	} else if err != nil {
		return nil, err
	}
	d.onStop(func() error {
		pool.Close()
		return nil
	})
	return pool, nil
}

// openObjects serves a database of objects until the shutdown, and returns its socket.
func (d *daemon) openObjects(ctx context.Context, db postgres.Database, name string) (string, error) {
	socket := filepath.Join(d.sockets(), name+".sock")
	store, err := kine.Open(ctx, d.postgres, kine.Options{
		Database: db, Socket: socket, ManyWriters: db.Shared, Watermark: filepath.Join(d.StateDir, name+".revision"), Log: d.Log,
	})
	if errors.Is(err, postgres.ErrNoDatabase) {
		return "", d.lostDatabases(err)
	} else if err != nil {
		return "", err
	}
	d.onStop(func() error {
		store.Close()
		return nil
	})
	own := ownStore{db.Name, store}
	d.stores = append(d.stores, own)
	d.onStatus(own.describe)
	return socket, nil
}

func (d *daemon) openRecords(ctx context.Context) (err error) {
	d.database, err = d.openDatabase(ctx, d.ownDatabase(""))
	if d.common = d.database; err == nil && d.cfg.Load().Group.Name != "" {
		d.common, err = d.openDatabase(ctx, d.groupDatabase(""))
	}
	if err != nil {
		return err
	}
	if d.records, err = records.Open(ctx, d.common); err != nil {
		return err
	}
	d.records.Clock = d.clock
	renewing, stop := context.WithCancel(context.WithoutCancel(ctx))
	d.onStop(func() error {
		stop()
		return nil
	})
	d.onStatus(d.describeVault)
	d.vault, err = d.openVault(renewing, d.cfg.Load().Vault)
	return err
}

// openVault returns a vault that can be used until ctx ends.
func (d *daemon) openVault(ctx context.Context, cfg config.Vault) (opened vault.Vault, err error) {
	bao := cfg.OpenBao
	if bao.Address != "" {
		opened, err = openbao.Open(ctx, openbao.Options{Address: bao.Address, TokenFile: bao.TokenFile, CAFile: bao.CAFile, Mount: bao.Mount, Log: d.Log})
	} else {
		opened, err = vault.OpenBuiltin(ctx, d.common, cmp.Or(cfg.KeyFile, d.state().VaultKey()))
	}
	switch {
	case d.common == d.database:
		return opened, err
	case err == nil:
		opened, err = shareVault(ctx, opened, d.stamp.Appliance, bao.Address == "")
	}
	if err != nil && bao.Address == "" {
		err = fmt.Errorf("%w (every appliance of a group needs a copy of the same key)", err)
	}
	return opened, err
}
