package cli

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"time"

	"github.com/spf13/cobra"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/berth/berth/appliance/api"
)

type rollFlags struct {
	waitFlags
	podWait duration
}

func (f *rollFlags) add(cmd *cobra.Command) *cobra.Command {
	f.waitFlags.add(cmd, "the new version serves")
	cmd.Flags().Var(&f.podWait, "pod-wait", "how long to wait for the pods outside kube-system to end; the cluster remembers it, and starts with 30m")
	return cmd
}

func (c *clusters) upgrade() *cobra.Command {
	var flags rollFlags
	var version string
	cmd := c.onTarget("upgrade NAME", "Move a cluster to another Kubernetes version while it serves", 0, func(t target, _ []string) error {
		if version == "" {
			return errors.New("say which Kubernetes version with --version, such as 1.34.3")
		}
		to, err := api.ParseVersion(version)
		if err != nil {
			return err
		}
		return t.roll(to, flags)
	})
	cmd.Flags().StringVar(&version, "version", "", "the Kubernetes `version`: of the same minor version, or the next")
	return flags.add(cmd)
}

func (c *clusters) rollback() *cobra.Command {
	var flags rollFlags
	return flags.add(c.onTarget("rollback NAME", "Return a cluster to the version that it ran before, within one minor version", 0, func(t target, _ []string) error {
		if t.Status.RetainedVersion == "" {
			return fmt.Errorf("cluster %s has only ever run %s, so there is nothing to roll back to", t.Name, t.Status.Version)
		}
		return t.roll(t.Status.RetainedVersion, flags)
	}))
}

// roll refuses what it can before it changes the spec.
func (t target) roll(to string, flags rollFlags) error {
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
		spec.PodWait = &metav1.Duration{Duration: time.Duration(flags.podWait)}
	}
	patch, _ := json.Marshal(spec) // nothing in it can fail
	if err := t.patch("%s", patch); err != nil {
		return err
	}
	if !flags.wait && t.Upgrading() {
		return say(t.cmd, "cluster %s is moving to %s", t.Name, to)
	}
	if err := flags.poll(t.cmd, func(ctx context.Context) (string, bool, error) { return t.rolled(ctx, to) }); err != nil {
		return err
	}
	return say(t.cmd, "cluster %s runs %s", t.Name, to)
}

func (t target) rolled(ctx context.Context, to string) (step string, done bool, err error) {
	var now api.Cluster
	gone, trouble := lookAgain(ctx, t.daemon, t.Cluster, &now)
	switch u := now.Status.Upgrade; {
	case trouble != "":
		return trouble, false, nil
	case gone:
		return "", false, fmt.Errorf("cluster %s was deleted", t.Name)
	case now.Spec.Version != to:
		return "", false, fmt.Errorf("cluster %s has since been asked for another version", t.Name)
	case now.Status.Version == to:
		if u.Generation >= t.Generation {
			t.cmd.PrintErrln(printable(u.Message))
		}
		return "", true, nil
	case now.Phase() != api.PhaseReady || u.Generation < t.Generation && u.Phase != api.UpgradeRolling:
		step, _, err = progress(&now, api.ReasonServing)
		return step, false, err
	case u.Phase.Stuck():
		return "", false, fmt.Errorf("cluster %s stays at %s: %s", t.Name, now.Status.Version, printable(u.Message))
	default:
		return u.Message, false, nil
	}
}
