//go:build linux

package trade_test

import (
	"net/http"
	"strings"
	"testing"
	"time"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/appliance/internal/trade/probe"
	"github.com/berth/berth/components/atproto/market"
	"github.com/berth/berth/components/atproto/xrpc"
	"github.com/berth/berth/components/localmarket"
)

func TestEachFaultFailsItsOwnCheck(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	relay := func(s *seller, status int) string {
		p := w.party(s.t, localmarket.Bob, api.CommsXRPC)
		p.site.Serve(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { xrpc.WriteJSON(w, status, struct{}{}) }))
		return p.Origin
	}
	withRelays := func(s *seller, relays ...string) {
		s.spec.Network.Streams, s.spec.Network.Relays = s.spec.Network.FollowedStreams(), relays
		s.restart()
	}
	for name, test := range map[string]struct {
		fault        func(*seller)
		check, words string
	}{
		"none":                 {func(*seller) {}, "", ""},
		"none, with no calls":  {func(s *seller) { s.spec.Comms = api.CommsFirehose; s.restart() }, "", ""},
		"one relay has a gap":  {func(s *seller) { withRelays(s, relay(s, http.StatusOK), w.URL(localmarket.Relay)) }, "", ""},
		"no relay lists it":    {func(s *seller) { withRelays(s, relay(s, http.StatusOK)) }, "relay", "requestCrawl"},
		"a relay fails":        {func(s *seller) { withRelays(s, relay(s, http.StatusBadGateway)) }, "relay", "market.relays"},
		"a dead handle":        {func(s *seller) { s.spec.Trust = []string{"gone.bob.test"}; s.restart() }, "trust", "does not resolve"},
		"an old heartbeat":     {func(s *seller) { s.ahead.Store(int64(time.Hour)) }, "offering", "last heartbeat"},
		"another's offering":   {func(s *seller) { s.advertise(func(o *market.Offering, _ *market.Heartbeat) { o.Endpoints = nil }) }, "offering", "any other bidder"},
		"another app answers":  {func(s *seller) { s.site.Serve(w.seller(s.t, api.CommsXRPC, api.Sale{}).running.Handler) }, "endpoint", "401"},
		"a web server answers": {func(s *seller) { s.site.Serve(http.NotFoundHandler()) }, "endpoint", "endpoint.iroh"},
		"a stream that is none": {func(s *seller) {
			s.spec.Network.Streams = []string{"ws" + relay(s, http.StatusOK)[4:] + api.FirehosePath}
			s.restart()
		}, "stream", "market.streams"},
	} {
		t.Run(name, func(t *testing.T) {
			s := w.seller(t, api.CommsBoth, api.Sale{})
			test.fault(s)
			var failed []string
			for _, check := range probe.Run(t.Context(), s.running.App, true) {
				if !check.OK {
					failed = append(failed, check.Name)
				}
				if !check.OK && !strings.Contains(check.Detail, test.words) {
					t.Errorf("%s says %q, want %q in it", check.Name, check.Detail, test.words)
				}
			}
			if got := strings.Join(failed, " "); got != test.check {
				t.Errorf("%q failed, want %q", got, test.check)
			}
		})
	}
}
