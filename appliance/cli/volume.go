package cli

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/dustin/go-humanize"
	"github.com/go-logr/logr"
	"github.com/spf13/cobra"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/validation"
	"k8s.io/client-go/rest"
	"k8s.io/klog/v2"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/appliance/config"
	"github.com/berth/berth/appliance/internal/volumemove"
)

func (a *app) volumeCommand() *cobra.Command {
	c := &clusters{app: a}
	cmd := c.withOwner(group("volume", "List, move and delete the clusters' volumes", c.listVolumes(), c.moveVolume(), c.deleteVolume()))
	cmd.Aliases = []string{"volumes"}
	cmd.PersistentPreRunE = func(*cobra.Command, []string) error { return c.checkOwner() }
	return cmd
}

// A listedVolume is a volume on the appliance, with its cluster.
type listedVolume struct {
	Cluster string `json:"cluster"`
	Owner   string `json:"owner,omitempty"`
	api.ClusterVolume
}

func volumesOf(clusters ...api.Cluster) (all []listedVolume) {
	for _, c := range clusters {
		for _, v := range c.Status.Volumes {
			all = append(all, listedVolume{c.Name, c.Spec.Account, v})
		}
	}
	return all
}

func sizeText(size int64) string { return humanize.IBytes(uint64(size)) }

func volumeState(v api.ClusterVolume) string {
	switch {
	case v.Problem != "":
		return "Failing: " + v.Problem
	case v.Kept:
		return "Kept"
	case v.Node != "":
		return "In use"
	}
	return "Idle"
}

// describeVolumes adds a cluster's volumes to what `cluster get` shows.
func describeVolumes(t *table, volumes []api.ClusterVolume) {
	for _, v := range volumes {
		place := "on no node"
		if v.Kept {
			place = "kept without a PersistentVolume"
		} else if v.Node != "" {
			place = "on node " + v.Node
		}
		t.add("volume", fmt.Sprintf("%s, %s of %s used, %s", v, sizeText(v.UsedBytes), sizeText(v.SizeBytes), place))
	}
}

func (c *clusters) listVolumes() *cobra.Command {
	cmd := c.named("list [CLUSTER]", "List the volumes of the class berth, each with its size, use and node")
	cmd.Aliases = []string{"ls"}
	output := addOutput(cmd)
	return c.withBackend(cmd, func(b backend, args []string) error {
		list := b.volumes
		if len(args) > 0 {
			cluster, err := b.cluster(args[0])
			if err != nil {
				return err
			}
			list = cluster.volumes
		}
		all, err := list()
		if err != nil {
			return err
		}
		t := table{{"NAME", "CLUSTER", "CLAIM", "SIZE", "USED", "NODE", "STATE"}}
		for _, v := range all {
			if v.Owner != c.owner {
				v.Cluster += " of " + v.Owner
			}
			t.add(v.Name, v.Cluster, cmp.Or(v.Claim, "-"), sizeText(v.SizeBytes), sizeText(v.UsedBytes), cmp.Or(v.Node, "-"), volumeState(v.ClusterVolume))
		}
		return output.print(cmd, map[string][]listedVolume{"items": append([]listedVolume{}, all...)}, t)
	})
}

func (c *clusters) deleteVolume() *cobra.Command {
	cmd := c.named("delete CLUSTER NAME", "Destroy a volume that is kept without a PersistentVolume")
	yes := addConsent(cmd)
	return c.onCluster(cmd, func(cluster backendCluster, args []string) error {
		all, err := cluster.volumes()
		if err != nil {
			return err
		}
		at := slices.IndexFunc(all, func(v listedVolume) bool { return v.Name == args[0] })
		if at < 0 {
			return fmt.Errorf("the cluster has no volume %.80q: `berth volume list` shows the names", args[0])
		}
		v := all[at]
		if err := v.CheckKept(); err != nil {
			return err
		}
		if err := yes.confirm(cmd, fmt.Sprintf("this destroys the volume %s, which has %s", v.ClusterVolume, sizeText(v.UsedBytes))); err != nil {
			return err
		}
		if err := cluster.deleteVolume(v.Name); err != nil {
			return err
		}
		return say(cmd, "volume %s is deleted", args[0])
	})
}

