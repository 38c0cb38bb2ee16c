package cli

import (
	"context"
	"fmt"
	"net/http"
	"time"

	"github.com/spf13/cobra"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/appliance/internal/kubeversion"
	"github.com/berth/berth/appliance/internal/tenant"
)

func (c *clusters) versions() *cobra.Command {
	cmd := command("versions", "List the Kubernetes versions that a cluster can run, and when each ends")
	output := addOutput(cmd)
	return c.withBackend(cmd, func(b backend, _ []string) error {
		list, err := b.versions(cmd.Context())
		if err != nil {
			return err
		}
		return output.print(cmd, list, describeVersions(list))
	})
}

func describeVersions(list api.KubernetesVersionList) table {
	sources := map[api.VersionSource]string{api.VersionBuiltIn: "built in", api.VersionInstalled: "installed", api.VersionDownloadable: "downloadable"}
	rows := table{{"VERSION", "SOURCE", "SUPPORT"}}
	for _, v := range list.Items {
		name, support := v.Version, "until "
		if v.Default {
			name += " (default)"
		}
		if v.Ended {
			support = "ended "
		}
		rows.add(name, sources[v.Source], support+v.EndsAt.Format(time.DateOnly))
	}
	return rows
}

func (o operator) versions(ctx context.Context) (api.KubernetesVersionList, error) {
	daemon, err := o.clusters.connect(o.cmd)
	if err != nil {
		return api.KubernetesVersionList{}, err
	}
	return daemon.KubernetesVersions(ctx)
}

func (g *gateway) versions(ctx context.Context) (api.KubernetesVersionList, error) {
	return tenant.Call[api.KubernetesVersionList](ctx, g.Client, http.MethodGet, "/xrpc/"+tenant.ListVersions, nil)
}

// resolve turns a minor version into the daemon's newest patch of it, which is never older than the one that the cluster runs.
func (t target) resolve(wanted string) (string, error) {
	if !api.IsMinor(wanted) {
		return wanted, nil
	}
	list, err := t.daemon.KubernetesVersions(t.cmd.Context())
	if err != nil {
		return "", fmt.Errorf("ask for the newest patch of %s: %w", wanted, err)
	}
	if newest := kubeversion.Newest(wanted, append(list.Versions(), t.Status.Version)); newest != "" {
		return newest, nil
	}
	return "", fmt.Errorf("the daemon's nodes do not run Kubernetes %s: choose a version from `berth cluster versions`, or update Berth", wanted)
}
