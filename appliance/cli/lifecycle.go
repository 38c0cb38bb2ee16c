package cli

import (
	"errors"

	"github.com/spf13/cobra"

	"github.com/berth/berth/appliance/api"
)

func (c *clusters) start() *cobra.Command {
	var flags waitFlags
	const short = "Start a stopped cluster, wake a sleeping one, or retry one that timed out"
	cmd := c.onCluster("start NAME", short, 0, func(_ *cobra.Command, cluster backendCluster, _ []string) error {
		if err := cluster.start(); err != nil {
			return err
		}
		return cluster.finish(flags, "starting", api.ReasonServing)
	})
	flags.add(cmd, "it is Ready")
	return cmd
}

func (c *clusters) stop() *cobra.Command {
	var flags waitFlags
	var yes consent
	const short = "Stop a cluster, keep its objects and release its rented nodes; no request wakes it"
	cmd := c.onCluster("stop NAME", short, 0, func(_ *cobra.Command, cluster backendCluster, _ []string) error {
		if err := cluster.stop(yes); err != nil {
			return err
		}
		return cluster.finish(flags, "stopping", api.ReasonStopped)
	})
	flags.add(cmd, "its control plane has stopped")
	yes.add(cmd)
	return cmd
}

func (c *clusters) sleep() *cobra.Command {
	var flags waitFlags
	cmd := c.onTarget("sleep NAME", "Put an idle cluster to sleep now; the next request wakes it", 0, func(t target, _ []string) error {
		if err := t.daemon.Sleep(t.cmd.Context(), t.Cluster); err != nil {
			return err
		}
		return say(t.cmd, "cluster %s is Sleeping", t.Name)
	})
	flags.add(cmd, "it sleeps, which this command always does")
	return cmd
}

func (c *clusters) repair() *cobra.Command {
	var flags waitFlags
	cmd := c.onTarget("repair NAME", "Restore a cluster's identity files from the vault, and let it start again", 0, func(t target, _ []string) error {
		if err := t.daemon.Repair(t.cmd.Context(), t.Cluster); err != nil {
			return err
		}
		flags.wait = flags.wait && t.IsRunning()
		return t.finish(flags, "repaired", api.ReasonServing)
	})
	flags.add(cmd, "it is Ready")
	return cmd
}

func (c *clusters) delete() *cobra.Command {
	var flags waitFlags
	var yes consent
	var ignoreNotFound bool
	cmd := c.withBackend(c.named("delete NAME", "Delete a cluster with all its data", 0), func(b backend, args []string) error {
		cluster, err := b.cluster(args[0])
		if err == nil {
			err = cluster.delete(yes)
		}
		if ignoreNotFound && errors.As(err, new(notFound)) {
			return nil
		} else if err != nil {
			return err
		}
		return cluster.finish(flags, "being deleted", api.ReasonDraining)
	})
	flags.add(cmd, "it is gone")
	yes.add(cmd)
	cmd.Flags().BoolVar(&ignoreNotFound, "ignore-not-found", false, "succeed if there is no such cluster")
	return cmd
}
