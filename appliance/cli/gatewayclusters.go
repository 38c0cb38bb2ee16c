package cli

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/http"
	"net/url"
	"slices"
	"time"

	"github.com/dustin/go-humanize"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/appliance/internal/tenant"
	"github.com/berth/berth/internal/refusal"
)

// This file has what the cluster commands do at a gateway.

func (g *gateway) clusters(ctx context.Context) (tenant.Clusters, error) {
	return tenant.Call[tenant.Clusters](ctx, g.Client, http.MethodGet, "/xrpc/"+tenant.ListClusters, nil)
}

func (g *gateway) find(ctx context.Context, name string) (tenant.Cluster, error) {
	all, err := g.clusters(ctx)
	if at := slices.IndexFunc(all.Clusters, func(c tenant.Cluster) bool { return c.Name == name }); at >= 0 {
		return all.Clusters[at], nil
	}
	return tenant.Cluster{}, cmp.Or[error](err, notFound(name))
}

// askAboutVolumes asks about the volumes on the rented nodes of a cluster, or with "" of all clusters. It reports whether there are any.
func (g *gateway) askAboutVolumes(yes consent, name string) (bool, error) {
	all, err := g.clusters(g.cmd.Context())
	if err != nil {
		return false, err
	}
	var volumes api.RentedVolumes
	for _, c := range all.Clusters {
		if name == "" || c.Name == name {
			volumes.Names, volumes.Count = append(volumes.Names, c.RentedVolumes...), volumes.Count+c.RentedVolumeCount
		}
	}
	return volumes.Count > 0, yes.get(g.cmd, volumes)
}

func phaseShown(c tenant.Cluster) string {
	if c.Sleeping {
		return string(api.PhaseSleeping)
	}
	return c.Phase
}

func (g *gateway) list(output format) error {
	all, err := g.clusters(g.cmd.Context())
	if err != nil {
		return err
	}
	t := table{{"NAME", "PHASE", "VERSION", "URL", "AGE"}}
	for _, c := range all.Clusters {
		created, _ := time.Parse(time.RFC3339, c.CreatedAt) // the lexicon says so
		t.add(c.Name, phaseShown(c), cmp.Or(c.Version, "-"), cmp.Or(c.Server, "-"), age(created))
	}
	return output.print(g.cmd, all, t)
}

func (g *gateway) get(name string, output format) error {
	c, err := g.find(g.cmd.Context(), name)
	if err != nil {
		return err
	}
	t := table{
		{"name", c.Name}, {"phase", phaseShown(c)}, {"reason", c.Message}, {"url", c.Server}, {"version", c.Version}, {"instance", c.Instance},
		{"created", c.CreatedAt}, {"deleted at", c.ExpiresAt}, {"stored", humanize.IBytes(uint64(c.StoredBytes))},
		{"nodes", fmt.Sprintf("%d ready, at least %d", c.ReadyNodes, c.MinNodes)}, {"pods wait", c.NodesMessage},
		{"rented volumes", api.RentedVolumes{Names: c.RentedVolumes, Count: c.RentedVolumeCount}.String()}, {"warning", c.NodesWarning},
	}
	return output.print(g.cmd, c, slices.DeleteFunc(t, func(row []string) bool { return row[1] == "" }))
}

// create refuses a name that is taken, as it does at a daemon, though the method would not.
func (g *gateway) create(in tenant.CreateInput, flags waitFlags) error {
	if _, err := g.find(g.cmd.Context(), in.Name); err == nil {
		return errExists(in.Name)
	} else if !errors.As(err, new(notFound)) {
		return err
	}
	return g.change(tenant.CreateCluster, in, in.Name, flags, "created", api.ReasonServing)
}

// scale goes through createCluster, which would also start a cluster.
func (g *gateway) scale(name string, least int32, flags waitFlags) error {
	switch c, err := g.find(g.cmd.Context(), name); {
	case err != nil:
		return err
	case !g.cmd.Flags().Changed("min-nodes"):
		return errors.New("give --min-nodes")
	case !c.Running:
		return fmt.Errorf("cluster %s is stopped: start it first", name)
	}
	return g.change(tenant.CreateCluster, tenant.CreateInput{Name: name, MinNodes: &least}, name, flags, "scaled", api.ReasonServing)
}

