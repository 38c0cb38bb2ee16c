//go:build linux

package trade_test

import (
	"context"
	"encoding/json"
	"io"
	"net/http"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"
	"unicode"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/components/atproto"
	"github.com/berth/berth/components/atproto/market"
	"github.com/berth/berth/components/atproto/trust"
	"github.com/berth/berth/components/atproto/xrpc"
	"github.com/berth/berth/components/localmarket"
)

// garish is a stranger's text that would clear a terminal, and fill it.
var garish = "\x1b[2J\u009b\u202e" + strings.Repeat("x", 5000)

// advertise makes an account look like a bidder that is reached at its own site.
func (p *party) advertise(change func(*market.Offering, *market.Heartbeat)) *party {
	offering := market.Offering{AppliesTo: []string{market.VMNSID}, Endpoints: []market.Endpoint{market.EndpointAt(p.Origin)}, CreatedAt: atproto.Now()}
	heartbeat := market.Heartbeat{Offering: atproto.NewURI(p.DID, market.OfferingNSID, market.Self), CreatedAt: atproto.Now()}
	change(&offering, &heartbeat)
	must(p.Put(context.Background(), market.OfferingNSID, market.Self, offering))
	must(p.Put(context.Background(), market.HeartbeatNSID, market.Self, heartbeat))
	return p
}

func (w *world) advertiser(t *testing.T, change func(*market.Offering, *market.Heartbeat)) *party {
	return w.party(t, localmarket.Bob, api.CommsXRPC).advertise(change)
}

// impostor is an advertiser that answers each request for a bid in its own way.
func (w *world) impostor(t *testing.T, answer func(*party, atproto.Ref) *market.Declined) *party {
	p := w.advertiser(t, func(*market.Offering, *market.Heartbeat) {})
	p.site.Serve(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		input := must(xrpc.Input[market.RFPInput](r))
		xrpc.WriteJSON(w, http.StatusOK, market.RFPOutput{OK: true, Declined: answer(p, atproto.Ref(input))})
	}))
	return p
}

// blackHole returns an origin that takes calls, counts them, and answers none.
func (w *world) blackHole(t *testing.T, calls *atomic.Int64) market.Endpoint {
	p := w.party(t, localmarket.Bob, api.CommsXRPC)
	p.site.Serve(http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) {
		calls.Add(1)
		_, _ = io.Copy(io.Discard, r.Body)
		<-r.Context().Done()
	}))
	return market.EndpointAt(p.Origin)
}

func bidOf(status api.ComputeContractStatus, bidder string) api.Bid {
	if at := slices.IndexFunc(status.Bids, func(bid api.Bid) bool { return bid.Bidder == bidder }); at >= 0 {
		return status.Bids[at]
	}
	return api.Bid{}
}

func expectTame(t *testing.T, texts ...string) {
	t.Helper()
	for _, text := range texts {
		if len(text) > 600 || strings.ContainsFunc(text, func(r rune) bool { return !unicode.IsPrint(r) }) {
			t.Errorf("%.700q is long, or has a control character", text)
		}
	}
}

