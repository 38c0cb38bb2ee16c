package cli

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/spf13/cobra"
	objects "sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/appliance/api/client"
	"github.com/berth/berth/appliance/config"
)

func (a *app) nodeCommand() *cobra.Command {
	c := &clusters{app: a}
	cmd := c.withOwner(group("node", "List worker nodes, and add machines of your own", c.listNodes(), c.nodeToken(), c.deleteNode()))
	cmd.Aliases = []string{"nodes"}
	cmd.PersistentPreRunE = func(*cobra.Command, []string) error { return c.checkOwner() }
	cmd.AddCommand(machineCommands()...)
	return cmd
}

// listClaims returns the NodeClaims of a cluster or, without one, those of an owner or of everyone.
func listClaims(ctx context.Context, daemon *client.Client, cluster *api.Cluster, owner string) (list api.NodeClaimList, err error) {
	var only []objects.ListOption
	if cluster != nil {
		only = claimsOf(cluster)
	} else if owner != "" {
		only = append(only, objects.InNamespace(api.Namespace(owner)))
	}
	if err := daemon.List(ctx, &list, only...); err != nil {
		return list, fmt.Errorf("list the nodes: %w", err)
	}
	list.TypeMeta = typeOf("NodeClaimList")
	for i := range list.Items {
		list.Items[i].TypeMeta, list.Items[i].ManagedFields = typeOf("NodeClaim"), nil
	}
	slices.SortStableFunc(list.Items, func(a, b api.NodeClaim) int { return a.CreationTimestamp.Compare(b.CreationTimestamp.Time) })
	return list, nil
}

func claimsOf(cluster *api.Cluster) []objects.ListOption {
	return []objects.ListOption{objects.InNamespace(cluster.Namespace), objects.MatchingFields{"spec.clusterRef.name": cluster.Name}}
}

func bidderOf(claim api.NodeClaim) string {
	if claim.Spec.Local != 0 {
		return "local"
	} else if claim.Spec.OwnMachine {
		return "own machine"
	}
	return cmp.Or(claim.Status.Contract.Winner, "-")
}

func (c *clusters) listNodes() *cobra.Command {
	cmd := c.named("list [CLUSTER]", "List the nodes, each with its phase, bidder, age and current step")
	cmd.Aliases = []string{"ls"}
	output := addOutput(cmd)
	return c.withDaemon(cmd, func(daemon *client.Client, args []string) (err error) {
		var cluster *api.Cluster
		if len(args) > 0 {
			if cluster, err = c.find(cmd.Context(), daemon, args[0]); err != nil {
				return err
			}
		}
		list, err := listClaims(cmd.Context(), daemon, cluster, c.owner)
		if err != nil {
			return err
		}
		t := table{{"NAME", "CLUSTER", "PHASE", "BIDDER", "AGE", "STEP"}}
		for _, claim := range list.Items {
			step := claim.Status.Message
			if claim.Status.Warning != "" {
				step += "; WARNING: " + claim.Status.Warning
			}
			t.add(claim.Name, claim.Spec.ClusterRef.Name, string(claim.Phase()), bidderOf(claim), age(claim.CreationTimestamp.Time), step)
		}
		return output.print(cmd, list, t)
	})
}

// describeNodes adds a cluster's nodes to what `cluster get` shows.
func describeNodes(t *table, cluster *api.Cluster, claims []api.NodeClaim) {
	nodes := cluster.Status.Nodes
	if nodes.Target > 0 || len(claims) > 0 {
		t.add("nodes", fmt.Sprintf("%d ready, %d wanted for %d pods", nodes.Ready, nodes.Target, nodes.Demand))
	}
	if waits := cluster.Condition(api.ConditionNodesProvisioned); waits.Reason == api.ReasonNoRequester || waits.Reason == api.ReasonNoMatchingNode {
		t.add("pods wait", waits.Message)
	}
	for _, claim := range claims {
		t.add("node", fmt.Sprintf("%s, %s, bidder %s, age %s: %s", claim.Name, claim.Phase(), bidderOf(claim), age(claim.CreationTimestamp.Time), claim.Status.Message))
	}
	if nodes.RentedVolumes.Count > 0 {
		t.add("rented volumes", nodes.RentedVolumes.String())
	}
	for _, warning := range nodes.Warnings {
		if warning != cluster.Problem() {
			t.add("warning", warning)
		}
	}
}

