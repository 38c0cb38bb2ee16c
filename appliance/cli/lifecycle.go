package cli

import (
	"context"
	"errors"
	"fmt"

	"github.com/spf13/cobra"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	objects "sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/appliance/internal/tenant"
)

// patch changes the spec. The UID keeps it from hitting a cluster that was made again under the same name.
func (t target) patch(spec string, args ...any) error {
	if t.DeletionTimestamp != nil {
		return fmt.Errorf("cluster %s is being deleted", t.Name)
	}
	patch := fmt.Appendf(nil, `{"metadata":{"uid":%q},"spec":%s}`, t.UID, fmt.Sprintf(spec, args...))
	return t.daemon.Patch(t.cmd.Context(), t.Cluster, objects.RawPatch(types.MergePatchType, patch))
}

func (c *clusters) start() *cobra.Command {
	var flags waitFlags
	cmd := c.on("start NAME", "Start a stopped cluster, wake a sleeping one, or retry one that timed out", 0, func(t target, _ []string) error {
		if err := t.patch(`{"running":true,"startRequests":%d}`, t.Spec.StartRequests+1); err != nil {
			return err
		}
		return t.finish(flags, "starting", api.ReasonServing)
	})
	flags.add(cmd, "it is Ready")
	return atGateway(cmd, func(g *gateway, args []string) error {
		return g.change(tenant.ControlPlaneUp, tenant.Named{Name: args[0]}, args[0], flags, "starting", api.ReasonServing)
	})
}

func (c *clusters) stop() *cobra.Command {
	var flags waitFlags
	var yes consent
	cmd := c.on("stop NAME", "Stop a cluster, keep its objects and release its rented nodes; no request wakes it", 0, func(t target, _ []string) error {
		holders, err := yes.toRelease(t.cmd, t.daemon, t.owns)
		if err != nil {
			return err
		}
		// The stop itself releases no node that holds a volume, so only those go that were named.
		for _, claim := range holders {
			if err := deleteClaim(t.cmd.Context(), t.daemon, claim); err != nil {
				return err
			}
		}
		if err := t.patch(`{"running":false}`); err != nil {
			return err
		}
		return t.finish(flags, "stopping", api.ReasonStopped)
	})
	flags.add(cmd, "its members have stopped")
	yes.add(cmd)
	return atGateway(cmd, func(g *gateway, args []string) error {
		agreed, err := g.askAboutVolumes(yes, args[0])
		if err != nil {
			return err
		}
		return g.change(tenant.ControlPlaneDown, tenant.StopInput{Name: args[0], DeleteVolumes: agreed}, args[0], flags, "stopping", api.ReasonStopped)
	})
}

func (c *clusters) sleep() *cobra.Command {
	var flags waitFlags
	cmd := c.on("sleep NAME", "Put an idle cluster to sleep now; the next request wakes it", 0, func(t target, _ []string) error {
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
	cmd := c.on("repair NAME", "Restore a cluster's identity files from the vault, and clear its halt", 0, func(t target, _ []string) error {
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
	cmd := c.on("delete NAME", "Delete a cluster with all its data", 0, func(t target, _ []string) error {
		if _, err := yes.toRelease(t.cmd, t.daemon, t.owns); err != nil {
			return err
		}
		if err := t.daemon.Delete(t.cmd.Context(), t.Cluster, objects.Preconditions{UID: &t.UID}); objects.IgnoreNotFound(err) != nil {
			return err
		}
		return t.finish(flags, "being deleted", api.ReasonDraining)
	})
	run := atGateway(cmd, func(g *gateway, args []string) error {
		if _, err := g.askAboutVolumes(yes, args[0]); err != nil {
			return err
		}
		return g.change(tenant.DeleteCluster, tenant.Named{Name: args[0]}, args[0], flags, "being deleted", api.ReasonDraining)
	}).RunE
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		err := run(cmd, args)
		if ignoreNotFound && errors.As(err, new(notFound)) {
			return nil
		}
		return err
	}
	flags.add(cmd, "it is gone")
	yes.add(cmd)
	cmd.Flags().BoolVar(&ignoreNotFound, "ignore-not-found", false, "succeed if there is no such cluster")
	return cmd
}

// finish says what was done. With --wait it first follows the cluster until its Ready condition has the
// wanted reason, or, if that is Draining, until it is gone.
func (t target) finish(flags waitFlags, done, wanted string) error {
	if !flags.wait {
		return say(t.cmd, "cluster %s is %s", t.Name, done)
	}
	err := flags.poll(t.cmd, func(ctx context.Context) (string, bool, error) {
		var now api.Cluster
		switch gone, trouble := lookAgain(ctx, t.daemon, t.Cluster, &now); {
		case gone:
			if done = "deleted"; wanted != api.ReasonDraining {
				return "", false, fmt.Errorf("cluster %s was deleted", t.Name)
			}
			return "", true, nil
		case trouble != "":
			return trouble, false, nil
		}
		if done = "stopped"; now.IsRunning() {
			done = fmt.Sprintf("%s at %s", now.Phase(), now.Status.URL)
		}
		return progress(&now, wanted)
	})
	if err != nil {
		return err
	}
	return say(t.cmd, "cluster %s is %s", t.Name, done)
}

// progress says how far a cluster is from the wanted reason, and fails if it will not get there unaided.
func progress(cluster *api.Cluster, wanted string) (step string, done bool, err error) {
	ready := cluster.Condition(api.ConditionReady)
	step = fmt.Sprintf("%s: %s", cluster.Phase(), ready.Message)
	failure := fmt.Errorf("cluster %s is %s (%s): %s", cluster.Name, cluster.Phase(), ready.Reason, printable(ready.Message))
	switch {
	case ready.ObservedGeneration < cluster.Generation:
		return "waiting for the daemon to act", false, nil
	case wanted == api.ReasonDraining:
		if cluster.Condition(api.ConditionTeardownBlocked).Status == metav1.ConditionTrue {
			err = failure
		}
		return step, false, err
	case ready.Reason == api.ReasonServing && ready.Reason == wanted && awaitsVault(cluster):
		return vaultProgress(cluster)
	case ready.Reason == api.ReasonServing && ready.Reason == wanted && cluster.Status.Nodes.Ready < cluster.Spec.Nodes.Min:
		return nodeProgress(cluster)
	case ready.Reason == wanted, wanted == api.ReasonServing && ready.Reason == api.ReasonSleeping:
		return step, true, nil
	case cluster.DeletionTimestamp != nil, cluster.IsRunning() != (wanted == api.ReasonServing),
		ready.Reason == api.ReasonInitTimeout, ready.Reason == api.ReasonIdentityVerificationFailed, ready.Reason == api.ReasonOutOfMemory:
		return step, false, failure
	}
	return step, false, nil
}
