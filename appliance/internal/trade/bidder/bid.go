//go:build linux

package bidder

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/http"
	"time"

	"github.com/berth/berth/appliance/internal/trade/app"
	"github.com/berth/berth/components/atproto"
	"github.com/berth/berth/components/atproto/market"
	"github.com/berth/berth/components/atproto/trust"
	"github.com/berth/berth/components/iroh"
	"github.com/berth/berth/components/qemu"
	"github.com/berth/berth/internal/refusal"
	"github.com/berth/berth/internal/retry"
)

// The kinds of a decline that the protocol does not tell a requester.
const (
	declinedPolicy    = "policy"
	declinedSuspended = "suspended"
)

// A bid's other records have its key with one of these.
const (
	configSuffix = "-config"
	priceSuffix  = "-payload"
)

const maxPolicies = 8

// A request is a verified RFP with its VM.
type request struct {
	market.RFP
	ref atproto.Ref
	vm  market.VM
	// record is the VM's, for the guest.
	record atproto.Record
}

func (b *Bidder) fetchRequest(ctx context.Context, ref atproto.Ref) (r request, err error) {
	r.ref = ref
	if _, err := b.FetchSigned(ctx, ref, market.RFPNSID, &r.RFP); err != nil {
		return r, err
	}
	if r.Domain != "" && r.Domain != "compute" {
		return r, atproto.Invalid("the RFP's domain is %.40q, not compute", r.Domain)
	}
	r.record, err = b.Fetch(ctx, r.Payload, market.VMNSID, &r.vm)
	return r, err
}

// judge runs the policies and reads the order. It returns a decline or an error if there is to be no deal.
func (b *Bidder) judge(ctx context.Context, r request) (order, *market.Declined, error) {
	if err := b.checkPolicies(ctx, r); errors.Is(err, trust.ErrDenied) {
		return order{}, &market.Declined{Kind: declinedPolicy, Reason: err.Error()}, nil
	} else if err != nil {
		b.decline(r.ref.URI, declinedPolicy, err.Error())
		return order{}, nil, err
	}
	o, err := b.terms.read(r.vm, b.Now())
	if err != nil {
		return o, &market.Declined{Kind: market.DeclinedUnservable, Reason: err.Error()}, nil //nolint:nilerr // that is the answer
	}
	return o, nil, nil
}

// checkOwnPolicy decides on a requester that asks for so many CPUs.
func (b *Bidder) checkOwnPolicy(ctx context.Context, requester string, cpus int64) error {
	deal := trust.Deal{Self: b.DID, Peer: requester, CPUs: cpus, Payload: market.FreeNSID}
	return trust.Policy{Name: b.Spec.Policy, Args: b.Spec.PolicyArgs}.Check(ctx, b.Network, deal)
}

// screen runs the policy on a stranger, before any of its records is read.
func (b *Bidder) screen(ctx context.Context, requester string) error {
	return b.Peers.Screen(ctx, requester, func(ctx context.Context) error { return b.checkOwnPolicy(ctx, requester, 0) })
}

// checkPolicies runs the bidder's own, and then each that the RFP names, from the requester's side.
func (b *Bidder) checkPolicies(ctx context.Context, r request) error {
	deal := trust.Deal{Self: r.ref.URI.Repo(), Peer: b.DID, CPUs: cpusOf(r.vm), Payload: market.FreeNSID}
	if err := b.checkOwnPolicy(ctx, deal.Self, deal.CPUs); err != nil {
		if errors.Is(err, trust.ErrDenied) {
			b.Peers.Forget(deal.Self)
		}
		return err
	}
	var attached []market.Policy
	for _, ref := range r.Policies {
		var policy market.Policy
		if _, err := b.Fetch(ctx, ref, market.PolicyNSID, &policy); !atproto.Settled(err) {
			return err
		} else if err != nil {
			return fmt.Errorf("%w of the RFP: %s", trust.ErrDenied, err.Error())
		}
		if attached = append(append(attached, policy), policy.Policies...); len(attached) > maxPolicies {
			return fmt.Errorf("%w: the RFP names more than %d", trust.ErrDenied, maxPolicies)
		}
	}
	for _, policy := range attached {
		if err := (trust.Policy{Name: policy.Name, Args: policy.Args}).Check(ctx, b.Network, deal); err != nil {
			return fmt.Errorf("the RFP's own policy: %w", err)
		}
	}
	return nil
}

func (b *Bidder) submitRFP(ctx context.Context, caller string, input market.RFPInput) (market.RFPOutput, error) {
	ref := atproto.Ref(input)
	if err := market.CheckAuthor(caller, ref.URI); err != nil {
		return market.RFPOutput{}, err
	}
	if b.Spec.Suspend {
		b.decline(ref.URI, declinedSuspended, "the bidder is suspended")
		return market.RFPOutput{}, refusal.Named(http.StatusServiceUnavailable, "Suspended", "this bidder is suspended, and accepts no requests")
	}
	declined, err := app.Do(ctx, b.App, func(ctx context.Context) (*market.Declined, error) { return b.consider(ctx, ref) })
	if declined != nil && declined.Kind == declinedPolicy {
		declined = nil
	}
	return market.RFPOutput{OK: true, Name: market.BidURI(b.DID, ref).Key(), Phase: "Deciding", Declined: declined}, err
}

