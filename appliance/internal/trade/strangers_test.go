//go:build linux

package trade_test

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"net/http"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/bluesky-social/indigo/atproto/atcrypto"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/components/atproto"
	"github.com/berth/berth/components/atproto/market"
	"github.com/berth/berth/components/localmarket"
)

// A caller speaks the protocol to one bidder by hand.
type caller struct {
	*party
	to *seller
}

func (w *world) caller(t *testing.T, to *seller) caller {
	c := caller{w.party(t, localmarket.Alice, api.CommsXRPC), to}
	to.vouch(c.party)
	return c
}

func (c caller) write(nsid string, fields any) atproto.Ref {
	return must(c.PublishSigned(context.Background(), nsid, rand.Text(), fields)).Ref()
}

func (c caller) rfp(change func(*market.VM, *market.RFP)) atproto.Ref {
	vm, rfp := market.VM{Role: "../a: b\n--x", UserData: "#cloud-config\n", Disk: "50G"}, market.RFP{CreatedAt: atproto.Now()}
	change(&vm, &rfp)
	rfp.Payload = must(c.Publish(context.Background(), market.VMNSID, rand.Text(), vm)).Ref()
	return c.write(market.RFPNSID, rfp)
}

func plain(*market.VM, *market.RFP) {}

func (c caller) call(method string, input, output any) error {
	return c.Call(context.Background(), c.to.Origin, c.to.DID+market.Fragment, method, input, output)
}

// bidOn returns an accept, not yet written, of the bid on a new RFP.
func (c caller) bidOn() market.Accept {
	rfp := c.rfp(plain)
	must(0, c.call(market.SubmitRFP, market.RFPInput(rfp), nil))
	return market.Accept{RFP: rfp, Bid: must(c.Read(context.Background(), market.BidURI(c.to.DID, rfp), nil)).Ref(), CreatedAt: atproto.Now()}
}

func (c caller) accept(accept market.Accept) error {
	return c.call(market.SubmitAccept, market.AcceptInput(c.write(market.AcceptNSID, accept)), nil)
}

func expect(t *testing.T, what string, err error, want string) {
	t.Helper()
	if got := fmt.Sprint(atproto.Status(err), " ", atproto.ErrorName(err)); got != want {
		t.Errorf("%s: got %v, want %s", what, err, want)
	}
}

const invalid = "400 InvalidRequest"

