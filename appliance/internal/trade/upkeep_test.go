//go:build linux

package trade_test

import (
	"encoding/json"
	"io"
	"net/http"
	"path"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/appliance/internal/trade/app"
	"github.com/berth/berth/components/atproto/market"
	"github.com/berth/berth/components/localmarket"
)

func TestClosedDealsAreForgottenAndTheirHoursKept(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	s := w.seller(t, api.CommsXRPC, api.Sale{})
	b := w.buyer(t, api.CommsXRPC, s)
	b.until(api.ContractHeld)
	s.ahead.Store(int64(3 * time.Hour))
	must(s.running.Retire(t.Context()))
	eventually(t, "the bidder is idle", s.idle)
	b.until(api.ContractReleased)

	for _, test := range []struct {
		later time.Duration
		deals int
	}{{4 * time.Hour, 1}, {2 * market.BidOpen, 0}, {3 * market.BidOpen, 0}} {
		s.ahead.Store(int64(test.later))
		s.restart()
		deals, usage := must(app.Load[json.RawMessage](t.Context(), w.ledgers.Of(s.DID), "deal/")), s.status().Usage
		if len(deals) != test.deals || len(usage) != 1 || usage[0].VMSeconds/3600 != 3 {
			t.Errorf("after %s the ledger has %d deals, and the usage is %+v", test.later, len(deals), usage)
		}
	}
}

func TestBidsAreBoundedAndLapsedOnesDeleted(t *testing.T) {
	t.Parallel()
	s := newWorld(t).seller(t, api.CommsXRPC, api.Sale{MaxBids: 2})
	winner, second, third := s.world.caller(t, s), s.world.caller(t, s), s.world.caller(t, s)
	declined := func(c caller, reason string) {
		t.Helper()
		var answer market.RFPOutput
		must(0, c.call(market.SubmitRFP, market.RFPInput(c.rfp(plain)), &answer))
		if d := answer.Declined; d == nil || d.Kind != market.DeclinedCapacity || !strings.Contains(d.Reason, reason) {
			t.Errorf("the decline is %+v, want one that says %q", d, reason)
		}
	}
	records := func() [3]int {
		return [...]int{s.count(market.BidNSID), s.count(market.FreeNSID), s.count(market.ConfigNSID)}
	}

	won := winner.bidOn()
	declined(winner, "its share")
	must(0, winner.accept(won))
	winner.bidOn()
	second.bidOn()
	s.restart()
	declined(third, "sell.maxBids is 2")
	if got := records(); got != [...]int{3, 3, 3} {
		t.Fatalf("there are %v bids, prices and configs, want three of each", got)
	}

	s.ahead.Store(int64(2 * market.BidOpen))
	s.restart()
	eventually(t, "the lapsed bids are forgotten", func() bool {
		return len(must(app.Load[json.RawMessage](t.Context(), s.world.ledgers.Of(s.DID), "bid/"))) == 0
	})
	if _, err := s.Read(t.Context(), won.Bid.URI, nil); err != nil || records() != [...]int{1, 1, 1} {
		t.Errorf("%v records are left, and reading the accepted bid gives %v", records(), err)
	}
	s.ahead.Store(0)
	third.bidOn()
}

// staleTokens answers the next call of each listed method as a PDS does to a token that has expired.
type staleTokens struct {
	http.RoundTripper
	stale, asked []string
}

func (s *staleTokens) RoundTrip(r *http.Request) (*http.Response, error) {
	method := strings.TrimPrefix(path.Ext(r.URL.Path), ".")
	s.asked = append(s.asked, method)
	if len(s.stale) == 0 || s.stale[0] != method {
		return s.RoundTripper.RoundTrip(r)
	}
	s.stale = s.stale[1:]
	return &http.Response{
		StatusCode: http.StatusBadRequest, Header: http.Header{"Content-Type": {"application/json"}}, Body: io.NopCloser(strings.NewReader(`{"error":"ExpiredToken"}`)),
	}, nil
}

func TestASessionRenewsItself(t *testing.T) {
	t.Parallel()
	p := newWorld(t).party(t, localmarket.Bob, api.CommsXRPC)
	pds := &staleTokens{RoundTripper: p.HTTP.Transport}
	p.HTTP.Transport = pds
	for _, test := range []struct{ stale, want []string }{
		{[]string{"putRecord"}, []string{"putRecord", "refreshSession", "putRecord"}},
		{[]string{"putRecord", "refreshSession"}, []string{"putRecord", "refreshSession", "createSession", "putRecord"}},
	} {
		pds.stale, pds.asked = test.stale, nil
		if _, err := p.Put(t.Context(), market.RelaysNSID, market.Self, struct{}{}); err != nil || !slices.Equal(pds.asked, test.want) {
			t.Errorf("got %v after %v, want %v", err, pds.asked, test.want)
		}
	}
}
