//go:build linux

package update

import (
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
	"time"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/appliance/api/client"
)

const (
	askTime   = time.Minute
	drainPoll = 5 * time.Second
)

// ask runs work with a client of the daemon, for a limited time.
func (u *Updater) ask(ctx context.Context, work func(context.Context, *client.Client) error) error {
	daemon, err := client.New(u.Kubeconfig)
	if err != nil {
		return err
	}
	ctx, cancel := context.WithTimeout(ctx, askTime)
	defer cancel()
	return work(ctx, daemon)
}

// load is what the machine carries.
type load struct {
	// lasting are those of the ready clusters that will not go by themselves.
	ready, lasting []string
	versions       []string
	guests         int
}

// look does not fail: a machine whose daemon is broken is the one that most needs an update.
// A daemon may also be only too busy to answer, beside the update's writing, so the clusters from before then still count.
func (u *Updater) look(ctx context.Context, o Options, before load) (now load) {
	now.versions = []string{o.Kubernetes}
	var clusters api.ClusterList
	var bidders api.MarketBidderList
	err := u.ask(ctx, func(ctx context.Context, daemon *client.Client) error {
		return errors.Join(daemon.List(ctx, &clusters), daemon.List(ctx, &bidders))
	})
	if err != nil {
		u.Log.Warn("cannot list the daemon's clusters; treating every version of Kubernetes as in use", "error", err)
		now.versions = slices.Clone(u.Release.Kubernetes)
		if len(clusters.Items) == 0 {
			now.ready, now.lasting = before.ready, before.lasting
		}
	}
	for _, c := range clusters.Items {
		now.versions = append(now.versions, c.Spec.Version, c.Status.Version, c.Status.RetainedVersion)
		if !hasServed(c) {
			continue
		}
		if now.ready = append(now.ready, fullName(c)); c.Spec.DeleteAfter == nil && c.DeletionTimestamp == nil {
			now.lasting = append(now.lasting, fullName(c))
		}
	}
	now.guests = guests(bidders)
	return now
}

func fullName(c api.Cluster) string { return c.Namespace + "/" + c.Name }

// hasServed also holds for a cluster that is on its way back, as after a restart of the machine or of a member.
func hasServed(c api.Cluster) bool {
	return c.Phase() == api.PhaseReady || c.Phase() == api.PhaseInitializing && c.Condition(api.ConditionTenantBootstrapped).Type != ""
}

func guests(bidders api.MarketBidderList) (count int) {
	for _, b := range bidders.Items {
		count += len(b.Status.Guests)
	}
	return count
}

// missing returns the wanted clusters that are not back. One that was since deleted or stopped is not waited for.
func missing(wanted []string, clusters []api.Cluster, appliance string, runs func(pid int32) bool) (names []string) {
	for _, c := range clusters {
		// Until the daemon has looked at a cluster, its status is the one from before the restart.
		live := slices.ContainsFunc(c.Status.Members, func(m api.MemberStatus) bool { return runs(m.PID) })
		takenOver := c.Status.Appliance != "" && c.Status.Appliance != appliance
		back := c.Phase() == api.PhaseReady && (live || takenOver) || c.Phase() == api.PhaseSleeping
		if stopped := c.Spec.Running != nil && !*c.Spec.Running; slices.Contains(wanted, fullName(c)) && !back && !stopped && c.DeletionTimestamp == nil {
			names = append(names, fullName(c))
		}
	}
	return names
}

// isAPIServer reports whether an id is that of a kube-apiserver, and not only of one of its threads.
func isAPIServer(pid int32) bool {
	status, _ := os.ReadFile(fmt.Sprintf("/proc/%d/status", pid))
	return strings.HasPrefix(string(status), "Name:\tkube-apiserver") && strings.Contains(string(status), fmt.Sprintf("\nTgid:\t%d\n", pid))
}
