package cli

import (
	"cmp"
	"context"
	"fmt"
	"strings"
	"time"

	"github.com/spf13/cobra"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/fields"
	objects "sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/appliance/api/client"
	"github.com/berth/berth/appliance/internal/tenant"
)

// clusters holds the commands about clusters, and their shared flag.
type clusters struct {
	*app
	owner string
}

func (a *app) clusterCommand() *cobra.Command {
	c := &clusters{app: a}
	cmd := group("cluster", "Create, reach and manage clusters",
		c.create(), c.list(), c.get(), c.logs(), c.kubeconfigCommand(), c.credentials(), c.revoke(), c.revokeOwner(), c.vault(),
		c.start(), c.stop(), c.sleep(), c.repair(), c.upgrade(), c.rollback(), c.backup(), c.restore(), c.delete(),
		c.orphans(), c.recoverOrphan(), c.purgeOrphan(),
		c.scale(), c.loadImage(), c.images(), c.unloadImage())
	cmd.Aliases = []string{"clusters"}
	refuseAtGateway(cmd)
	return c.withOwner(cmd)
}

func (c *clusters) withOwner(cmd *cobra.Command) *cobra.Command {
	cmd.PersistentFlags().StringVar(&c.owner, "owner", "", "the `DID` of the account that owns the cluster")
	cmd.PersistentPreRunE = func(*cobra.Command, []string) error {
		if c.owner == "" {
			return nil
		}
		return api.CheckDID(c.owner)
	}
	return cmd
}

// A target is one cluster that a command acts on.
type target struct {
	*api.Cluster
	cmd    *cobra.Command
	daemon *client.Client
}

// on returns a command whose first argument names a cluster, and which takes up to more others.
func (c *clusters) on(use, short string, more int, run func(t target, args []string) error) *cobra.Command {
	return &cobra.Command{
		Use: use, Short: short, Args: takes(1+more-strings.Count(use, "["), 1+more), ValidArgsFunction: c.complete,
		RunE: func(cmd *cobra.Command, args []string) error {
			if err := api.CheckName(args[0]); err != nil {
				return err
			}
			if len(args) > 1 && strings.Trim(args[1], "./") == "" {
				return fmt.Errorf("%q names nothing: the usage is `%s`", args[1], cmd.UseLine())
			}
			daemon, _, err := c.connect(cmd)
			if err != nil {
				return err
			}
			cluster, err := c.find(cmd.Context(), daemon, args[0])
			if err != nil {
				return err
			}
			return run(target{Cluster: cluster, cmd: cmd, daemon: daemon}, args[1:])
		},
	}
}

// notFound is the error of a name that no cluster has.
type notFound string

func (name notFound) Error() string {
	return fmt.Sprintf("cluster %s not found: `berth cluster list` shows those that exist", string(name))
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

func (c *clusters) complete(cmd *cobra.Command, args []string, _ string) (names []string, _ cobra.ShellCompDirective) {
	ctx, cancel := context.WithTimeout(cmd.Context(), 2*time.Second)
	defer cancel()
	var all api.ClusterList
	if daemon, _, _, err := c.dial(ctx); len(args) == 0 && err == nil && daemon.List(ctx, &all) == nil {
		for _, cluster := range all.Items {
			names = append(names, cluster.Name)
		}
	}
	return names, cobra.ShellCompDirectiveNoFileComp
}

func (c *clusters) create() *cobra.Command {
	var (
		flags                   waitFlags
		version                 string
		sleepAfter, deleteAfter duration
		nodes                   nodeFlags
		vault                   bool
	)
	cmd := &cobra.Command{
		Use: "create NAME", Short: "Create a cluster", Args: takes(1, 1),
		RunE: func(cmd *cobra.Command, args []string) error {
			cluster := api.NewCluster(args[0], c.owner)
			cluster.Spec.Vault = vault
			var errVersion, errSleep, errDelete error
			if cmd.Flags().Changed("version") {
				cluster.Spec.Version, errVersion = api.ParseVersion(version)
			}
			cluster.Spec.SleepAfter, errSleep = timer("--sleep-after", sleepAfter)
			cluster.Spec.DeleteAfter, errDelete = timer("--delete-after", deleteAfter)
			if err := cmp.Or(api.CheckName(cluster.Name), errVersion, errSleep, errDelete, nodes.apply(cmd, &cluster.Spec.Nodes)); err != nil {
				return err
			}
			daemon, _, err := c.connect(cmd)
			if err != nil {
				return err
			}
			t := target{Cluster: cluster, cmd: cmd, daemon: daemon}
			if err := t.create(); err != nil {
				return err
			}
			return t.finish(flags, "created", api.ReasonServing)
		},
	}
	flags.add(cmd, "it is Ready, with the nodes of --min-nodes")
	nodes.add(cmd)
	cmd.Flags().StringVar(&version, "version", "", "the Kubernetes `version`, if not the configured one")
	cmd.Flags().BoolVar(&vault, "vault", false, "give it an OpenBao server of its own, and sync its ExternalSecrets")
	cmd.Flags().Var(&sleepAfter, "sleep-after", "put it to sleep when it has been idle this long")
	cmd.Flags().Var(&deleteAfter, "delete-after", "delete it this long after its creation")
	return atGateway(cmd, func(g *gateway, args []string) error {
		life := int64((time.Duration(deleteAfter) + time.Second - 1) / time.Second)
		return g.create(tenant.CreateInput{Name: args[0], Version: version, MinNodes: &nodes.least, TTLSeconds: &life}, flags)
	}, "sleep-after", "max-nodes", "vault")
}

func timer(flag string, value duration) (*metav1.Duration, error) {
	switch d := time.Duration(value); {
	case d == 0:
		return nil, nil
	case d < time.Second:
		return nil, fmt.Errorf("%s %s is too short: give at least 1s", flag, d)
	default:
		return &metav1.Duration{Duration: d}, nil
	}
}

// create gets the programs first, so that a version which does not exist leaves nothing behind.
func (t target) create() error {
	if t.Spec.Version != "" {
		if err := t.install(t.Spec.Version); err != nil {
			return err
		}
	}
	err := t.daemon.Create(t.cmd.Context(), t.Cluster)
	if apierrors.IsAlreadyExists(err) {
		return errExists(t.Name)
	}
	return err
}

func (t target) install(version string) error {
	var bars downloads
	defer bars.finish()
	return t.daemon.InstallKubernetes(t.cmd.Context(), version, func(p api.Progress) { bars.report(p.Step, p.Done, p.Total) })
}

func errExists(name string) error {
	return fmt.Errorf("cluster %s already exists: choose another name, or run `berth cluster delete %[1]s --wait` first", name)
}