// consider bids on an RFP, unless it has or declines to.
func (b *Bidder) consider(ctx context.Context, ref atproto.Ref) (*market.Declined, error) {
	key := market.BidURI(b.DID, ref).Key()
	result, err, _ := b.bidding.Do(key, func() (any, error) {
		declined, err := b.bid(atproto.Optional(ctx), ref, key)
		if held := atproto.HeldBack(err); held != nil {
			declined, err = &market.Declined{Kind: market.DeclinedCapacity, Reason: held.Error()}, nil
			_ = b.checkLimits(ctx) // this updates the status
		}
		if declined != nil {
			b.decline(ref.URI, declined.Kind, declined.Reason)
		}
		return declined, err
	})
	return result.(*market.Declined), err
}

func (b *Bidder) bid(ctx context.Context, ref atproto.Ref, key string) (*market.Declined, error) {
	if err := b.screen(ctx, ref.URI.Repo()); errors.Is(err, trust.ErrDenied) {
		return &market.Declined{Kind: declinedPolicy, Reason: err.Error()}, nil
	} else if err != nil {
		b.decline(ref.URI, declinedPolicy, err.Error())
		return nil, err
	}
	if done, err := b.hasBid(ctx, key); done || err != nil {
		return nil, err
	}
	if held := b.checkLimits(ctx); held != nil {
		return nil, held
	}
	r, err := b.fetchRequest(ctx, ref)
	if err != nil {
		return nil, err
	}
	if !recent(r.CreatedAt, ref.URI.Key(), market.RFPOpen, b.Now()) {
		return nil, refusal.Named(http.StatusConflict, "RFPClosed", "an RFP is open for %s from its createdAt", market.RFPOpen)
	}
	o, declined, err := b.judge(ctx, r)
	if declined != nil || err != nil {
		return declined, err
	}
	b.mu.Lock()
	err = b.room(o.Capacity, b.machine.inUse(), ref.URI.Repo())
	b.mu.Unlock()
	if err != nil {
		return &market.Declined{Kind: market.DeclinedCapacity, Reason: err.Error()}, nil //nolint:nilerr // that is the answer
	}
	if err := b.countBid(ctx, key, ref.URI.Repo()); errors.Is(err, errTooManyBids) {
		return &market.Declined{Kind: market.DeclinedCapacity, Reason: err.Error()}, nil
	} else if err != nil {
		return nil, err
	}
	bid, err := b.publishBid(ctx, ref, key)
	if err == nil {
		b.notePublished(key)
		b.Go(func(ctx context.Context) {
			b.deliver(atproto.Optional(ctx), r.Callback(), ref.URI.Repo(), market.SubmitBid, bid)
		})
	}
	return nil, err
}

// checkLimits returns the limit of the bidder's PDS that holds bids back, or nil, and shows it in the status.
func (b *Bidder) checkLimits(ctx context.Context) *atproto.LimitError {
	ctx = atproto.Optional(ctx)
	held := cmp.Or(b.CheckPoints(ctx), b.CheckRequests(ctx))
	if held == nil {
		b.Report("limits", nil)
	} else {
		b.Report("limits", fmt.Errorf("it holds back bids, to keep a reserve for its contracts: %w", held))
	}
	return held
}

func (b *Bidder) publishBid(ctx context.Context, rfp atproto.Ref, key string) (atproto.Record, error) {
	now := atproto.Timestamp(b.Now())
	config, err := b.Publish(ctx, market.ConfigNSID, key+configSuffix, market.Config{
		IssuerURI: b.issuer.URI, Actx: market.Tail(b.DID), Subject: market.SubjectTemplate, AcceptPath: qemu.AcceptPath, CreatedAt: now,
	})
	if err != nil {
		return atproto.Record{}, err
	}
	price, err := b.PublishSigned(ctx, market.FreeNSID, key+priceSuffix, market.Price{Reason: "free", CreatedAt: now})
	if err != nil {
		return atproto.Record{}, err
	}
	return b.PublishSigned(ctx, market.BidNSID, key, market.Bid{
		RFP: rfp, Payload: price.Ref(), Config: config.Ref(), BidConfig: config.Ref(), SubmitAccept: b.Service(), CreatedAt: now,
	})
}

func deliveryRetry() retry.Policy {
	return retry.Policy{First: 2 * time.Second, Max: time.Minute, Jitter: 0.2}
}

// deliver tells a requester of a record, if it takes calls. The record is published, so a failure loses nothing.
func (b *Bidder) deliver(ctx context.Context, service, requester, method string, record atproto.Record) {
	if service == "" || !b.Calls() {
		return
	}
	final := func(err error) bool {
		return app.TurnedDown(err) || atproto.Settled(err) || errors.Is(err, atproto.ErrNotPublic) || errors.Is(err, iroh.ErrNotPublic)
	}
	err := deliveryRetry().Do(ctx, 10*time.Minute, final, func() error { return b.Submit(ctx, service, requester, method, record) })
	if err != nil && ctx.Err() == nil {
		b.Log.Debug("cannot deliver a record to a requester", "uri", record.URI, "err", err)
	}
}
