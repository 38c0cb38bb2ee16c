package cli

import (
	"fmt"
	"strings"
	"time"

	"k8s.io/apimachinery/pkg/labels"

	"github.com/dustin/go-humanize"
	"github.com/spf13/cobra"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/berth/berth/appliance/api"
)

// typeOf puts back what a typed client leaves out.
func typeOf(kind string) metav1.TypeMeta {
	return metav1.TypeMeta{APIVersion: api.Group + "/" + api.Version, Kind: kind}
}

func (c *clusters) list() *cobra.Command {
	cmd := command("list", "List the clusters")
	cmd.Aliases = []string{"ls"}
	output := addOutput(cmd)
	wanted := cmd.Flags().StringP("selector", "l", "", "only those whose labels match this `selector`, such as team=web,pr")
	return c.withBackend(cmd, func(b backend, _ []string) error {
		selector, err := labels.Parse(*wanted)
		if err != nil {
			return fmt.Errorf("--selector: %w", err)
		}
		object, rows, err := b.list(selector)
		if err != nil {
			return err
		}
		return output.print(cmd, object, rows)
	}, "selector")
}

func (c *clusters) get() *cobra.Command {
	cmd := c.named("get NAME", "Show a cluster, and why it is in its phase")
	output := addOutput(cmd)
	return c.onCluster(cmd, func(cluster backendCluster, _ []string) error { return show(cmd, cluster, *output) })
}

func show(cmd *cobra.Command, cluster backendCluster, output format) error {
	object, rows, err := cluster.describe(output)
	if err != nil {
		return err
	}
	return output.print(cmd, object, rows)
}

func moment(t time.Time) string { return t.UTC().Format(time.RFC3339) }

func describeCluster(cluster *api.Cluster) (t table) {
	status, ready := cluster.Status, cluster.Condition(api.ConditionReady)
	add := func(name, value string) {
		if value != "" {
			t.add(name, value)
		}
	}
	add("name", cluster.Name)
	add("phase", string(cluster.Phase()))
	add("reason", strings.TrimSuffix(ready.Reason+": "+ready.Message, ": "))
	for _, problem := range cluster.Problems() {
		if problem != ready.Message {
			add("problem", problem)
		}
	}
	add("url", status.URL)
	add("version", status.Version)
	if u := status.Upgrade; u.Phase != "" {
		add("upgrade", fmt.Sprintf("%s to %s, %s: %s", u.From, u.To, u.Phase, u.Message))
		add("backup before it", u.Backup)
	}
	add("owner", cluster.Spec.Account)
	add("instance", status.Instance)
	add("appliance", status.Appliance)
	add("subnet", status.Subnet)
	add("created", moment(cluster.CreationTimestamp.Time))
	describeSettings(add, cluster)
	if after := cluster.IdleTime(); after != 0 {
		add("sleeps after", after.String())
	}
	if status.WakeAt != nil {
		add("wakes at", moment(status.WakeAt.Time))
	}
	if after := cluster.Spec.DeleteAfter; after != nil {
		add("deleted at", moment(cluster.CreationTimestamp.Add(after.Duration)))
	}
	if status.DiskBytes > 0 {
		add("stored", fmt.Sprintf("%s, in %s of disk", humanize.IBytes(uint64(status.StoredBytes)), humanize.IBytes(uint64(status.DiskBytes))))
	}
	if status.CompactionLag > 0 {
		add("compaction", fmt.Sprintf("%d revisions behind", status.CompactionLag))
	}
	describeBackups(&t, status.Backups)
	for _, member := range status.Members {
		add("member", fmt.Sprintf("%s, process %d", member.Name, member.PID))
	}
	return t
}
