package cli

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strings"

	"k8s.io/apimachinery/pkg/labels"

	"github.com/spf13/cobra"
	"k8s.io/apimachinery/pkg/fields"
	objects "sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/appliance/api/client"
)

// operator is the backend that uses a daemon's control API. It checks its arguments before it waits for the daemon.
type operator struct {
	clusters *clusters
	cmd      *cobra.Command
}

// all returns the clusters that --owner selects.
func (o operator) all() (all api.ClusterList, err error) {
	daemon, err := o.clusters.connect(o.cmd)
	if err != nil {
		return all, err
	}
	if err := daemon.List(o.cmd.Context(), &all); err != nil {
		return all, fmt.Errorf("list the clusters: %w", err)
	}
	owner := o.clusters.owner
	all.TypeMeta = typeOf("ClusterList")
	all.Items = slices.DeleteFunc(all.Items, func(cluster api.Cluster) bool { return owner != "" && cluster.Spec.Account != owner })
	return all, nil
}

func (o operator) volumes() ([]listedVolume, error) {
	all, err := o.all()
	return volumesOf(all.Items...), err
}

func (o operator) list(selector labels.Selector) (any, table, error) {
	all, err := o.all()
	if err != nil {
		return nil, nil, err
	}
	all.Items = slices.DeleteFunc(all.Items, func(c api.Cluster) bool { return !selector.Matches(labels.Set(c.Labels)) })
	rows := table{{"NAME", "PHASE", "VERSION", "URL", "OWNER", "AGE"}}
	for i := range all.Items {
		cluster := &all.Items[i]
		cluster.TypeMeta, cluster.ManagedFields = typeOf("Cluster"), nil
		rows.add(cluster.Name, string(cluster.Phase()), cmp.Or(cluster.Status.Version, "-"), cmp.Or(cluster.Status.URL, "-"),
			cmp.Or(cluster.Spec.Account, "-"), age(cluster.CreationTimestamp.Time))
	}
	return all, rows, nil
}

func (o operator) cluster(name string) (backendCluster, error) { return o.target(name) }

// target finds a cluster, for a command that has more arguments after its name.
func (o operator) target(name string, more ...string) (t target, err error) {
	if err := cmp.Or(api.CheckName(name), checkSegments(o.cmd, more...)); err != nil {
		return t, err
	}
	t.cmd = o.cmd
	if t.daemon, err = o.clusters.connect(o.cmd); err == nil {
		t.Cluster, err = o.clusters.find(o.cmd.Context(), t.daemon, name)
	}
	return t, err
}

// checkSegments refuses an argument such as "..", which as a part of a URL's path would lead to another route.
func checkSegments(cmd *cobra.Command, args ...string) error {
	for _, arg := range args {
		if strings.Trim(arg, "./") == "" {
			return fmt.Errorf("%q names nothing: the usage is `%s`", arg, cmd.UseLine())
		}
	}
	return nil
}

// find looks a name up. Without --owner it sees only what the operator made, so that no tenant's cluster is hit by a shared name.
func (c *clusters) find(ctx context.Context, daemon *client.Client, name string) (*api.Cluster, error) {
	var named api.ClusterList
	if err := daemon.List(ctx, &named, objects.MatchingFieldsSelector{Selector: fields.OneTermEqualSelector("metadata.name", name)}); err != nil {
		return nil, fmt.Errorf("look for cluster %s: %w", name, err)
	}
	var found []*api.Cluster
	for i := range named.Items {
		switch cluster := &named.Items[i]; {
		case cluster.Namespace == api.Namespace(c.owner):
			return cluster, nil
		case cluster.Spec.Account == c.owner, c.owner == "" && cluster.Labels[api.OperatorLabel] != "":
			found = append(found, cluster)
		}
	}
	switch {
	case len(found) == 1:
		return found[0], nil
	case len(found) > 1 && found[0].Spec.Account == found[1].Spec.Account:
		return nil, fmt.Errorf("cluster %s is in the namespaces %s and %s: use kubectl with the admin's kubeconfig", name, found[0].Namespace, found[1].Namespace)
	case len(found) > 1 || c.owner == "" && len(named.Items) > 0:
		return nil, fmt.Errorf("say whose cluster %s you mean with --owner: `berth cluster list` shows the owners", name)
	}
	return nil, notFound(name)
}

func (o operator) revokeOwner(did string, yes *consent) error {
	daemon, err := o.clusters.connect(o.cmd)
	if err != nil {
		return err
	}
	var list api.ClusterList
	if err := daemon.List(o.cmd.Context(), &list); err != nil {
		return fmt.Errorf("look for the account's clusters: %w", err)
	}
	if _, err := yes.toRelease(o.cmd, daemon, func(claim *api.NodeClaim) bool {
		return slices.ContainsFunc(list.Items, func(c api.Cluster) bool { return c.Spec.Account == did && target{Cluster: &c}.owns(claim) })
	}); err != nil {
		return err
	}
	return daemon.RevokeIdentity(o.cmd.Context(), did)
}
