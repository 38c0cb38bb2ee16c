//go:build linux

// Package stores opens where an appliance keeps its data: PostgreSQL, the records, the vault and the control API's objects.
package stores

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"path/filepath"

	"github.com/berth/berth/appliance/config"
	"github.com/berth/berth/appliance/internal/records"
	"github.com/berth/berth/appliance/internal/safeclock"
	"github.com/berth/berth/appliance/internal/state"
	"github.com/berth/berth/components/kine"
	"github.com/berth/berth/components/openbao"
	"github.com/berth/berth/components/postgres"
	"github.com/berth/berth/components/process"
	"github.com/berth/berth/components/programs"
	"github.com/berth/berth/components/vault"
)

// Options say where the stores are.
type Options struct {
	// Config is that of the start. The settings that are read from it change only with a restart.
	Config *config.Config
	State  state.Dir
	Stamp  *state.Stamp
	// Sockets is the directory for unix sockets.
	Sockets string
	// Programs, User and Cgroup are those of the embedded PostgreSQL.
	Programs programs.Installation
	User     int
	Cgroup   *process.Group
	Clock    *safeclock.Clock
	Log      *slog.Logger
	// OnStop is given a function that closes each thing that is opened. The caller runs them in reverse order.
	OnStop func(func() error)
}

// Stores are open until the functions that Options.OnStop was given have run.
type Stores struct {
	Postgres *postgres.Server
	// Database is the appliance's own.
	Database *postgres.Pool
	Records  *records.Records
	Vault    vault.Vault

	options Options
	// common holds the records and the built-in vault. It is Database unless there is a group.
	common  *postgres.Pool
	objects []objectStore
}

// Open starts or connects to PostgreSQL, and opens the records and the vault.
func Open(ctx context.Context, o Options) (_ *Stores, err error) {
	s := &Stores{options: o}
	if s.Postgres, err = OpenPostgres(ctx, o); err != nil {
		return nil, err
	}
	s.Database, err = s.openDatabase(ctx, s.ownDatabase(""))
	s.common = s.Database
	if err == nil && o.Config.Group.Name != "" {
		s.common, err = s.openDatabase(ctx, s.groupDatabase(""))
	}
	if err != nil {
		return nil, err
	}
	if s.Records, err = records.Open(ctx, s.common); err != nil {
		return nil, err
	}
	s.Records.Clock = o.Clock
	// The vault must outlast ctx, because what stops before it still uses it.
	renewing, stop := context.WithCancel(context.WithoutCancel(ctx))
	s.onStop(stop)
	s.Vault, err = s.OpenVault(renewing, o.Config.Vault)
	return s, err
}

func (s *Stores) onStop(stop func()) {
	s.options.OnStop(func() error {
		stop()
		return nil
	})
}

// OpenPostgres starts the server or connects to it, and opens no database.
func OpenPostgres(ctx context.Context, o Options) (server *postgres.Server, err error) {
	cfg := o.Config.Postgres
	if err := os.MkdirAll(o.Sockets, 0o700); err != nil {
		return nil, fmt.Errorf("make the directory for sockets: %w", err)
	}
	if cfg.URL != "" {
		server, err = postgres.Connect(ctx, cfg.URL, cfg.MaxConnections)
	} else if major, _ := postgres.DataMajor(o.State.Postgres()); major == 0 && o.Stamp.Provisioned {
		err = lostDatabases(fmt.Errorf("%s holds no data", o.State.Postgres()))
	} else {
		server, err = postgres.Start(ctx, postgres.Embedded{
			Programs: o.Programs.Dir, Major: o.Programs.Major, Dir: o.State.Postgres(), Sockets: filepath.Join(o.Sockets, "postgres"),
			User: o.User, Group: o.Cgroup, Budget: cfg.MaxConnections, Log: o.Log,
		})
	}
	if err == nil {
		o.OnStop(server.Close)
	}
	return server, err
}

// ownDatabase describes one of the appliance's two databases: the main one, or that of the objects.
func (s *Stores) ownDatabase(suffix string) postgres.Database {
	return postgres.Database{Name: s.options.Stamp.Database() + suffix, Create: !s.options.Stamp.Provisioned, Connections: 4, Own: true}
}

