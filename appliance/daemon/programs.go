//go:build linux

package daemon

import (
	"cmp"
	"context"
	"path/filepath"
	"syscall"

	"github.com/berth/berth/appliance/config"
	"github.com/berth/berth/appliance/internal/nodes/downloads"
	"github.com/berth/berth/components/postgres"
	"github.com/berth/berth/components/programs"
)

// Installed says where the programs are.
type Installed struct {
	Kubernetes string
	// Postgres is empty if the configuration names an external server.
	Postgres programs.Installation
}

// Install finds or fetches what Serve needs, without a daemon. An empty version is the configured one.
func Install(ctx context.Context, options Options, version string) (Installed, error) {
	cfg, err := options.loadConfig()
	if err != nil {
		return Installed{}, err
	}
	// Members run as other users.
	syscall.Umask(0o022)
	return options.install(ctx, cfg, cmp.Or(version, cfg.Kubernetes.Version))
}

// InstallNodes finds or fetches kubelet and kube-proxy for nodes of this machine's architecture, and returns their directory.
func InstallNodes(ctx context.Context, options Options, version string) (string, error) {
	cfg, err := options.loadConfig()
	if err != nil {
		return "", err
	}
	files, err := options.nodeSource(cfg).Install(ctx, cmp.Or(version, cfg.Kubernetes.Version), downloads.Arch(), options.Progress)
	if err != nil {
		return "", err
	}
	return filepath.Dir(files[0].Path), nil
}

func (o Options) install(ctx context.Context, cfg *config.Config, version string) (found Installed, err error) {
	if cfg.Postgres.URL == "" {
		source, err := o.postgresSource(cfg)
		if err == nil {
			found.Postgres, err = source.Install(ctx, o.Progress)
		}
		if err == nil && source.Major != 0 {
			err = postgres.CheckData(o.state().Postgres(), found.Postgres.Major)
		}
		if err != nil {
			return found, err
		}
	}
	found.Kubernetes, err = o.kubernetesSource(cfg).Install(ctx, version, o.Progress)
	return found, err
}

func (o Options) kubernetesSource(cfg *config.Config) programs.Kubernetes {
	return programs.Kubernetes{Cache: programs.Cache(o.CacheDir), Paths: cfg.Kubernetes.Paths, ReleaseURL: cfg.Kubernetes.ReleaseURL}
}

func (o Options) postgresSource(cfg *config.Config) (source programs.Postgres, err error) {
	source = programs.Postgres{Cache: programs.Cache(o.CacheDir), Path: cfg.Postgres.Path}
	if o.stateReadable() {
		source.Major, err = postgres.DataMajor(o.state().Postgres())
	}
	return source, err
}