// change calls a procedure, and ends like target.finish.
func (g *gateway) change(nsid string, input any, name string, flags waitFlags, done, wanted string) error {
	_, err := procedure[tenant.Phase](g, nsid, input)
	if refused, ok := errors.AsType[*refusal.Error](err); ok && refused.Name == "ClusterNotFound" {
		return notFound(name)
	} else if ok && refused.Name == "ClusterInitializing" {
		err = nil
	}
	if err == nil && flags.wait {
		err = g.poll(flags, func(ctx context.Context) (string, bool, error) {
			c, err := g.find(ctx, name)
			switch gone := errors.As(err, new(notFound)); {
			case gone && wanted == api.ReasonDraining:
				done = "deleted"
				return "", true, nil
			case err != nil:
				return "", gone, err
			case c.Running:
				done = fmt.Sprintf("%s at %s", phaseShown(c), printable(c.Server))
			default:
				done = "stopped"
			}
			return tenantProgress(c, wanted)
		})
	}
	if err != nil {
		return err
	}
	return say(g.cmd, "cluster %s is %s", name, done)
}

// tenantProgress is progress with what a tenant is shown. An error comes with done, since waiting will not mend it.
func tenantProgress(c tenant.Cluster, wanted string) (step string, done bool, err error) {
	step = fmt.Sprintf("%s: %s", c.Phase, cmp.Or(c.Message, "waiting"))
	switch phase := api.Phase(c.Phase); {
	case wanted == api.ReasonDraining && !c.TeardownBlocked:
		return step, false, nil
	case phase == api.PhaseDraining, c.Running != (wanted == api.ReasonServing), c.Running && phase == api.PhaseUnavailable:
		return step, true, fmt.Errorf("cluster %s is %s", c.Name, printable(step))
	case phase == api.PhaseReady:
		return fmt.Sprintf("%d of %d nodes are ready: %s", c.ReadyNodes, c.MinNodes, cmp.Or(c.NodesMessage, "waiting")), c.ReadyNodes >= c.MinNodes, nil
	}
	return step, c.Reason == wanted, nil
}

// kubeconfig looks for the cluster first, since the method would make one of a mistyped name.
func (g *gateway) kubeconfig(name string, ttl time.Duration) (api.Kubeconfig, error) {
	if ttl > 24*time.Hour {
		return api.Kubeconfig{}, errors.New("--ttl is too long for a gateway: give at most 24h, or 0 for a kubeconfig that lasts until it is revoked")
	}
	if _, err := g.find(g.cmd.Context(), name); err != nil {
		return api.Kubeconfig{}, err
	}
	issued, err := procedure[tenant.Kubeconfig](g, tenant.GetKubeconfig, tenant.KubeconfigInput{Name: name, TTLSeconds: new(int64(ttl.Seconds()))})
	return api.Kubeconfig{Serial: printable(issued.Serial), Kubeconfig: issued.Kubeconfig}, err
}

func (g *gateway) credentials(name string, output format) error {
	list, err := ask[tenant.Credentials](g, http.MethodGet, "/xrpc/"+tenant.ListKubeconfigs+"?name="+url.QueryEscape(name), nil)
	if err != nil {
		return err
	}
	rows := table{{"SERIAL", "CREATED", "EXPIRES", "STATE"}}
	for _, credential := range list.Kubeconfigs {
		var notAfter *time.Time
		if parsed, err := time.Parse(time.RFC3339, credential.NotAfter); err == nil && !credential.NoExpiry {
			notAfter = &parsed
		}
		expires, state := validity(notAfter, credential.Revoked)
		rows.add(credential.Serial, credential.CreatedAt, expires, state)
	}
	return output.print(g.cmd, list, rows)
}
