package cli

import (
	"encoding/json"
	"errors"
	"fmt"
	"time"

	"github.com/spf13/cobra"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/berth/berth/appliance/api"
)

func (c *clusters) upgrade() *cobra.Command {
	cmd := c.named("upgrade NAME", "Move a cluster to another Kubernetes version while it serves")
	version := cmd.Flags().String("version", "", "the Kubernetes `version`: of the same minor version, or the next; 1.37 means its newest patch")
	return c.rollTo(cmd, func(t target) (string, error) {
		if *version == "" {
			return "", errors.New("say which Kubernetes version with --version, such as 1.37")
		}
		wanted, err := api.ParseWantedVersion(*version)
		if err != nil {
			return "", err
		}
		return t.resolve(wanted)
	})
}

func (c *clusters) rollback() *cobra.Command {
	cmd := c.named("rollback NAME", "Return a cluster to the version that it ran before, within one minor version")
	return c.rollTo(cmd, func(t target) (string, error) {
		if t.Status.RetainedVersion == "" {
			return "", fmt.Errorf("cluster %s has only ever run %s, so there is nothing to roll back to", t.Name, t.Status.Version)
		}
		return t.Status.RetainedVersion, nil
	})
}

// rollTo gives a command the body that moves a cluster to a version.
func (c *clusters) rollTo(cmd *cobra.Command, version func(target) (string, error)) *cobra.Command {
	var podWait duration
	flags := addWait(cmd, "the new version serves")
	cmd.Flags().Var(&podWait, "pod-wait", "how long to wait for the pods outside kube-system to end; the cluster remembers it, and starts with 30m")
	return c.onTarget(cmd, func(t target, _ []string) error {
		to, err := version(t)
		if err != nil {
			return err
		}
		return t.roll(to, podWait, flags)
	})
}

// roll refuses what it can before it changes the spec.
func (t target) roll(to string, podWait duration, flags *waitFlags) error {
	if t.Status.Version == "" {
		return fmt.Errorf("cluster %s has no version yet: try again in a moment", t.Name)
	} else if !t.IsRunning() {
		return fmt.Errorf("cluster %s is stopped: run `berth cluster start %[1]s` first", t.Name)
	} else if err := api.CheckUpgrade(t.Status.Version, to); err != nil {
		return err
	} else if err := t.install(to); err != nil {
		return err
	}
	// Raising startRequests retries an upgrade that failed.
	spec := api.ClusterSpec{Version: to, StartRequests: t.Spec.StartRequests + 1}
	if t.cmd.Flags().Changed("pod-wait") {
		spec.PodWait = &metav1.Duration{Duration: time.Duration(podWait)}
	}
	patch, _ := json.Marshal(spec) // nothing in it can fail
	if err := t.patch("%s", patch); err != nil {
		return err
	}
	if !flags.wait && t.Upgrading() {
		return say(t.cmd, "cluster %s is moving to %s", t.Name, to)
	}
	if err := follow(t.cmd, t.daemon, flags, t.Cluster, func(now *api.Cluster) (string, bool, error) { return t.rolled(now, to) }); err != nil {
		return err
	}
	return say(t.cmd, "cluster %s runs %s", t.Name, to)
}

func (t target) rolled(now *api.Cluster, to string) (step string, done bool, err error) {
	if now == nil {
		return "", false, fmt.Errorf("cluster %s was deleted", t.Name)
	}
	switch u := now.Status.Upgrade; {
	case now.Spec.Version != to:
		return "", false, fmt.Errorf("cluster %s has since been asked for another version", t.Name)
	case now.Status.Version == to:
		if u.Generation >= t.Generation {
			t.cmd.PrintErrln(printable(u.Message))
		}
		return "", true, nil
	case now.Phase() != api.PhaseReady || u.Generation < t.Generation && u.Phase != api.UpgradeRolling:
		step, _, err = progress(now, api.ReasonServing)
		return step, false, err
	case u.Phase.Stuck():
		return "", false, fmt.Errorf("cluster %s stays at %s: %s", t.Name, now.Status.Version, printable(u.Message))
	default:
		return u.Message, false, nil
	}
}
