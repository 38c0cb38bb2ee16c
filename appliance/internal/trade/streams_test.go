//go:build linux

package trade_test

import (
	"strings"
	"sync"
	"testing"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/appliance/internal/trade/app"
	"github.com/berth/berth/components/atproto/market"
	"github.com/berth/berth/components/atproto/stream"
	"github.com/berth/berth/components/atproto/stream/streamtest"
	"github.com/berth/berth/components/localmarket"
)

// mirror serves the local market's firehose in JSON.
func (w *world) mirror(t *testing.T) *streamtest.Server {
	server, reader := streamtest.Start(t), w.party(t, localmarket.Alice, api.CommsFirehose)
	subscription := app.NewStreams().Subscribe(stream.Source{URL: reader.spec.Network.FollowedStreams()[0]}, reader.Network, 1)
	var copying sync.WaitGroup
	t.Cleanup(copying.Wait)
	copying.Go(func() {
		defer subscription.Close()
		for t.Context().Err() == nil {
			for _, event := range subscription.Take().Events {
				server.Add(event.Records[0])
			}
			select {
			case <-subscription.Changed:
			case <-t.Context().Done():
			}
		}
	})
	return server
}

// follow leaves a party nothing but some streams of a server, from its next start on.
func (p *party) follow(server *streamtest.Server, paths ...string) {
	p.spec.Comms, p.spec.Network.Streams, p.origins = api.CommsFirehose, nil, []string{server.Origin}
	for _, path := range paths {
		p.spec.Network.Streams = append(p.spec.Network.Streams, server.URL(path))
	}
}

func TestATradeOverJSONStreamsAlone(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	server := w.mirror(t)
	for _, paths := range [][]string{{streamtest.Relay}, {streamtest.Jetstream}, {streamtest.Relay, streamtest.Jetstream}} {
		s := w.seller(t, api.CommsXRPC, api.Sale{})
		b := w.buyer(t, api.CommsXRPC, s)
		s.follow(server, paths...)
		b.follow(server, paths...)
		s.restart()
		b.restart()
		b.until(api.ContractHeld)
		eventually(t, "one connection to each stream", func() bool { return server.Open() == len(paths) })
		b.release()
		b.until(api.ContractReleased)
		if bids, guests := s.count(market.BidNSID), len(s.guests.starts()); bids != 1 || guests != 1 {
			t.Errorf("%v: there were %d bids and %d guests", paths, bids, guests)
		}
		s.running.Close()
		b.running.Close()
	}
}

func TestABidderFindsAReleaseThatItsStreamHasLost(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	s := w.seller(t, api.CommsFirehose, api.Sale{})
	b := w.buyer(t, api.CommsFirehose, s)
	b.until(api.ContractHeld)
	s.running.Close()
	b.release()
	eventually(t, "the release is published", func() bool { return strings.Contains(b.step().Message, "vm.delete is published") })
	s.follow(streamtest.Start(t), streamtest.Jetstream)
	s.restart()
	b.until(api.ContractReleased)
}

func TestARelaysCursorCountsForItsStream(t *testing.T) {
	t.Parallel()
	w, server := newWorld(t), streamtest.Start(t)
	s := w.seller(t, api.CommsXRPC, api.Sale{})
	must(0, w.ledgers.Of(s.DID).Write(t.Context(), map[string]any{"cursor/" + server.Origin: 42}))
	s.follow(server, streamtest.Relay)
	s.restart()
	if got := server.Queries()[0].Get("cursor"); got != "42" {
		t.Errorf("the cursor is %q", got)
	}
}
