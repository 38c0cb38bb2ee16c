package cli

import (
	"cmp"
	"fmt"

	"github.com/spf13/cobra"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/appliance/config"
)

// nodeFlags are --min-nodes and --max-nodes.
type nodeFlags struct{ least, most int32 }

func (n *nodeFlags) add(cmd *cobra.Command) {
	cmd.Flags().Int32Var(&n.least, "min-nodes", 0, "keep this `number` of nodes, even without pods")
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
	cmd := c.onCluster("scale NAME", "Change a cluster's minimum and maximum number of nodes", 0, func(_ *cobra.Command, cluster backendCluster, _ []string) error {
		running, err := cluster.scale(nodes)
		if err != nil {
			return err
		}
		flags.wait = flags.wait && running
		return cluster.finish(flags, "scaled", api.ReasonServing)
	}, "max-nodes")
	flags.add(cmd, "it has the nodes of --min-nodes")
	nodes.add(cmd)
	return cmd
}

// nodeProgress says how far a serving cluster is from its minimum of nodes. A node is ready only once its DNS answers.
func nodeProgress(cluster *api.Cluster) (step string, done bool, err error) {
	nodes := cluster.Condition(api.ConditionNodesProvisioned)
	if nodes.Reason == api.ReasonNoRequester {
		err = fmt.Errorf("cluster %s is Ready, but %s", cluster.Name, printable(nodes.Message))
	}
	return fmt.Sprintf("%d of %d nodes are ready: %s", cluster.Status.Nodes.Ready, cluster.Spec.Nodes.Min, cmp.Or(nodes.Message, "waiting")), false, err
}
