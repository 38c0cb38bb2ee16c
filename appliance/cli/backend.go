package cli

import (
	"context"
	"fmt"

	"k8s.io/apimachinery/pkg/labels"

	"github.com/spf13/cobra"

	"github.com/berth/berth/appliance/api"
)

// A backend is where the cluster commands act: the operator's daemon, or a tenant's gateway.
type backend interface {
	// list returns what --output prints, and the table that is printed without it.
	list(labels.Selector) (object any, rows table, err error)
	create(name string, flags createFlags) (backendCluster, error)
	// cluster may leave it to the result's methods to find that there is no such cluster.
	cluster(name string) (backendCluster, error)
	versions(ctx context.Context) (api.KubernetesVersionList, error)
	revokeOwner(did string, yes *consent) error
	// volumes lists those of all clusters.
	volumes() ([]listedVolume, error)
}

// A backendCluster is one cluster of a backend.
type backendCluster interface {
	describe(output format) (object any, rows table, err error)
	start() error
	stop(yes *consent) error
	delete(yes *consent) error
	scale(nodes nodeFlags) (running bool, err error)
	// finish says what was done. With --wait it first follows the cluster until its Ready condition has the wanted
	// reason or, if that is Draining, until it is gone.
	finish(flags *waitFlags, done, wanted string) error
	checkVault() error
	kubeconfig(api.KubeconfigRequest) (api.Kubeconfig, error)
	credentials() (object any, rows table, err error)
	revoke(serial string) (revoked string, err error)
	volumes() ([]listedVolume, error)
	deleteVolume(name string) error
}

// gatewayAnnotation marks the cluster commands that also work at a gateway.
const gatewayAnnotation = "gateway"

// withBackend gives a command its body. It names the command's flags that only a daemon understands.
func (c *clusters) withBackend(cmd *cobra.Command, run func(b backend, args []string) error, daemonFlags ...string) *cobra.Command {
	cmd.Annotations = map[string]string{gatewayAnnotation: "true"}
	return withBody(cmd, func(args []string) error {
		switch g, err := gatewayOf(cmd, append(daemonFlags, "owner")...); {
		case err != nil:
			return err
		case g != nil:
			return run(g, args)
		}
		return run(operator{clusters: c, cmd: cmd}, args)
	})
}

// refuseAtGateway keeps a cluster command that needs a daemon from acting on one while the others act on a gateway.
func refuseAtGateway(cmd *cobra.Command) error {
	if cmd.HasSubCommands() || cmd.Annotations[gatewayAnnotation] != "" {
		return nil
	}
	g, err := gatewayOf(cmd, "owner")
	if err != nil || g == nil {
		return err
	}
	return g.lacks("`" + cmd.CommandPath() + "`")
}

// named is like command, for one whose first argument names a cluster.
func (c *clusters) named(use, short string) *cobra.Command {
	cmd := command(use, short)
	cmd.ValidArgsFunction = c.complete
	return cmd
}

// onCluster gives a command a body that acts on a cluster of either backend. The body gets the arguments after the name.
func (c *clusters) onCluster(cmd *cobra.Command, run func(cluster backendCluster, args []string) error, daemonFlags ...string) *cobra.Command {
	return c.withBackend(cmd, func(b backend, args []string) error {
		cluster, err := b.cluster(args[0])
		if err != nil {
			return err
		}
		return run(cluster, args[1:])
	}, daemonFlags...)
}

// onTarget is onCluster for a command that needs a daemon.
func (c *clusters) onTarget(cmd *cobra.Command, run func(t target, args []string) error) *cobra.Command {
	return withBody(cmd, func(args []string) error {
		t, err := operator{clusters: c, cmd: cmd}.target(args[0], args[1:]...)
		if err != nil {
			return err
		}
		return run(t, args[1:])
	})
}

// notFound is the error of a name that no cluster has.
type notFound string

func (name notFound) Error() string {
	return fmt.Sprintf("cluster %s not found: `berth cluster list` shows those that exist", string(name))
}

func errExists(name string) error {
	return fmt.Errorf("cluster %s already exists: choose another name, or run `berth cluster delete %[1]s --wait` first", name)
}
