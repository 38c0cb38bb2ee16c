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

	"k8s.io/apimachinery/pkg/labels"

	"github.com/dustin/go-humanize"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/appliance/internal/tenant"
	"github.com/berth/berth/internal/refusal"
)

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

// askAboutVolumes asks about the local volumes on the rented nodes of a cluster, or with "" of all clusters. It reports whether there are any.
func (g *gateway) askAboutVolumes(yes *consent, name string) (bool, error) {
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

func tenantVolumes(clusters ...tenant.Cluster) (all []listedVolume) {
	for _, c := range clusters {
		for _, v := range c.Volumes {
			all = append(all, listedVolume{Cluster: c.Name, ClusterVolume: v})
		}
	}
	return all
}

func (g *gateway) volumes() ([]listedVolume, error) {
	all, err := g.clusters(g.cmd.Context())
	return tenantVolumes(all.Clusters...), err
}

func phaseShown(c tenant.Cluster) string {
	if c.Sleeping {
		return string(api.PhaseSleeping)
	}
	return c.Phase
}

func (g *gateway) list(labels.Selector) (any, table, error) {
	all, err := g.clusters(g.cmd.Context())
	rows := table{{"NAME", "PHASE", "VERSION", "URL", "AGE"}}
	for _, c := range all.Clusters {
		created, _ := time.Parse(time.RFC3339, c.CreatedAt) // the lexicon says so
		rows.add(c.Name, phaseShown(c), cmp.Or(c.Version, "-"), cmp.Or(c.Server, "-"), age(created))
	}
	return all, rows, err
}

// create refuses a name that is taken, as a daemon does. The gateway's method would change that cluster instead.
func (g *gateway) create(name string, flags createFlags) (backendCluster, error) {
	if _, err := g.find(g.cmd.Context(), name); err == nil {
		return nil, errExists(name)
	} else if !errors.As(err, new(notFound)) {
		return nil, err
	}
	cluster, seconds := tenantCluster{g, name}, int64((time.Duration(flags.deleteAfter)+time.Second-1)/time.Second)
	return cluster, cluster.change(tenant.CreateCluster, tenant.CreateInput{Name: name, Version: flags.version, MinNodes: &flags.nodes.least, TTLSeconds: &seconds})
}

func (g *gateway) cluster(name string) (backendCluster, error) { return tenantCluster{g, name}, nil }

func (g *gateway) revokeOwner(did string, yes *consent) error {
	if _, err := g.askAboutVolumes(yes, ""); err != nil {
		return err
	}
	_, err := procedure[tenant.Revocations](g, tenant.RevokeIdentity, tenant.IdentityInput{DID: did})
	return err
}

// A tenantCluster is one cluster at a gateway, which may not exist.
type tenantCluster struct {
	gateway *gateway
	name    string
}

func (t tenantCluster) find() (tenant.Cluster, error) {
	return t.gateway.find(t.gateway.cmd.Context(), t.name)
}

func (t tenantCluster) describe(format) (any, table, error) {
	c, err := t.find()
	rows := table{
		{"name", c.Name}, {"phase", phaseShown(c)}, {"reason", c.Message}, {"url", c.Server}, {"version", c.Version}, {"instance", c.Instance},
		{"created", c.CreatedAt}, {"deleted at", c.ExpiresAt}, {"stored", humanize.IBytes(uint64(c.StoredBytes))},
		{"nodes", fmt.Sprintf("%d ready, at least %d", c.ReadyNodes, c.MinNodes)}, {"pods wait", c.NodesMessage},
		{"rented volumes", api.RentedVolumes{Names: c.RentedVolumes, Count: c.RentedVolumeCount}.String()}, {"warning", c.NodesWarning},
	}
	describeVolumes(&rows, c.Volumes)
	for _, v := range c.Volumes {
		if v.Problem != "" {
			rows.add("problem", fmt.Sprintf("volume %s: %s", v, v.Problem))
		}
	}
	return c, slices.DeleteFunc(rows, func(row []string) bool { return row[1] == "" }), err
}

// change calls a procedure. A cluster that has not finished starting is no error, since finish waits for that.
func (t tenantCluster) change(nsid string, input any) error {
	_, err := procedure[tenant.Phase](t.gateway, nsid, input)
	if refused := refusal.As(err); refused != nil && refused.Name == "ClusterNotFound" {
		return notFound(t.name)
	} else if refused != nil && refused.Name == "ClusterInitializing" {
		return nil
	}
	return err
}

func (t tenantCluster) start() error {
	return t.change(tenant.ControlPlaneUp, tenant.Named{Name: t.name})
}

func (t tenantCluster) stop(yes *consent) error {
	agreed, err := t.gateway.askAboutVolumes(yes, t.name)
	if err != nil {
		return err
	}
	return t.change(tenant.ControlPlaneDown, tenant.StopInput{Name: t.name, DeleteVolumes: agreed})
}

func (t tenantCluster) volumes() ([]listedVolume, error) {
	c, err := t.find()
	return tenantVolumes(c), err
}

func (t tenantCluster) deleteVolume(name string) error {
	_, err := procedure[struct{}](t.gateway, tenant.DeleteVolume, tenant.VolumeInput{Cluster: t.name, Name: name})
	return err
}

// delete leaves it to the gateway to say that there is no such cluster.
func (t tenantCluster) delete(yes *consent) error {
	c, err := t.find()
	if err == nil {
		err = yes.toDelete(t.gateway.cmd, tenantVolumes(c), api.RentedVolumes{Names: c.RentedVolumes, Count: c.RentedVolumeCount})
	}
	if err != nil && !errors.As(err, new(notFound)) {
		return err
	}
	return t.change(tenant.DeleteCluster, tenant.Named{Name: t.name})
}

// scale refuses a stopped cluster, because it goes through createCluster, which would also start it.
func (t tenantCluster) scale(nodes nodeFlags) (running bool, err error) {
	switch c, err := t.find(); {
	case err != nil:
		return false, err
	case !t.gateway.cmd.Flags().Changed("min-nodes"):
		return false, errors.New("give --min-nodes")
	case !c.Running:
		return false, fmt.Errorf("cluster %s is stopped: start it first", t.name)
	}
	return true, t.change(tenant.CreateCluster, tenant.CreateInput{Name: t.name, MinNodes: &nodes.least})
}

func (t tenantCluster) finish(flags *waitFlags, done, wanted string) error {
	g := t.gateway
	if !flags.wait {
		return say(g.cmd, "cluster %s is %s", t.name, done)
	}
	err := g.poll(flags, func(ctx context.Context) (string, bool, error) {
		c, err := g.find(ctx, t.name)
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
	if err != nil {
		return err
	}
	return say(g.cmd, "cluster %s is %s", t.name, done)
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

// checkVault cannot fail, since a gateway does not tell whether a cluster has a vault.
func (tenantCluster) checkVault() error { return nil }

// kubeconfig looks for the cluster first, since the gateway's method would create one for a mistyped name.
func (t tenantCluster) kubeconfig(request api.KubeconfigRequest) (api.Kubeconfig, error) {
	if request.TTLSeconds > 24*60*60 {
		return api.Kubeconfig{}, errors.New("--ttl is too long for a gateway: give at most 24h, or 0 for a kubeconfig that lasts until it is revoked")
	}
	if _, err := t.find(); err != nil {
		return api.Kubeconfig{}, err
	}
	issued, err := procedure[tenant.Kubeconfig](t.gateway, tenant.GetKubeconfig, tenant.KubeconfigInput{
		Name: t.name, TTLSeconds: &request.TTLSeconds, User: request.User, Role: request.Role,
	})
	return api.Kubeconfig{Serial: printable(issued.Serial), Kubeconfig: issued.Kubeconfig}, err
}

func (t tenantCluster) credentials() (any, table, error) {
	list, err := ask[tenant.Credentials](t.gateway, http.MethodGet, "/xrpc/"+tenant.ListKubeconfigs+"?name="+url.QueryEscape(t.name), nil)
	rows := table{{"SERIAL", "CREATED", "EXPIRES", "STATE", "USER", "ROLE"}}
	for _, credential := range list.Kubeconfigs {
		var notAfter *time.Time
		if parsed, err := time.Parse(time.RFC3339, credential.NotAfter); err == nil && !credential.NoExpiry {
			notAfter = &parsed
		}
		expires, state := validity(notAfter, credential.Revoked)
		rows.add(credential.Serial, credential.CreatedAt, expires, state, cmp.Or(credential.User, "-"), string(cmp.Or(credential.Role, api.RoleAdmin)))
	}
	return list, rows, err
}

func (t tenantCluster) revoke(serial string) (string, error) {
	revoked, err := procedure[tenant.Revoked](t.gateway, tenant.RevokeKubeconfig, tenant.RevokeInput{Name: t.name, Serial: serial})
	return revoked.Serial, err
}