// groupDatabase describes one of the group's two.
func (s *Stores) groupDatabase(suffix string) postgres.Database {
	db := s.ownDatabase(suffix)
	db.Name, db.Shared = "berth_group_"+s.options.Config.Group.Name+suffix, true
	return db
}

func lostDatabases(cause error) error {
	return fmt.Errorf("this appliance has had databases, but %w: set postgres.url as it was, restore them, or start anew with an empty --state-dir", cause)
}

func (s *Stores) openDatabase(ctx context.Context, db postgres.Database) (*postgres.Pool, error) {
	pool, err := s.Postgres.Open(ctx, db)
	if errors.Is(err, postgres.ErrNoDatabase) {
		return nil, lostDatabases(err)
	} else if err != nil {
		return nil, err
	}
	s.onStop(pool.Close)
	return pool, nil
}

// OpenLeaseDatabase returns connections for the group's lease alone, so that no flood of other queries delays its renewal.
func (s *Stores) OpenLeaseDatabase(ctx context.Context) (*postgres.Pool, error) {
	db := s.groupDatabase("")
	db.Connections = 3
	return s.openDatabase(ctx, db)
}

// OpenObjects serves the control API's objects over etcd's protocol. It returns the socket for the appliance's own objects
// and, in a group, the one for the Cluster objects. All databases exist after that, which it records in the stamp.
func (s *Stores) OpenObjects(ctx context.Context) (own, group string, err error) {
	o := s.options
	own, err = s.serveObjects(ctx, s.ownDatabase("_objects"), "objects")
	if err == nil && o.Config.Group.Name != "" {
		group, err = s.serveObjects(ctx, s.groupDatabase("_objects"), "group")
	}
	if err == nil && !o.Stamp.Provisioned {
		o.Stamp.Provisioned, o.Stamp.Group = true, o.Config.Group.Name
		err = state.WriteJSON(o.State.StampFile(), o.Stamp)
	}
	return own, group, err
}

func (s *Stores) serveObjects(ctx context.Context, db postgres.Database, name string) (socket string, err error) {
	socket = filepath.Join(s.options.Sockets, name+".sock")
	store, err := kine.Open(ctx, s.Postgres, kine.Options{
		Database: db, Socket: socket, ManyWriters: db.Shared, Watermark: filepath.Join(string(s.options.State), name+".revision"), Log: s.options.Log,
	})
	if errors.Is(err, postgres.ErrNoDatabase) {
		return "", lostDatabases(err)
	} else if err != nil {
		return "", err
	}
	s.onStop(store.Close)
	s.objects = append(s.objects, objectStore{db.Name, store})
	return socket, nil
}

// OpenVault returns a vault that can be used until ctx ends.
func (s *Stores) OpenVault(ctx context.Context, cfg config.Vault) (opened vault.Vault, err error) {
	bao := cfg.OpenBao
	if bao.Address != "" {
		opened, err = openbao.Open(ctx, openbao.Options{Address: bao.Address, TokenFile: bao.TokenFile, CAFile: bao.CAFile, Mount: bao.Mount, Log: s.options.Log})
	} else {
		opened, err = vault.OpenBuiltin(ctx, s.common, cmp.Or(cfg.KeyFile, s.options.State.VaultKey()))
	}
	switch {
	case s.common == s.Database:
		return opened, err
	case err == nil:
		opened, err = shareVault(ctx, opened, s.options.Stamp.Appliance, bao.Address == "")
	}
	if err != nil && bao.Address == "" {
		err = fmt.Errorf("%w (every appliance of a group needs a copy of the same key)", err)
	}
	return opened, err
}

// ExistOn reports whether the PostgreSQL server at a URL has this appliance's databases.
func (s *Stores) ExistOn(ctx context.Context, url string) (bool, error) {
	server, err := postgres.Connect(ctx, url, 1)
	if err != nil {
		return false, err
	}
	defer server.Close()
	return server.Has(ctx, s.ownDatabase("").Name)
}
