package cli

import (
	"cmp"
	"errors"
	"fmt"

	"github.com/spf13/cobra"
	objects "sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/appliance/config"
)

// nodeFlags are --min-nodes and --max-nodes.
type nodeFlags struct{ least, most int32 }

func (n *nodeFlags) add(cmd *cobra.Command) {
	cmd.Flags().Int32Var(&n.least, "min-nodes", 0, "keep this `number` of nodes, also without pods")
	cmd.Flags().Int32Var(&n.most, "max-nodes", 0, "rent at most this `number` of nodes, if not the configured one")
}

func (n *nodeFlags) apply(cmd *cobra.Command, settings *api.NodeSettings) error {
	if cmd.Flags().Changed("min-nodes") {
		settings.Min = n.least
	}
	if cmd.Flags().Changed("max-nodes") {
		settings.Max = &n.most
	}
	switch most := settings.Max; {
	case settings.Min < 0 || settings.Min > config.MaxNodes:
		return fmt.Errorf("--min-nodes is 0 to %d", config.MaxNodes)
	case most != nil && (*most < max(settings.Min, 1) || *most > config.MaxNodes):
		return fmt.Errorf("--max-nodes is 1 to %d, and at least --min-nodes", config.MaxNodes)
	}
	return nil
}

func (c *clusters) scale() *cobra.Command {
	var flags waitFlags
	var nodes nodeFlags
	cmd := c.on("scale NAME", "Change the least and the most nodes that a cluster has", 0, func(t target, _ []string) error {
		before := t.DeepCopy()
		if !t.cmd.Flags().Changed("min-nodes") && !t.cmd.Flags().Changed("max-nodes") {
			return errors.New("give --min-nodes or --max-nodes")
		}
		if err := nodes.apply(t.cmd, &t.Spec.Nodes); err != nil {
			return err
		}
		if err := t.daemon.Patch(t.cmd.Context(), t.Cluster, objects.MergeFrom(before)); err != nil {
			return err
		}
		flags.wait = flags.wait && t.IsRunning()
		return t.finish(flags, "scaled", api.ReasonServing)
	})
	flags.add(cmd, "it has the nodes of --min-nodes")
	nodes.add(cmd)
	return atGateway(cmd, func(g *gateway, args []string) error { return g.scale(args[0], nodes.least, flags) }, "max-nodes")
}

// nodeProgress says how far a serving cluster is from its floor of nodes. A node is ready only once its DNS answers.
func nodeProgress(cluster *api.Cluster) (step string, done bool, err error) {
	nodes := cluster.Condition(api.ConditionNodesProvisioned)
	if nodes.Reason == api.ReasonNoRequester {
		err = fmt.Errorf("cluster %s is Ready, but %s", cluster.Name, printable(nodes.Message))
	}
	return fmt.Sprintf("%d of %d nodes are ready: %s", cluster.Status.Nodes.Ready, cluster.Spec.Nodes.Min, cmp.Or(nodes.Message, "waiting")), false, err
}
