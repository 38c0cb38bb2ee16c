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

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	objects "sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/appliance/api/client"
	"github.com/berth/berth/internal/sleep"
)

const (
	askTime   = time.Minute
	drainPoll = 5 * time.Second
	// networkLabel names the local market that keeps a bidder's spec.
	networkLabel = api.Group + "/market-network"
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
func (u *Updater) look(ctx context.Context, o Options) (now load) {
	now.versions = []string{o.Kubernetes}
	var clusters api.ClusterList
	var bidders api.MarketBidderList
	err := u.ask(ctx, func(ctx context.Context, daemon *client.Client) error {
		return errors.Join(daemon.List(ctx, &clusters), daemon.List(ctx, &bidders))
	})
	if err != nil {
		u.Log.Warn("the daemon does not say what runs, so every version of Kubernetes counts as in use", "error", err)
		now.versions = slices.Clone(u.Release.Kubernetes)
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

// A seller is what has to be suspended for a bidder to stop selling: itself, or the local market that made it.
type seller struct {
	Namespace string `json:"namespace"`
	Name      string `json:"name"`
	Network   bool   `json:"network,omitempty"`
}

func (s seller) suspend(ctx context.Context, daemon *client.Client, on bool) error {
	meta := metav1.ObjectMeta{Namespace: s.Namespace, Name: s.Name}
	var object objects.Object = &api.MarketBidder{ObjectMeta: meta}
	if s.Network {
		object = &api.MarketNetwork{ObjectMeta: meta}
	}
	return objects.IgnoreNotFound(daemon.Patch(ctx, object, objects.RawPatch(types.MergePatchType, fmt.Appendf(nil, `{"spec":{"suspend":%t}}`, on))))
}

// drain suspends the bidders, and waits until they have no guest. Each is recorded first, so that Resume finds it.
func (u *Updater) drain(ctx context.Context, progress func(string, int)) error {
	for {
		var bidders api.MarketBidderList
		err := u.ask(ctx, func(ctx context.Context, daemon *client.Client) error {
			if err := daemon.List(ctx, &bidders); err != nil {
				return err
			}
			for _, b := range bidders.Items {
				if b.Spec.Suspend {
					continue
				}
				s := seller{Namespace: b.Namespace, Name: b.Name}
				if b.Labels[networkLabel] != "" {
					s = seller{Namespace: api.OperatorNamespace, Name: b.Labels[networkLabel], Network: true}
				}
				err := u.change(func(r *record) {
					r.Suspended = append(slices.DeleteFunc(r.Suspended, func(other seller) bool { return other == s }), s)
				})
				if err == nil {
					err = s.suspend(ctx, daemon, true)
				}
				if err != nil {
					return err
				}
			}
			return nil
		})
		if err != nil || drained(bidders) {
			return err
		}
		progress(fmt.Sprintf("Selling no more, and waiting for %d guest(s) to end", guests(bidders)), -1)
		if !sleep.For(ctx, drainPoll) {
			return ctx.Err()
		}
	}
}

// drained reports whether no guest runs and none can start. A bidder sells until it has seen its new spec.
func drained(bidders api.MarketBidderList) bool {
	return guests(bidders) == 0 && !slices.ContainsFunc(bidders.Items, func(b api.MarketBidder) bool {
		return !b.Spec.Suspend || b.Status.ObservedGeneration < b.Generation
	})
}

// Resume undoes a drain, if there was one.
func (u *Updater) Resume(ctx context.Context) error {
	r, err := u.load()
	if err != nil || len(r.Suspended) == 0 {
		return err
	}
	err = u.ask(ctx, func(ctx context.Context, daemon *client.Client) (err error) {
		for _, s := range r.Suspended {
			err = errors.Join(err, s.suspend(ctx, daemon, false))
		}
		return err
	})
	if err != nil {
		return fmt.Errorf("resume the bidders: %w", err)
	}
	return u.change(func(r *record) { r.Suspended = nil })
}