func TestEachBidderHasItsOwnReason(t *testing.T) {
	t.Parallel()
	w, ctx := newWorld(t), t.Context()
	b := w.buyer(t, api.CommsXRPC)
	b.contract.Spec.CPUs, b.spec.Network.Relays = 2, []string{w.URL(localmarket.Relay)}
	var calls atomic.Int64
	away := []market.Endpoint{w.blackHole(t, &calls), w.blackHole(t, &calls)}
	distrustful, distrusted, stranger := w.seller(t, api.CommsXRPC, api.Sale{}), w.seller(t, api.CommsXRPC, api.Sale{}), w.seller(t, api.CommsXRPC, api.Sale{})
	distrusted.vouch(b.party)
	excluded := w.advertiser(t, func(*market.Offering, *market.Heartbeat) {})
	b.contract.Spec.DenyBidderDIDs = []string{excluded.DID}
	cases := []struct {
		bidder *party
		reason api.BidReason
		words  string
	}{
		{w.party(t, localmarket.Bob, api.CommsXRPC), api.BidNoOffering, "no offering"},
		{excluded, api.BidExcluded, "excludes"},
		{w.advertiser(t, func(o *market.Offering, _ *market.Heartbeat) { o.AppliesTo = []string{} }), api.BidWithdrawn, "offers no VMs"},
		{w.advertiser(t, func(_ *market.Offering, h *market.Heartbeat) { h.CreatedAt = "2020-01-01T00:00:00Z" }), api.BidNoHeartbeat, "since 2020-01-01"},
		{w.advertiser(t, func(o *market.Offering, _ *market.Heartbeat) { o.MaxCPUs = 1 }), api.BidTooSmall, "at most 1 CPUs"},
		{w.advertiser(t, func(o *market.Offering, _ *market.Heartbeat) { o.Endpoints[0].Kind = "webrtc" }), api.BidNoEndpoint, "only webrtc, which Berth cannot dial"},
		{w.advertiser(t, func(o *market.Offering, _ *market.Heartbeat) { o.Endpoints[0].Kind = "iroh" }), api.BidNoEndpoint, "a malformed iroh address"},
		{w.advertiser(t, func(o *market.Offering, _ *market.Heartbeat) { o.Endpoints = away }), api.BidUnreachable, "could not be reached at " + away[0].Address},
		{w.impostor(t, func(*party, atproto.Ref) *market.Declined { return &market.Declined{Kind: "capacity", Reason: garish} }), api.BidDeclined, "declined: capacity"},
		{w.impostor(t, func(p *party, rfp atproto.Ref) *market.Declined {
			must(p.Publish(ctx, market.BidNSID, market.BidURI(p.DID, rfp).Key(), market.Bid{RFP: rfp, Payload: rfp}))
			return nil
		}), api.BidUnusable, "no signature"},
		{distrustful.party, api.BidSilent, "it has no vouch for " + b.DID},
		{distrusted.party, api.BidDenied, "berth market trust add " + distrusted.DID + " --app default/requester"},
		{stranger.party, api.BidSilent, "this account has no vouch for it"},
	}
	for _, test := range cases[:len(cases)-2] {
		b.vouch(test.bidder)
	}
	b.restart()
	eventually(t, "the bidder that is away times out", func() bool { return bidOf(b.step(), cases[7].bidder.DID).Reason == api.BidUnreachable })
	if calls.Load() != 2 {
		t.Errorf("a bidder with two origins that are away got %d calls", calls.Load())
	}
	// The time for bids ends just after a new round has begun, and the reasons outlast that.
	b.ahead.Store(int64(time.Minute))
	eventually(t, "the second round", func() bool { return b.step().Round.Number == 2 })
	b.contract.Spec.BidTimeoutSec = 1
	b.woken.Store(true)
	status := b.until(api.ContractFailed)
	for _, test := range cases {
		got := bidOf(status, test.bidder.DID)
		if expectTame(t, got.Refused); got.Reason != test.reason || !strings.Contains(got.Refused, test.words) {
			t.Errorf("got %s: %s; want %s: %s", got.Reason, got.Refused, test.reason, test.words)
		}
		if aboutTrust := test.reason == api.BidSilent || test.reason == api.BidDenied; strings.Contains(got.Refused, "vouch") != aboutTrust {
			t.Errorf("%s: %s", got.Reason, got.Refused)
		}
	}
	if expectTame(t, status.Message); !strings.Contains(status.Message, "Berth refused the bid") || !strings.Contains(status.Message, "1 NoOffering") {
		t.Errorf("the contract says %q", status.Message)
	}
}

