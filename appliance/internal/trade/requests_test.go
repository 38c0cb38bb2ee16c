//go:build linux

package trade_test

import (
	"net/http"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/components/atproto"
	"github.com/berth/berth/components/atproto/market"
	"github.com/berth/berth/components/localmarket"
)

// countedTransport counts the requests that a PDS would count against an address.
type countedTransport struct {
	http.RoundTripper
	requests *atomic.Int64
}

func (c countedTransport) RoundTrip(r *http.Request) (*http.Response, error) {
	if strings.HasPrefix(r.URL.Path, "/xrpc/com.atproto.") {
		c.requests.Add(1)
	}
	return c.RoundTripper.RoundTrip(r)
}

func TestATradeTakesFewRequests(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	for _, comms := range []api.Comms{api.CommsXRPC, api.CommsBoth} {
		s := w.seller(t, comms, api.Sale{})
		b := w.buyer(t, comms, s)
		s.requests.Store(0)
		b.requests.Store(0)
		b.until(api.ContractHeld)
		b.release()
		b.until(api.ContractReleased)
		selling, buying := s.requests.Load(), b.requests.Load()
		t.Logf("with comms %s, the bidder made %d requests and the requester %d", comms, selling, buying)
		if selling+buying > 100 {
			t.Error("that is more than 100")
		}
	}
}

func TestAStrangerCostsFewRequests(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	s := w.seller(t, api.CommsXRPC, api.Sale{})
	c := caller{w.party(t, localmarket.Alice, api.CommsXRPC), s}
	rfp := c.rfp(plain)
	s.requests.Store(0)
	for range 20 {
		must(0, c.call(market.SubmitRFP, market.RFPInput(rfp), nil))
		expect(t, "an accept", c.call(market.SubmitAccept, market.AcceptInput(rfp), nil), "403 Forbidden")
		expect(t, "an event", c.call(market.SubmitEvent, market.RecordInput{URI: rfp.URI, CID: rfp.CID, Record: atproto.Value{}}, nil), "403 Forbidden")
	}
	if requests, declines := s.requests.Load(), s.status().Declines; requests > 10 || !strings.Contains(declines[0].Reason, "has no vouch") {
		t.Errorf("60 calls took %d requests, and the declines are %+v", requests, declines)
	}
	s.vouch(c.party)
	s.running.Peers.Welcome(c.DID)
	c.bidOn()
}

func TestALoginIsTakenUpAgain(t *testing.T) {
	t.Parallel()
	p := newWorld(t).party(t, localmarket.Bob, api.CommsXRPC)
	pds := &staleTokens{RoundTripper: p.HTTP.Transport}
	p.HTTP.Transport = pds
	for _, test := range []struct{ stale, want []string }{
		{nil, []string{"getSession"}},
		{[]string{"getSession", "refreshSession"}, []string{"getSession", "refreshSession", "createSession"}},
	} {
		pds.stale, pds.asked = test.stale, nil
		session := must(p.Login(t.Context(), atproto.Account{Handle: p.account.Handle, PDS: p.account.PDS, Password: p.account.Password}))
		if session.DID != p.DID || !slices.Equal(pds.asked, test.want) {
			t.Errorf("got %s after %v, want %v", session.DID, pds.asked, test.want)
		}
	}
	_, err := p.Login(t.Context(), atproto.Account{Handle: p.account.Handle, PDS: p.account.PDS, Password: "wrong"})
	if !atproto.Refused(err) {
		t.Errorf("a wrong password got %v", err)
	}
}

func TestBootingGuestsArePolledSeldom(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	s := w.seller(t, api.CommsXRPC, api.Sale{})
	s.guests.silent = true
	first := w.buyer(t, api.CommsXRPC, s)
	var all []*buyer
	for _, name := range strings.Split("abcdefg", "") {
		b := &buyer{party: first.party, running: first.running, saved: first.saved}
		b.want(api.ComputeContractSpec{})
		b.contract.Name, b.contract.Spec.VMReadyTimeoutSec = name, 3600
		eventually(t, "the boot", func() bool {
			b.woken.Store(true)
			return strings.Contains(b.step().Message, "booting")
		})
		all = append(all, b)
	}
	first.requests.Store(0)
	for range 5 * 60 {
		first.ahead.Add(int64(time.Second))
		for _, b := range all {
			b.step()
		}
	}
	polls := first.requests.Load()
	t.Logf("seven booting guests took %d requests in five minutes", polls)
	if polls < 7 || polls > 300 {
		t.Error("want at least one for each, and at most a tenth of an address's 3,000")
	}
}
