//go:build linux

// Package bidder sells a machine's VMs on the compute market.
//
// A bid reserves nothing, and is deleted once it has lapsed. An accept becomes a deal in the ledger before it
// is answered, and one goroutine tends each deal to its end. Every record has a derived key and is never
// rewritten, so any step may be repeated after a crash.
package bidder

import (
	"context"
	"crypto/ecdsa"
	"errors"
	"fmt"
	"maps"
	"net/http"
	"slices"
	"sync"
	"time"

	"golang.org/x/sync/singleflight"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/appliance/internal/quota"
	"github.com/berth/berth/appliance/internal/trade/app"
	"github.com/berth/berth/appliance/internal/trade/workload"
	"github.com/berth/berth/components/atproto"
	"github.com/berth/berth/components/atproto/market"
	"github.com/berth/berth/components/qemu"
	"github.com/berth/berth/internal/sleep"
)

const (
	maxDeclines = 20
	// maxAccounts bounds the usage in the status, which lists the largest.
	maxAccounts = 200
)

// Options are what a bidder is made from.
type Options struct {
	app.Options
	Sale    api.Sale
	Machine *Machine
	// WorkloadKey signs the guests' tokens.
	WorkloadKey *ecdsa.PrivateKey
	// Sponsor returns the files that a new guest needs for a link.
	Sponsor func(until time.Time) ([]qemu.File, error)
}

// Bidder is a running bidder.
type Bidder struct {
	*app.App
	// Handler serves its origin.
	Handler http.Handler

	terms   terms
	machine *Machine
	issuer  *workload.Issuer
	sponsor func(until time.Time) ([]qemu.File, error)
	bidding singleflight.Group
	// gaps receives when a release may have been missed.
	gaps chan struct{}

	// mu is held across a write to the ledger, so that what is below never runs ahead of it.
	mu       sync.Mutex
	bids     map[string]openBid
	deals    map[string]deal
	tenders  map[string]*tender
	usage    map[string]int64
	declines []decline
}

type decline struct {
	api.Decline
	about atproto.URI
}

// Start takes up the deals in the ledger, and publishes the offering.
func Start(ctx context.Context, o Options) (_ *Bidder, err error) {
	b := &Bidder{App: app.New(o.Options), machine: o.Machine, sponsor: o.Sponsor, tenders: map[string]*tender{}, gaps: make(chan struct{}, 1)}
	ctx = atproto.Essential(ctx)
	defer func() {
		if err != nil {
			b.Close()
		}
	}()
	if b.terms, err = newTerms(o.Sale, o.Machine.Size); err != nil {
		return nil, err
	}
	if b.issuer, err = workload.NewIssuer(b.Origin, o.WorkloadKey); err != nil {
		return nil, err
	}
	if b.bids, err = app.Load[openBid](ctx, b.Ledger, bidPrefix); err != nil {
		return nil, err
	}
	if b.deals, err = app.Load[deal](ctx, b.Ledger, dealPrefix); err != nil {
		return nil, err
	}
	if b.usage, err = app.Load[int64](ctx, b.Ledger, usagePrefix); err != nil {
		return nil, err
	}
	if err := b.VouchForListed(ctx); err != nil {
		return nil, err
	}
	server := b.NewServer(b.Log)
	b.Handler = server
	b.issuer.Publish(server)
	if b.Calls() {
		atproto.Procedure(server, market.SubmitRFP, http.StatusOK, b.submitRFP)
		atproto.Procedure(server, market.SubmitAccept, http.StatusAccepted, b.submitAccept)
		atproto.Procedure(server, market.SubmitEvent, http.StatusOK, b.Submissions(b.takeEvent))
	}
	b.Report("ledger", b.prune(ctx))
	b.recallBids()
	b.resume()
	if err := b.Listen(ctx, app.Listener{Concerns: b.concerns, Hear: b.hear, Missed: b.missed}); err != nil {
		return nil, err
	}
	if err := errors.Join(b.offer(ctx, b.Spec.Suspend), b.beat(ctx)); err != nil {
		return nil, err
	}
	b.Go(b.keepBeating)
	b.Go(b.keepSweeping)
	b.Go(b.keepCatchingUp)
	b.Go(b.WelcomeVouched)
	return b, nil
}

func (b *Bidder) resume() {
	b.mu.Lock()
	defer b.mu.Unlock()
	for id, d := range b.deals {
		if !d.Freed {
			_ = b.machine.reserve(id, d.Order.Capacity, func(load) error { return nil }) // it was sold already
		}
		b.tend(d)
	}
}

