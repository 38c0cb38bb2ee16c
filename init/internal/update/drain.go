//go:build linux

package update

import (
	"context"
	"errors"
	"fmt"
	"slices"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	objects "sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/appliance/api/client"
	"github.com/berth/berth/internal/sleep"
)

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
				if b.Labels[api.NetworkLabel] != "" {
					s = seller{Namespace: api.OperatorNamespace, Name: b.Labels[api.NetworkLabel], Network: true}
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
		progress(fmt.Sprintf("Suspended the bidders; waiting for %d guest(s) to end", guests(bidders)), -1)
		if !sleep.For(ctx, drainPoll) {
			return ctx.Err()
		}
	}
}

func (u *Updater) endGuests(ctx context.Context, progress func(string, int)) error {
	return u.ask(ctx, func(ctx context.Context, daemon *client.Client) error {
		ended, err := daemon.EndGuests(ctx)
		if err == nil {
			progress(fmt.Sprintf("Ended %d guest(s)", ended.Count), -1)
		}
		return err
	})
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