func (c *clusters) nodeToken() *cobra.Command {
	ttl := duration(time.Hour)
	cmd := c.named("token CLUSTER", "Print a line that makes one Linux machine a node of a cluster")
	name := cmd.Flags().String("name", "", "the node's `name`, if not one that Berth chooses")
	cmd.Flags().Var(&ttl, "ttl", "how long the line can be used, up to 24h")
	return c.onTarget(cmd, func(t target, _ []string) error {
		if time.Duration(ttl) < time.Second {
			return fmt.Errorf("--ttl %s is too short: give 1s to 24h", &ttl)
		}
		token, err := t.daemon.NodeToken(cmd.Context(), t.Cluster, api.NodeTokenRequest{Name: *name, TTLSeconds: int64(time.Duration(ttl).Seconds())})
		if err != nil {
			return err
		}
		cmd.PrintErrf("Run this as root on the machine that is to be node %s. It works once, until %s.\n", token.Node, moment(token.ExpiresAt))
		// A shell's echo is no process, so the token shows in no process list.
		return say(cmd, "echo %s | berth node join", token.Token)
	})
}

func (c *clusters) deleteNode() *cobra.Command {
	cmd := command("delete NAME", "Release a node now, with its pods and volumes, or withdraw its token")
	flags := addWait(cmd, "its NodeClaim is gone")
	yes := addConsent(cmd)
	return c.withDaemon(cmd, func(daemon *client.Client, args []string) error {
		list, err := listClaims(cmd.Context(), daemon, nil, c.owner)
		if err != nil {
			return err
		}
		found := slices.DeleteFunc(list.Items, func(claim api.NodeClaim) bool { return claim.Name != args[0] })
		if own := slices.IndexFunc(found, func(claim api.NodeClaim) bool { return claim.Namespace == api.OperatorNamespace }); own >= 0 {
			found = found[own : own+1]
		}
		if len(found) == 0 {
			return fmt.Errorf("node %.80q not found: `berth node list` shows those that exist", args[0])
		} else if len(found) > 1 {
			return fmt.Errorf("say whose node %s you mean with --owner", args[0])
		}
		claim := &found[0]
		var volumes api.RentedVolumes
		volumes.Add(claim)
		if err := yes.get(cmd, volumes); err != nil {
			return err
		}
		if err := deleteObject(cmd.Context(), daemon, claim); err != nil {
			return err
		}
		if claim.Spec.OwnMachine && claim.Status.VolumeCount > 0 {
			cmd.PrintErrf("the machine keeps its local volumes, and brings them back if it joins again as %s\n", claim.Name)
		}
		if !flags.wait {
			return say(cmd, "node %s is being released", claim.Name)
		}
		if err := follow(cmd, daemon, flags, claim, func(now *api.NodeClaim) (string, bool, error) {
			if now == nil {
				return "", true, nil
			}
			return cmp.Or(now.Status.Message, "waiting for the daemon to act"), false, nil
		}); err != nil {
			return err
		}
		return say(cmd, "node %s is gone", claim.Name)
	})
}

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
	var nodes nodeFlags
	cmd := c.named("scale NAME", "Change a cluster's minimum and maximum number of nodes")
	flags := addWait(cmd, "it has the nodes of --min-nodes")
	nodes.add(cmd)
	return c.onCluster(cmd, func(cluster backendCluster, _ []string) error {
		running, err := cluster.scale(nodes)
		if err != nil {
			return err
		}
		flags.wait = flags.wait && running
		return cluster.finish(flags, "scaled", api.ReasonServing)
	}, "max-nodes")
}