func parseClaim(text string) (claim types.NamespacedName, err error) {
	claim.Namespace, claim.Name, _ = strings.Cut(text, "/")
	if len(validation.IsDNS1123Label(claim.Namespace))+len(validation.IsDNS1123Subdomain(claim.Name)) > 0 {
		return claim, fmt.Errorf("%.80q does not name a PersistentVolumeClaim: write it like default/data", text)
	}
	return claim, nil
}

func (c *clusters) moveVolume() *cobra.Command {
	cmd := c.named("move CLUSTER NAMESPACE/CLAIM", "Move a local volume's data to a berth volume, under the same claim")
	cmd.Long = `Move a local volume's data to a berth volume. Afterwards a PersistentVolumeClaim of the same name is bound to that.

No pod may use the claim meanwhile. The data passes through this command, and is verified before anything is switched.
If the command is interrupted, run it again.`
	steps, timeout := stepper{cmd: cmd}, duration(15*time.Minute)
	options := volumemove.Options{Step: steps.show}
	size := cmd.Flags().String("size", "", "the new volume's `size`, such as 10Gi, if not what the claim asks for or its data needs")
	cmd.Flags().BoolVar(&options.OneNode, "one-node", false, "make a ReadWriteMany or ReadOnlyMany claim ReadWriteOnce")
	cmd.Flags().Var(&timeout, "timeout", "how long to wait for a node, a pod or a claim; 0 is without end")
	return c.onCluster(cmd, func(cluster backendCluster, args []string) (err error) {
		if options.Claim, err = parseClaim(args[0]); err != nil {
			return err
		}
		if cmd.Flags().Changed("size") {
			if (*config.Bytes)(&options.Size).UnmarshalText([]byte(*size)) != nil || options.Size < 16<<20 {
				return fmt.Errorf("--size %.80q is not a volume's size: give at least 16Mi, with its unit", *size)
			}
		}
		options.Timeout = time.Duration(timeout)
		var result volumemove.Result
		if err := withAccess(cmd, cluster, volumemove.MaxDuration, func(access *rest.Config) (err error) {
			result, err = volumemove.Run(cmd.Context(), access, options)
			return err
		}); err != nil {
			return err
		}
		if !result.Moved {
			return say(cmd, "claim %s has the class berth already", options.Claim)
		}
		if result.Retained != "" {
			cmd.PrintErrf("the old data is retained on its node: to erase it, set the reclaim policy of the PersistentVolume %s to Delete\n", printable(result.Retained))
		}
		return say(cmd, "claim %s is on the berth volume %s, of %s", options.Claim, printable(result.Claim.Spec.VolumeName), sizeText(result.Claim.Status.Capacity.Storage().Value()))
	})
}

// withAccess calls use with a new kubeconfig, and then revokes that. What a cluster's nodes say may be in the error.
func withAccess(cmd *cobra.Command, cluster backendCluster, ttl time.Duration, use func(*rest.Config) error) error {
	issued, err := cluster.kubeconfig(api.KubeconfigRequest{TTLSeconds: int64(ttl.Seconds())})
	if err != nil {
		return err
	}
	defer func() {
		ctx, cancel := context.WithTimeout(context.WithoutCancel(cmd.Context()), answerTimeout)
		defer cancel()
		cmd.SetContext(ctx)
		_, _ = cluster.revoke(issued.Serial) // its key was never stored, and it expires
	}()
	access, err := readKubeconfig(issued.Kubeconfig)
	if err != nil {
		return err
	}
	// The libraries would log each stream that an interrupt or a failure ends.
	klog.SetLogger(logr.Discard())
	access.QPS, access.WarningHandler = -1, rest.NoWarnings{}
	if err := use(access); err != nil && cmd.Context().Err() != nil {
		return fmt.Errorf("interrupted: run `%s` again to finish", cmd.CommandPath())
	} else if err != nil {
		return errors.New(printable(err.Error()))
	}
	return nil
}
