//go:build linux

package trade

import (
	"context"

	"sigs.k8s.io/controller-runtime/pkg/reconcile"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/appliance/internal/trade/bidder"
)

func (m *Market) reconcileBidder(ctx context.Context, request reconcile.Request) (reconcile.Result, error) {
	b := new(api.MarketBidder)
	o := object{Object: b, kind: api.KindBidder, spec: &b.Spec.MarketAppSpec, status: &b.Status.MarketAppStatus, waker: &m.bidders}
	o.start = func(ctx context.Context, in *instance, progress func(string) error) error {
		if err := m.machine.Check(b.Spec.Sell); err != nil {
			return err
		}
		node, err := m.Endpoints.Link(ctx)
		if err != nil {
			return err
		}
		if b.DeletionTimestamp == nil && (b.Status.Phase != api.AppPending || b.Status.ObservedGeneration != b.Generation) {
			if err := progress("preparing the guest image and the accelerator, and logging in"); err != nil {
				return err
			}
		}
		// A bidder that only sees its deals out needs no image.
		acceleration, err := m.configure(ctx, b.UID, new(guestSettings(b.Spec, node)))
		if err != nil && !b.Spec.Suspend && b.DeletionTimestamp == nil {
			return err
		}
		options, keys, err := m.join(ctx, in, o)
		if err != nil {
			return err
		}
		sells, notice := judgeAcceleration(b, acceleration)
		options.Spec.Suspend, in.notice, in.accelerator = options.Spec.Suspend || !sells, notice, acceleration.Accelerator
		in.bidder, err = bidder.Start(ctx, bidder.Options{Options: options, Sale: b.Spec.Sell, Machine: m.machine, WorkloadKey: keys.workload, Sponsor: node.Sponsor})
		if err == nil {
			in.App = in.bidder.App
			in.site.Serve(in.bidder.Handler)
		}
		return err
	}
	o.describe = func(in *instance) {
		if in != nil {
			in.bidder.Describe(&b.Status)
			b.Status.Accelerator = string(in.accelerator)
		}
	}
	o.retire = func(ctx context.Context, in *instance) (int, error) {
		if in == nil {
			return 0, nil
		}
		return in.bidder.Retire(ctx)
	}
	o.forget = func(ctx context.Context) error {
		if err := bidder.Abandon(ctx, m.ledgers.Of(string(b.UID)), m.machine); err != nil {
			return err
		}
		// The fence is closed first. What may fail after that is the search for an image, which no one needs here.
		_, _ = m.configure(ctx, b.UID, nil)
		return nil
	}
	// A stopped bidder's guests run on, under its rules.
	if b.Spec.Stopped && b.DeletionTimestamp == nil && len(b.Status.Guests) > 0 {
		if node, err := m.Endpoints.Link(ctx); err == nil {
			_, _ = m.configure(ctx, b.UID, new(guestSettings(b.Spec, node))) // as in forget
		}
	}
	return m.reconcileApp(ctx, request, o)
}