func (b *Bidder) offer(ctx context.Context, withdrawn bool) error {
	now := atproto.Timestamp(b.Now())
	earlier := market.Offering{CreatedAt: now}
	if _, err := b.Own(ctx, market.OfferingNSID, market.Self, &earlier); !atproto.Settled(err) {
		return err
	}
	offering := market.Offering{
		AppliesTo: []string{market.VMNSID}, CreatedAt: earlier.CreatedAt, RefreshedAt: now,
		MaxCPUs: b.terms.largest.CPUs, MaxMem: fmt.Sprint(b.terms.largest.MemoryMiB, "M"),
	}
	if b.Calls() {
		offering.Endpoints, offering.EndpointURL = []market.Endpoint{market.EndpointAt(b.Origin)}, b.Service()
	}
	if withdrawn {
		offering.AppliesTo, offering.WithdrawnAt = []string{}, now
	}
	_, err := b.Put(ctx, market.OfferingNSID, market.Self, offering)
	return err
}

func (b *Bidder) beat(ctx context.Context) error {
	if b.Spec.Suspend {
		return nil
	}
	heartbeat := market.Heartbeat{Offering: atproto.NewURI(b.DID, market.OfferingNSID, market.Self), CreatedAt: atproto.Timestamp(b.Now())}
	_, err := b.Put(ctx, market.HeartbeatNSID, market.Self, heartbeat)
	return err
}

func (b *Bidder) keepBeating(ctx context.Context) {
	for pause := market.HeartbeatEvery; sleep.For(ctx, pause); {
		err := b.beat(atproto.Essential(ctx))
		if pause = market.HeartbeatEvery; err != nil {
			pause /= 4
		}
		b.Report("heartbeat", err)
		b.Report("ledger", b.prune(ctx))
		_ = b.checkLimits(ctx) // this updates the status
	}
}

func (b *Bidder) decline(about atproto.URI, kind, reason string) {
	b.mu.Lock()
	defer b.mu.Unlock()
	// A request that came by a call and by the firehose is shown once.
	b.declines = slices.DeleteFunc(b.declines, func(d decline) bool { return d.about == about })
	b.declines = append(b.declines[max(0, len(b.declines)+1-maxDeclines):], decline{about: about, Decline: api.Decline{
		At: stamp(b.Now()), Requester: app.Brief(about.Repo()), Kind: kind, Reason: app.Brief(reason),
	}})
	b.Changed()
}

// stamp drops what an object does not store, so that an unchanged status compares as equal.
func stamp(t time.Time) metav1.Time { return metav1.NewTime(t.Truncate(time.Second)) }

// Describe fills in what is for sale, what is sold and what was declined.
func (b *Bidder) Describe(status *api.MarketBidderStatus) {
	b.mu.Lock()
	defer b.mu.Unlock()
	status.Capacity, status.Free = b.terms.capacity, new(subtract(b.terms.capacity, b.machine.inUse().Capacity))
	status.Guests, status.Declines, status.Usage = nil, nil, nil
	status.Quotas = []api.QuotaUsage{
		{Name: "maxGuests", Used: b.machine.inUse().guests, Limit: quota.ForStatus(b.terms.maxGuests)},
		{Name: "maxBids", Used: int64(len(b.bids)), Limit: quota.ForStatus(b.terms.maxBids)},
	}
	usage := maps.Clone(b.usage)
	for _, id := range slices.Sorted(maps.Keys(b.deals)) {
		d := b.deals[id]
		if !d.StartedAt.IsZero() {
			usage[d.requester()] += d.seconds(b.SafeNow())
		}
		if !d.Freed {
			guest, _ := b.machine.Get(id)
			status.Guests = append(status.Guests, api.SoldGuest{
				ID: id, Requester: d.requester(), Role: d.Order.Role, Capacity: d.Order.Capacity, Since: stamp(d.AcceptedAt), ExpiresAt: stamp(d.Order.ExpiresAt),
				State: string(guest.State),
			})
		}
	}
	for _, account := range slices.Sorted(maps.Keys(usage)) {
		status.Usage = append(status.Usage, api.Usage{Account: account, VMSeconds: usage[account]})
	}
	slices.SortStableFunc(status.Usage, func(a, b api.Usage) int { return int(b.VMSeconds - a.VMSeconds) })
	status.Usage = status.Usage[:min(len(status.Usage), maxAccounts)]
	for _, d := range b.declines {
		status.Declines = append(status.Declines, d.Decline)
	}
}

// Retire ends every deal, and returns how many are not yet reported as ended.
// The bidder must have been started suspended, which withdraws its offering.
func (b *Bidder) Retire(ctx context.Context) (open int, err error) {
	b.mu.Lock()
	deals := maps.Clone(b.deals)
	b.mu.Unlock()
	for id, d := range deals {
		if !d.Closed {
			open++
		}
		if !d.Closed && d.End == nil {
			err = errors.Join(err, b.end(ctx, id, ending{Reason: market.ReasonVMMExited}))
		}
	}
	return open, err
}

// Abandon destroys the guests in the ledger of a bidder that does not run, and tells no one.
func Abandon(ctx context.Context, ledger app.Ledger, machine *Machine) error {
	deals, err := app.Load[deal](ctx, ledger, dealPrefix)
	for id := range deals {
		err = errors.Join(err, machine.Destroy(id))
		machine.release(id)
	}
	return err
}
