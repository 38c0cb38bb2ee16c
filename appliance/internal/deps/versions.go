//go:build linux

package deps

import (
	"context"
	"time"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/appliance/config"
	"github.com/berth/berth/appliance/internal/kubeversion"
	"github.com/berth/berth/components/programs"
)

// KubernetesVersions lists those that can run here.
func (i Installer) KubernetesVersions(cfg *config.Config, now time.Time) api.KubernetesVersionList {
	had := map[string]api.VersionSource{}
	for version, builtIn := range i.Kubernetes(cfg).Versions() {
		if had[version] = api.VersionInstalled; builtIn {
			had[version] = api.VersionBuiltIn
		}
	}
	return kubeversion.List(had, cfg.Kubernetes.Version, now)
}

// InstallKubernetes finds or fetches a version that someone has chosen. One that the nodes cannot run is never fetched, but
// it is found, so that a daemon which an earlier release set up with it still starts.
func (i Installer) InstallKubernetes(ctx context.Context, cfg *config.Config, version string, report programs.Progress) (string, error) {
	source := i.Kubernetes(cfg)
	if refused := kubeversion.Check(version); refused != nil {
		if _, err := source.Find(version); err != nil {
			return "", refused
		}
	}
	return source.Install(ctx, version, report)
}
