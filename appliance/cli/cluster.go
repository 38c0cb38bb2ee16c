package cli

import (
	"cmp"
	"context"
	"errors"
	"time"

	"github.com/spf13/cobra"

	"github.com/berth/berth/appliance/api"
)

// clusters holds the commands about clusters, and their shared flag.
type clusters struct {
	*app
	owner string
}

func (a *app) clusterCommand() *cobra.Command {
	c := &clusters{app: a}
	cmd := group("cluster", "Create, reach and manage clusters",
		c.create(), c.list(), c.get(), c.set(), c.logs(), c.kubeconfigCommand(), c.credentials(), c.revoke(), c.revokeOwner(), c.vault(),
		c.start(), c.stop(), c.sleep(), c.repair(), c.versions(), c.upgrade(), c.rollback(), c.backup(), c.restore(), c.delete(),
		c.orphans(), c.recoverOrphan(), c.purgeOrphan(),
		c.scale(), c.loadImage(), c.images(), c.unloadImage())
	cmd.Aliases = []string{"clusters"}
	cmd.PersistentPreRunE = func(cmd *cobra.Command, _ []string) error { return cmp.Or(c.checkOwner(), refuseAtGateway(cmd)) }
	return c.withOwner(cmd)
}

func (c *clusters) withOwner(cmd *cobra.Command) *cobra.Command {
	cmd.PersistentFlags().StringVar(&c.owner, "owner", "", "the `DID` of the account that owns the cluster")
	return cmd
}

func (c *clusters) checkOwner() error {
	if c.owner == "" {
		return nil
	}
	return api.CheckDID(c.owner)
}

func (c *clusters) complete(cmd *cobra.Command, args []string, _ string) (names []string, _ cobra.ShellCompDirective) {
	ctx, cancel := context.WithTimeout(cmd.Context(), 2*time.Second)
	defer cancel()
	var all api.ClusterList
	if daemon, _, _, err := c.dial(ctx, cmd); len(args) == 0 && err == nil && daemon.List(ctx, &all) == nil {
		for _, cluster := range all.Items {
			names = append(names, cluster.Name)
		}
	}
	return names, cobra.ShellCompDirectiveNoFileComp
}

func (c *clusters) start() *cobra.Command {
	cmd := c.named("start NAME", "Start a stopped cluster, wake a sleeping one, or retry one that timed out")
	flags := addWait(cmd, "it is Ready")
	return c.onCluster(cmd, func(cluster backendCluster, _ []string) error {
		if err := cluster.start(); err != nil {
			return err
		}
		return cluster.finish(flags, "starting", api.ReasonServing)
	})
}

func (c *clusters) stop() *cobra.Command {
	cmd := c.named("stop NAME", "Stop a cluster, keep its objects and berth volumes, and release its rented nodes; no request wakes it")
	flags := addWait(cmd, "its control plane has stopped")
	yes := addConsent(cmd)
	return c.onCluster(cmd, func(cluster backendCluster, _ []string) error {
		if err := cluster.stop(yes); err != nil {
			return err
		}
		return cluster.finish(flags, "stopping", api.ReasonStopped)
	})
}

func (c *clusters) sleep() *cobra.Command {
	cmd := c.named("sleep NAME", "Put an idle cluster to sleep now; the next request wakes it")
	addWait(cmd, "it sleeps, which this command always does")
	return c.onTarget(cmd, func(t target, _ []string) error {
		if err := t.daemon.Sleep(cmd.Context(), t.Cluster); err != nil {
			return err
		}
		return say(cmd, "cluster %s is Sleeping", t.Name)
	})
}

func (c *clusters) repair() *cobra.Command {
	cmd := c.named("repair NAME", "Restore a cluster's identity files from the vault, and let it start again")
	flags := addWait(cmd, "it is Ready")
	return c.onTarget(cmd, func(t target, _ []string) error {
		if err := t.daemon.Repair(cmd.Context(), t.Cluster); err != nil {
			return err
		}
		flags.wait = flags.wait && t.IsRunning()
		return t.finish(flags, "repaired", api.ReasonServing)
	})
}

func (c *clusters) delete() *cobra.Command {
	cmd := c.named("delete NAME", "Delete a cluster with all its data and all its volumes")
	flags := addWait(cmd, "it is gone")
	yes := addConsent(cmd)
	ignoreNotFound := cmd.Flags().Bool("ignore-not-found", false, "succeed if there is no such cluster")
	return c.withBackend(cmd, func(b backend, args []string) error {
		cluster, err := b.cluster(args[0])
		if err == nil {
			err = cluster.delete(yes)
		}
		if err == nil || errors.As(err, new(notFound)) {
			merged, errMerged := c.mergedContext(cmd, args[0])
			if errMerged = cmp.Or(errMerged, merged.remove()); errMerged != nil {
				cmd.PrintErrf("warning: the context %s stays in your kubeconfig: %v\n", merged.name(), errMerged)
			}
		}
		if *ignoreNotFound && errors.As(err, new(notFound)) {
			return nil
		} else if err != nil {
			return err
		}
		return cluster.finish(flags, "being deleted", api.ReasonDraining)
	})
}