func TestBadRequestsBootNothing(t *testing.T) {
	t.Parallel()
	w, ctx := newWorld(t), t.Context()
	s := w.seller(t, api.CommsXRPC, api.Sale{})
	c, other := w.caller(t, s), w.caller(t, s)
	submit := func(rfp atproto.Ref) error { return c.call(market.SubmitRFP, market.RFPInput(rfp), nil) }
	good := c.rfp(plain)
	value := must(c.Read(ctx, good.URI, nil)).Value

	expect(t, "another's RFP", other.call(market.SubmitRFP, market.RFPInput(good), nil), "403 Forbidden")
	expect(t, "another's RFP, copied", other.call(market.SubmitRFP, market.RFPInput(must(other.Create(ctx, "copy", value)).Ref()), nil), invalid)
	expect(t, "another version", submit(atproto.Ref{URI: good.URI, CID: c.rfp(plain).CID}), invalid)
	expect(t, "no record", submit(atproto.Ref{URI: good.URI + "x", CID: good.CID}), invalid)
	expect(t, "no URI", submit(atproto.Ref{URI: "at://../x", CID: good.CID}), invalid)
	expect(t, "an old RFP", submit(c.rfp(func(_ *market.VM, r *market.RFP) { r.CreatedAt = atproto.Timestamp(time.Now().Add(-11 * time.Minute)) })), "409 RFPClosed")
	expect(t, "a huge body", c.call(market.SubmitRFP, map[string]string{"rfpUri": string(good.URI), "rfpCid": good.CID, "pad": strings.Repeat("x", atproto.MaxBody)}, nil), invalid)
	delete(value, "signatures")
	expect(t, "no signature", submit(must(c.Create(ctx, "unsigned", value)).Ref()), invalid)
	must(0, atproto.Sign(value, must(atcrypto.GeneratePrivateKeyK256()), c.DID, c.DID))
	expect(t, "an unbound key", submit(must(c.Create(ctx, "unbound", value)).Ref()), invalid)

	token := must(c.Token(ctx, s.DID, market.SubmitRFP))
	others := strings.Split(must(other.Token(ctx, s.DID, market.SubmitRFP)), ".")
	for name, bad := range map[string]string{
		"no token": "", "a token for another": must(c.Token(ctx, other.DID, market.SubmitRFP)), "a token for another method": must(c.Token(ctx, s.DID, market.SubmitAccept)),
		"another's signature": token[:strings.LastIndex(token, ".")+1] + others[2], "a huge token": token + strings.Repeat("A", atproto.MaxToken),
	} {
		peer := c.Server(s.Origin)
		peer.Headers.Set("Authorization", "Bearer "+bad)
		expect(t, name, peer.Post(ctx, market.SubmitRFP, market.RFPInput(good), nil), "401 Unauthorized")
	}

	for name, change := range map[string]func(*market.VM, *market.RFP){
		"deno":         func(vm *market.VM, _ *market.RFP) { vm.Kind = "deno" },
		"no user data": func(vm *market.VM, _ *market.RFP) { vm.UserData = "" },
		"the agent": func(vm *market.VM, _ *market.RFP) {
			vm.UserData += "write_files: [{path: /etc/socialweb-guest-agent/x}]"
		},
		"guest-tools": func(vm *market.VM, _ *market.RFP) {
			vm.UserData += "write_files: [{path: /etc/socialweb-computer/guest-tools/socialweb-computer}]"
		},
		"no CPUs":    func(vm *market.VM, _ *market.RFP) { vm.CPUs = new(int64(-1)) },
		"all memory": func(vm *market.VM, _ *market.RFP) { vm.Mem = "16G" },
		"an image":   func(vm *market.VM, _ *market.RFP) { vm.Image = &struct{}{} },
		"a month":    func(vm *market.VM, _ *market.RFP) { vm.ExpiresAt = atproto.Timestamp(time.Now().AddDate(0, 1, 0)) },
	} {
		var output market.RFPOutput
		if err := c.call(market.SubmitRFP, market.RFPInput(c.rfp(change)), &output); output.Declined == nil || output.Declined.Kind != market.DeclinedUnservable {
			t.Errorf("%s: got %+v, %v; want it unservable", name, output, err)
		}
	}
	policy := must(c.Publish(ctx, market.PolicyNSID, "policy", market.Policy{Name: "requester-tangled-vouch"})).Ref()
	attached := func(_ *market.VM, r *market.RFP) { r.Policies = []atproto.Ref{policy} }
	if err := submit(c.rfp(attached)); err != nil || s.count(market.BidNSID) != 0 {
		t.Fatalf("got %v, and %d bids", err, s.count(market.BidNSID))
	}
	c.vouch(s.party)
	if err := submit(c.rfp(attached)); err != nil || s.count(market.BidNSID) != 1 {
		t.Fatalf("once its own policy allows it, an RFP got %v, and there are %d bids", err, s.count(market.BidNSID))
	}

	accept := c.bidOn()
	expect(t, "another's bid", other.accept(accept), "403 Forbidden")
	expect(t, "a bid on another RFP", c.accept(market.Accept{RFP: good, Bid: accept.Bid}), invalid)
	expect(t, "an old accept", c.accept(market.Accept{RFP: accept.RFP, Bid: accept.Bid, CreatedAt: "2020-01-01T00:00:00Z"}), invalid)
	s.ahead.Store(int64(market.BidOpen + time.Minute))
	expect(t, "an old bid", c.accept(market.Accept{RFP: accept.RFP, Bid: accept.Bid}), invalid)
	s.ahead.Store(0)
	must(0, s.Delete(ctx, "sh.tangled.graph.vouch", c.DID))
	expect(t, "a vouch taken back", c.accept(accept), "403 Forbidden")
	if len(s.guests.starts())+s.count(market.ReceiptNSID) > 0 {
		t.Error("there is a guest or a receipt")
	}
	eventually(t, "a flood is refused", func() bool {
		for range 50 {
			if atproto.Status(other.call(market.SubmitRFP, market.RFPInput{}, nil)) == http.StatusTooManyRequests {
				return true
			}
		}
		return false
	})
}

