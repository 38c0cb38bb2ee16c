//go:build linux

package trade

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/appliance/internal/trade/app"
	"github.com/berth/berth/appliance/internal/trade/bidder"
	"github.com/berth/berth/components/qemu"
	"github.com/berth/berth/internal/sleep"
)

// guestCheckInterval is also the time that a bidder gets to log in and look for releases, before its guests are started without it.
const guestCheckInterval = time.Minute

// Bidders starts and stops the bidders. It implements marketapp.Apps, which describes the methods.
type Bidders struct {
	*Launcher
	Objects client.Reader
	Guests  *Guests
	// Queue gets a bidder whose status has changed.
	Queue Queue
}

func bidderKey(object *api.MarketBidder) appKey {
	return appKey{client.ObjectKeyFromObject(object), api.KindBidder}
}

// Observe also copies the bidder's capacity, guests and usage into the object's status.
func (b *Bidders) Observe(ctx context.Context, object *api.MarketBidder) app.State {
	state := b.observe(ctx, bidderKey(object), object, object.Spec.Account)
	if in := b.Registry.Get(bidderKey(object)); in != nil && state.UpToDate {
		in.bidder.Describe(&object.Status)
		object.Status.Accelerator = string(in.accelerator)
	} else {
		object.Status.Guests = b.Guests.machine.Refresh(object.Status.Guests)
	}
	return state
}

// Prepare checks that the machine has what is for sale, and opens its link.
func (b *Bidders) Prepare(ctx context.Context, object *api.MarketBidder) (progress string, err error) {
	if err = b.Guests.machine.Check(object.Spec.Sell); err == nil {
		_, err = b.Endpoints.Link(ctx)
	}
	return "preparing the guest image and the accelerator, and logging in", err
}

// Start applies the bidder's guest settings, logs in and publishes the offering.
func (b *Bidders) Start(ctx context.Context, object *api.MarketBidder) (err error) {
	node, err := b.Endpoints.Link(ctx)
	if err != nil {
		return err
	}
	spec := object.Spec.MarketAppSpec
	spec.Suspend = spec.Suspend || object.DeletionTimestamp != nil
	// A bidder that sells nothing new needs no guest image.
	acceleration, err := b.Guests.configure(ctx, object.UID, new(guestSettings(object.Spec, node)))
	if err != nil && !spec.Suspend {
		return err
	}
	sells, notice := judgeAcceleration(object, acceleration)
	spec.Suspend = spec.Suspend || !sells
	in := &instance{key: bidderKey(object), uid: object.UID, generation: object.Generation, accelerator: acceleration.Accelerator, notice: notice}
	options, keys, err := b.join(ctx, in, spec, &object.Status.MarketAppStatus, b.Queue)
	if err == nil {
		in.bidder, err = bidder.Start(ctx, bidder.Options{
			Options: options, Sale: object.Spec.Sell, Machine: b.Guests.machine, WorkloadKey: keys.workload, Sponsor: sponsor(spec, node),
		})
	}
	if err != nil {
		in.Close()
		return err
	}
	in.App = in.bidder.App
	in.site.Serve(in.bidder.Handler)
	in.Go(in.WatchEndpoint)
	b.Registry.Add(in.key, in)
	return nil
}

// Stop leaves the bidder's guests running. Those of a bidder that is to stay stopped keep its network settings.
func (b *Bidders) Stop(ctx context.Context, object *api.MarketBidder) {
	b.Registry.Stop(bidderKey(object))
	if !object.Spec.Stopped || object.DeletionTimestamp != nil || len(object.Status.Guests) == 0 {
		return
	}
	if node, err := b.Endpoints.Link(ctx); err == nil {
		_, _ = b.Guests.configure(ctx, object.UID, new(guestSettings(object.Spec, node))) // as in Erase
	}
}

// EndContracts destroys the bidder's guests, and tells their requesters.
func (b *Bidders) EndContracts(ctx context.Context, object *api.MarketBidder) (open int, err error) {
	if in := b.Registry.Get(bidderKey(object)); in != nil {
		return in.bidder.Retire(ctx)
	}
	return 0, nil
}

// Erase also destroys the guests that are left.
func (b *Bidders) Erase(ctx context.Context, object *api.MarketBidder) error {
	if err := bidder.Abandon(ctx, b.Ledgers.Of(string(object.UID)), b.Guests.machine); err != nil {
		return err
	}
	// configure updates the fence first. What may fail after that is the search for an image, which is not needed here.
	_, _ = b.Guests.configure(ctx, object.UID, nil)
	return b.erase(ctx, object.UID)
}

// CheckGuests runs until ctx ends. It removes expired guests, and restarts those of bidders that are stopped or cannot log in.
func (b *Bidders) CheckGuests(ctx context.Context) error {
	for sleep.For(ctx, guestCheckInterval) {
		var all api.MarketBidderList
		err := errors.Join(b.Guests.host.Sweep(b.Clock.Now()), b.Objects.List(ctx, &all))
		for _, object := range all.Items {
			if object.DeletionTimestamp == nil && b.Registry.Get(bidderKey(&object)) == nil {
				err = errors.Join(err, bidder.ReviveAll(ctx, b.Ledgers.Of(string(object.UID)), b.Guests.machine, b.Clock.Now()))
				// Only a change is worth a reconcile, which may try a login that the PDS counts as failed.
				if !slices.Equal(object.Status.Guests, b.Guests.machine.Refresh(object.Status.Guests)) {
					b.Queue.Enqueue(client.ObjectKeyFromObject(&object))
				}
			}
		}
		if err != nil && ctx.Err() == nil {
			b.Log.Warn("cannot remove expired guests or restart stopped ones", "err", err)
		}
	}
	return nil
}

// judgeAcceleration returns whether a bidder may sell, and what its operator must know about that.
// An emulated guest is many times as slow as a requester expects, so only a local market sells one unasked.
func judgeAcceleration(b *api.MarketBidder, found qemu.Acceleration) (sells bool, notice string) {
	switch {
	case found.Accelerator != qemu.TCG:
		return true, ""
	case b.Spec.Sell.AllowEmulation || b.Labels[api.NetworkLabel] != "":
		return true, fmt.Sprintf("KVM does not work (%s), so its guests are emulated and slow", found.NoKVM)
	}
	return false, fmt.Sprintf("KVM does not work (%s), so it sells nothing: turn on hardware virtualisation, or set sell.allowEmulation", found.NoKVM)
}
