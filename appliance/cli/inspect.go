package cli

import (
	"cmp"
	"fmt"
	"io"
	"slices"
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
	cmd := &cobra.Command{
		Use: "list", Aliases: []string{"ls"}, Short: "List the clusters", Args: takes(0, 0),
		RunE: func(cmd *cobra.Command, _ []string) error {
			daemon, _, err := c.connect(cmd)
			if err != nil {
				return err
			}
			var all api.ClusterList
			if err := daemon.List(cmd.Context(), &all); err != nil {
				return fmt.Errorf("list the clusters: %w", err)
			}
			all.TypeMeta = typeOf("ClusterList")
			all.Items = slices.DeleteFunc(all.Items, func(cluster api.Cluster) bool { return c.owner != "" && cluster.Spec.Account != c.owner })
			t := table{{"NAME", "PHASE", "VERSION", "URL", "OWNER", "AGE"}}
			for i := range all.Items {
				cluster := &all.Items[i]
				cluster.TypeMeta, cluster.ManagedFields = typeOf("Cluster"), nil
				t.add(cluster.Name, string(cluster.Phase()), cmp.Or(cluster.Status.Version, "-"), cmp.Or(cluster.Status.URL, "-"),
					cmp.Or(cluster.Spec.Account, "-"), age(cluster.CreationTimestamp.Time))
			}
			return output.print(cmd, all, t)
		},
	}
	output.add(cmd)
	return atGateway(cmd, func(g *gateway, _ []string) error { return g.list(output) })
}

func (c *clusters) get() *cobra.Command {
	var output format
	cmd := c.on("get NAME", "Show a cluster, and why it is in its phase", 0, func(t target, _ []string) error {
		t.TypeMeta, t.ManagedFields = typeOf("Cluster"), nil
		rows := describeCluster(t.Cluster)
		if output == "" {
			claims, err := c.claims(t.cmd.Context(), t.daemon, t.Cluster)
			if err != nil {
				return err
			}
			describeNodes(&rows, t.Cluster, claims.Items)
		}
		return output.print(t.cmd, t.Cluster, rows)
	})
	output.add(cmd)
	return atGateway(cmd, func(g *gateway, args []string) error { return g.get(args[0], output) })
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
	cmd := c.on("logs NAME [MEMBER]", "Print the log of kube-apiserver, kube-controller-manager, kube-scheduler, audit or vault", 1, func(t target, args []string) error {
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
