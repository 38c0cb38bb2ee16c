package cli

import (
	"fmt"
	"io"
	"strings"
	"time"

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
	var output format
	cmd := &cobra.Command{Use: "list", Aliases: []string{"ls"}, Short: "List the clusters", Args: takes(0, 0)}
	output.add(cmd)
	return c.withBackend(cmd, func(b backend, _ []string) error {
		object, rows, err := b.list()
		if err != nil {
			return err
		}
		return output.print(cmd, object, rows)
	})
}

func (c *clusters) get() *cobra.Command {
	var output format
	cmd := c.onCluster("get NAME", "Show a cluster, and why it is in its phase", 0, func(cmd *cobra.Command, cluster backendCluster, _ []string) error {
		object, rows, err := cluster.describe(output)
		if err != nil {
			return err
		}
		return output.print(cmd, object, rows)
	})
	output.add(cmd)
	return cmd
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
	if after := cluster.Spec.SleepAfter; after != nil {
		add("sleeps after", after.Duration.String())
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

func (c *clusters) logs() *cobra.Command {
	var tail int
	var follow bool
	cmd := c.onTarget("logs NAME [MEMBER]", "Print the log of kube-apiserver, kube-controller-manager, kube-scheduler, audit or vault", 1, func(t target, args []string) error {
		log, err := t.daemon.Logs(t.cmd.Context(), t.Cluster, append(args, "kube-apiserver")[0], tail, follow)
		if err != nil {
			return err
		}
		defer log.Close()
		if _, err = io.Copy(t.cmd.OutOrStdout(), log); t.cmd.Context().Err() != nil {
			return nil
		}
		return err
	})
	cmd.Flags().IntVar(&tail, "tail", -1, "print only the last `lines`")
	cmd.Flags().BoolVarP(&follow, "follow", "f", false, "go on printing what is added")
	return cmd
}
