//go:build linux

// Package iroh trades over iroh alone, between daemons on different hosts and with accounts on Bluesky's own PDS.
package iroh

import (
	"fmt"
	"strings"
	"testing"

	"github.com/berth/berth/components/iroh"
	"github.com/berth/berth/netns"
	"github.com/berth/berth/tests/internal/rig"
	"github.com/berth/berth/tests/interop/peer"
)

func TestMain(m *testing.M) { rig.Main(m) }

// A world is an internet with a PDS at 11.0.1.2. It has no firehose, so no request reaches a bidder but by a call.
type world struct {
	*rig.Internet
	pds *peer.Peer
}

func newWorld(t *testing.T) world {
	net := rig.NewInternet(t)
	return world{net, peer.Start(net.Connect(rig.NewHost(t)))}
}

// configuration returns that of a daemon in a world, given the rest of its market section.
func configuration(format string, args ...any) string {
	return fmt.Sprintf(`market: {plcUrl: %q, hosts: {"localhost:2582": "11.0.1.2:2582", "localhost:2583": "11.0.1.2:2583"}, %s}`,
		peer.PLC, fmt.Sprintf(format, args...))
}

// parties are a bidder and a requester who trust each other, and whose only endpoints are iroh's.
type parties struct {
	seller, buyer *rig.Daemon
}

// serve starts both with a dumbpipe, or with the stock one if that is "".
func (w world) serve(seller, buyer *rig.Host, dumbpipe string) parties {
	sells, buys := w.pds.Account("seller"), w.pds.Account("buyer")
	const party = "dumbpipe: %q, %s: {%s, trust: [%q], endpoint: {iroh: true}, %s}"
	p := parties{
		seller: seller.Launch(seller.ServeCommand(configuration(party, dumbpipe, "bidder", sells.Settings(), buys.DID, "sell: {cpus: 2, memory: 2Gi, allowEmulation: true}"))),
		buyer:  buyer.Serve(configuration(party, dumbpipe, "requester", buys.Settings(), sells.DID, "")),
	}
	p.seller.AwaitReady()
	p.seller.ShowGuests()
	return p
}

// tickets waits until both are Ready, and returns their endpoints.
func (p parties) tickets() (seller, buyer iroh.Ticket) {
	t := p.seller.T
	t.Helper()
	return parseOrigin(t, p.seller.AwaitMarket(rig.Market.Ready).Bidders[0].Status.Endpoint),
		parseOrigin(t, p.buyer.AwaitMarket(rig.Market.Ready).Requesters[0].Status.Endpoint)
}

func parseOrigin(t testing.TB, origin string) iroh.Ticket {
	t.Helper()
	ticket, err := iroh.ParseTicket(origin)
	if err != nil || !strings.HasPrefix(origin, "iroh://") {
		t.Fatalf("%q is no iroh origin: %v", origin, err)
	}
	return ticket
}

// wantRoute fails the test unless a ticket has one way to its endpoint: a relay's URL, or an IP address with any port.
func wantRoute(t testing.TB, ticket iroh.Ticket, want string) {
	t.Helper()
	var routes []string
	for _, relay := range ticket.Relays {
		routes = append(routes, strings.TrimSuffix(relay, "/"))
	}
	for _, address := range ticket.Addrs {
		if !address.Addr().IsPrivate() && address.Addr().String() != netns.GuestAddress {
			routes = append(routes, address.Addr().String())
		}
	}
	if len(routes) != 1 || routes[0] != want {
		t.Errorf("the ticket leads to %v and %v, want %s", ticket.Relays, ticket.Addrs, want)
	}
}