func TestThoseWhoAreAwayDelayNoDeal(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	s := w.seller(t, api.CommsXRPC, api.Sale{})
	b := w.buyer(t, api.CommsXRPC, s)
	hole := w.blackHole(t, new(atomic.Int64))
	away := w.advertiser(t, func(o *market.Offering, _ *market.Heartbeat) { o.Endpoints[0] = hole })
	s.advertise(func(o *market.Offering, _ *market.Heartbeat) { o.Endpoints = []market.Endpoint{hole, o.Endpoints[0]} })
	b.contract.Spec.BidderDIDs, b.spec.Network.Relays = []string{away.DID}, []string{hole.Address}
	b.restart()
	if status := b.until(api.ContractHeld); bidOf(status, away.DID).Reason != api.BidAsking {
		t.Errorf("the deal waited for a time-out: %+v", status.Bids)
	}
	b.release()
	b.until(api.ContractReleased)
}

func TestARefusedAcceptIsTheReason(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	s := w.seller(t, api.CommsXRPC, api.Sale{})
	b := w.buyer(t, api.CommsXRPC, s)
	s.site.Serve(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if strings.HasSuffix(r.URL.Path, market.SubmitAccept) {
			xrpc.WriteError(w, http.StatusConflict, "CapacityExceeded", garish)
		} else {
			s.running.Handler.ServeHTTP(w, r)
		}
	}))
	status := b.until(api.ContractFailed)
	if expectTame(t, status.Message); bidOf(status, s.DID).Reason != api.BidNoReceipt || !strings.Contains(status.Message, "it refused the accept") {
		t.Errorf("the contract says %q, with %+v", status.Message, status.Bids)
	}
}

func TestOffers(t *testing.T) {
	t.Parallel()
	w, ctx := newWorld(t), t.Context()
	friend, admirer, aloof := w.seller(t, api.CommsXRPC, api.Sale{CPUs: 3}), w.seller(t, api.CommsXRPC, api.Sale{}), w.seller(t, api.CommsXRPC, api.Sale{})
	b := w.buyer(t, api.CommsBoth, friend)
	admirer.vouch(b.party)
	b.vouch(aloof.party)
	b.vouch(w.party(t, localmarket.Bob, api.CommsXRPC))
	must(0, trust.Vouch(ctx, b.Session, "did:plc:aaaaaaaaaaaaaaaaaaaaaaaa"))
	odd := w.advertiser(t, func(o *market.Offering, h *market.Heartbeat) {
		o.Endpoints, o.MaxMem, o.MaxCPUs = slices.Repeat([]market.Endpoint{{Kind: garish, Address: garish}}, 20), garish, -1
		h.CreatedAt = "9999-12-31T23:59:59-23:00"
	})
	gone := w.advertiser(t, func(_ *market.Offering, h *market.Heartbeat) { h.CreatedAt = "2020-01-01T00:00:00Z" })

	list := b.running.Offers(ctx)
	must(json.Marshal(list))
	var got [][3]string
	for _, offer := range list.Items {
		got = append(got, [3]string{offer.Bidder, string(offer.OurVouch), string(offer.TheirVouch)})
	}
	want := [][3]string{
		{friend.DID, "Present", "Present"}, {admirer.DID, "Missing", "Present"}, {aloof.DID, "Present", "Missing"}, {odd.DID, "Missing", "Missing"}, {gone.DID, "Unknown", "Unknown"},
	}
	if !slices.Equal(got, want) {
		t.Fatalf("got %v, want %v", got, want)
	}
	if first := list.Items[0]; first.Handle != friend.account.Handle || first.MaxCPUs != 3 || first.MaxMemoryMiB == 0 || !first.Fresh || first.Endpoints[0].Address != friend.Origin {
		t.Errorf("got %+v", first)
	}
	shown := list.Items[3]
	if expectTame(t, shown.Problem, shown.Endpoints[0].Kind, shown.Endpoints[0].Address); len(shown.Endpoints) != 8 || list.Items[4].Fresh {
		t.Errorf("got %d endpoints, and %+v", len(shown.Endpoints), list.Items[4])
	}

	b.spec.Policy = "only-me"
	b.restart()
	if first := b.running.Offers(ctx).Items[0]; first.OurVouch != api.VouchNotNeeded || !strings.Contains(first.Problem, "another operator") {
		t.Errorf("under another policy: got %+v", first)
	}
}
