//go:build linux

// Package deps finds or fetches the programs that a configuration needs: PostgreSQL, Kubernetes, dumbpipe and the nodes' programs.
package deps

import (
	"context"
	"errors"
	"io/fs"
	"os"
	"path/filepath"

	"github.com/berth/berth/appliance/config"
	"github.com/berth/berth/appliance/internal/nodes/downloads"
	"github.com/berth/berth/appliance/internal/state"
	"github.com/berth/berth/components/postgres"
	"github.com/berth/berth/components/programs"
)

// Installer needs no daemon.
type Installer struct {
	Cache programs.Cache
	// State may hold PostgreSQL's data, whose major version the programs must have.
	State state.Dir
}

// Installed says where the programs are.
type Installed struct {
	Kubernetes string
	// Postgres is empty if the configuration names an external server.
	Postgres programs.Installation
}

// Install finds or fetches PostgreSQL and one version of Kubernetes.
func (i Installer) Install(ctx context.Context, cfg *config.Config, version string, report programs.Progress) (found Installed, err error) {
	if found.Postgres, err = i.InstallPostgres(ctx, cfg, report); err == nil {
		found.Kubernetes, err = i.InstallKubernetes(ctx, cfg, version, report)
	}
	return found, err
}

// InstallPostgres finds or fetches nothing if the configuration names an external server.
func (i Installer) InstallPostgres(ctx context.Context, cfg *config.Config, report programs.Progress) (programs.Installation, error) {
	if cfg.Postgres.URL != "" {
		return programs.Installation{}, nil
	}
	return i.postgres(cfg, func(source programs.Postgres) (programs.Installation, error) { return source.Install(ctx, report) })
}

// InstallNodes finds or fetches kubelet and kube-proxy for nodes of this machine's architecture, and returns their directory.
func (i Installer) InstallNodes(ctx context.Context, cfg *config.Config, version string, report programs.Progress) (string, error) {
	files, err := i.Nodes(cfg).Install(ctx, version, downloads.Arch(), report)
	if err != nil {
		return "", err
	}
	return filepath.Dir(files[0].Path), nil
}

// NeedsDumbpipe reports whether a configuration has an iroh endpoint. Without one, dumbpipe is needed only to call a peer that has.
func NeedsDumbpipe(cfg *config.Config) bool {
	m := cfg.Market
	return m.Bidder != nil && m.EndpointOf(m.Bidder.Party).Iroh || m.Requester != nil && m.EndpointOf(*m.Requester).Iroh
}

// FindPostgres returns the installation that Install would use, and fetches nothing.
func (i Installer) FindPostgres(ctx context.Context, cfg *config.Config) (programs.Installation, error) {
	return i.postgres(cfg, func(source programs.Postgres) (programs.Installation, error) { return source.Find(ctx) })
}

// postgres has get choose an installation, and checks that it can open the data that is there.
func (i Installer) postgres(cfg *config.Config, get func(programs.Postgres) (programs.Installation, error)) (found programs.Installation, err error) {
	source := programs.Postgres{Cache: i.Cache, Path: cfg.Postgres.Path}
	// A user other than root cannot read the state, but may still install programs or run the doctor.
	if _, errState := os.Stat(i.State.Config()); !errors.Is(errState, fs.ErrPermission) {
		source.Major, err = postgres.DataMajor(i.State.Postgres())
	}
	if err == nil {
		found, err = get(source)
	}
	if err == nil && source.Major != 0 {
		err = postgres.CheckData(i.State.Postgres(), found.Major)
	}
	return found, err
}

// Kubernetes returns the source of the control plane's programs.
func (i Installer) Kubernetes(cfg *config.Config) programs.Kubernetes {
	return programs.Kubernetes{Cache: i.Cache, Paths: cfg.Kubernetes.Paths, ReleaseURL: cfg.Kubernetes.ReleaseURL}
}

// Nodes returns the source of the nodes' programs.
func (i Installer) Nodes(cfg *config.Config) programs.Nodes {
	return programs.Nodes{Kubernetes: i.Kubernetes(cfg), Dir: cfg.Nodes.Downloads.Dir}
}

// CheckDownloads refuses a nodes.downloads that cannot be served.
func (i Installer) CheckDownloads(cfg *config.Config) error {
	return downloads.Check(i.Nodes(cfg), cfg.Nodes.Downloads)
}