func TestCallsRepeatAndRace(t *testing.T) {
	t.Parallel()
	w, ctx := newWorld(t), t.Context()
	s := w.seller(t, api.CommsBoth, api.Sale{PerRequester: api.Capacity{CPUs: 3}})
	c, other := w.caller(t, s), w.caller(t, s)
	race := func(method string, input any) (output market.AcceptOutput) {
		var calls sync.WaitGroup
		failures := make([]error, 8)
		for i := range failures {
			calls.Go(func() { failures[i] = c.call(method, input, nil) })
		}
		calls.Wait()
		must(0, errors.Join(append(failures, c.call(method, input, &output))...))
		return output
	}
	race(market.SubmitRFP, market.RFPInput(c.rfp(plain)))
	if bids := s.count(market.BidNSID); bids != 1 {
		t.Fatalf("one RFP got %d bids", bids)
	}
	first, second := c.bidOn(), c.bidOn()
	accepted := c.write(market.AcceptNSID, first)
	output := race(market.SubmitAccept, market.AcceptInput(accepted))
	receipt := atproto.Ref{URI: output.ReceiptURI, CID: output.ReceiptCID}
	eventually(t, "the guest starts", func() bool { return len(s.guests.starts()) > 0 })

	// The older generation reads these.
	var bid market.Bid
	var offering market.Offering
	must(c.Fetch(ctx, first.Bid, market.BidNSID, &bid))
	must(c.Read(ctx, atproto.NewURI(s.DID, market.OfferingNSID, market.Self), &offering))
	must(c.FetchSigned(ctx, receipt, market.ReceiptNSID, nil))
	if bid.SubmitAccept != s.Origin || bid.BidConfig != bid.Config || offering.EndpointURL != s.Origin || output.SubmitEvent != s.Origin {
		t.Errorf("got %+v, %+v and %+v", bid, offering, output)
	}

	first.SubmitEvent = "https://example.invalid"
	expect(t, "a second accept of the bid", c.accept(first), invalid)
	over := market.AcceptInput(c.write(market.AcceptNSID, second))
	expect(t, "more than one requester's share", c.call(market.SubmitAccept, over, nil), "409 CapacityExceeded")
	body := func(event atproto.Record) market.RecordInput {
		return market.RecordInput{URI: event.URI, CID: event.CID, Record: event.Value}
	}
	forged := must(other.PublishEvent(ctx, receipt, market.DeleteNSID, market.Payload{Reason: "mine"}))
	expect(t, "another's delete", other.call(market.SubmitEvent, body(forged), nil), "403 Forbidden")
	if len(s.guests.List()) != 1 {
		t.Fatal("another's delete ended the guest")
	}

	event := must(c.PublishEvent(ctx, receipt, market.DeleteNSID, market.Payload{Reason: "released"}))
	race(market.SubmitEvent, body(event))
	eventually(t, "the bidder is idle", s.idle)
	must(0, c.Delete(ctx, market.EventNSID, event.URI.Key()))
	s.restart()
	race(market.SubmitEvent, body(event))
	race(market.SubmitAccept, market.AcceptInput(accepted))
	expect(t, "a refused accept, once there is room", c.call(market.SubmitAccept, over, nil), "409 CapacityExceeded")
	if len(s.guests.starts()) != 1 || s.count(market.ReceiptNSID) != 1 {
		t.Errorf("there were %d guests and %d receipts", len(s.guests.starts()), s.count(market.ReceiptNSID))
	}
}

func TestCapacityReturnsWhenADealLapses(t *testing.T) {
	t.Parallel()
	s := newWorld(t).seller(t, api.CommsXRPC, api.Sale{})
	c := s.world.caller(t, s)
	accept := c.bidOn()
	// The bidder dies with the deal stored and no receipt, and comes back when the requester has long given up.
	s.fuse.left.Store(1)
	expect(t, "an accept", c.accept(accept), "503 Unavailable")
	s.ahead.Store(int64(market.Reservation + time.Minute))
	s.restart()
	eventually(t, "the bidder is idle", s.idle)
	if len(s.guests.starts())+s.count(market.ReceiptNSID) > 0 {
		t.Error("there is a guest or a receipt")
	}
}

func TestAReceiptForAnotherAcceptIsGivenBack(t *testing.T) {
	t.Parallel()
	w, ctx := newWorld(t), t.Context()
	s := w.seller(t, api.CommsXRPC, api.Sale{})
	b := w.buyer(t, api.CommsXRPC, s)
	// The forgery takes the receipt's key before the bidder hears of the accept.
	b.saved = func() {
		if uri := atproto.URI(b.contract.Status.Contract.Accept.URI); uri != "" && s.count(market.ReceiptNSID) == 0 {
			var accept market.Accept
			record := must(s.Read(ctx, uri, &accept))
			record.Value["createdAt"] = "2020-01-01T00:00:00Z"
			must(s.PublishReceipt(ctx, market.Receipt{RFP: accept.RFP, Bid: accept.Bid, Accept: record.Ref(), CreatedAt: atproto.Now()}, record))
		}
	}
	if deal := b.until(api.ContractFailed).Contract; deal.Outcome != api.OutcomeReceiptInvalid || deal.Termination == nil {
		t.Errorf("the contract is %+v", deal)
	}
	eventually(t, "the bidder is idle", s.idle)
}
