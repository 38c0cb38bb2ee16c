//go:build linux

package iroh

import (
	"crypto/ed25519"
	"net"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/components/atproto"
	"github.com/berth/berth/components/atproto/market"
	"github.com/berth/berth/components/iroh"
	"github.com/berth/berth/tests/internal/rig"
)

// A tripwire counts the TCP connections and the UDP packets that reach port 3340 of a test host.
type tripwire struct{ connections, packets atomic.Int32 }

func newTripwire(h *rig.Host) *tripwire {
	wire, listener := new(tripwire), h.Listen(":3340")
	var socket net.PacketConn
	rig.Check(h.T, h.Do(func() (err error) {
		socket, err = net.ListenPacket("udp", ":3340")
		return err
	}))
	h.T.Cleanup(func() { socket.Close() })
	go func() {
		for conn, err := listener.Accept(); err == nil; conn, err = listener.Accept() {
			wire.connections.Add(1)
			conn.Close()
		}
	}()
	go func() {
		for _, _, err := socket.ReadFrom(nil); err == nil; _, _, err = socket.ReadFrom(nil) {
			wire.packets.Add(1)
		}
	}()
	return wire
}

// ticketTo returns a ticket with a key that nobody listens with, and a relay's URL or an address.
func ticketTo(t *testing.T, route string) string {
	key, _, err := ed25519.GenerateKey(nil)
	rig.Check(t, err)
	ticket := iroh.Ticket{Key: [ed25519.PublicKeySize]byte(key), Relays: []string{route}}
	if address, err := netip.ParseAddrPort(route); err == nil {
		ticket.Relays, ticket.Addrs = nil, []netip.AddrPort{address}
	}
	return ticket.String()
}

// offer makes an account that offers VMs at an iroh address, and does nothing else.
func (w world) offer(name, address string) (did string) {
	account, now := w.pds.Account(name), atproto.Timestamp(time.Now())
	for nsid, record := range map[string]any{
		market.OfferingNSID:  market.Offering{AppliesTo: []string{market.VMNSID}, Endpoints: []market.Endpoint{{Kind: market.EndpointIroh, Address: address}}, CreatedAt: now},
		market.HeartbeatNSID: market.Heartbeat{Offering: atproto.NewURI(account.DID, market.OfferingNSID, market.Self), CreatedAt: now},
	} {
		value, err := atproto.NewValue(nsid, record)
		rig.Check(w.T, err)
		input := map[string]any{"repo": account.DID, "collection": nsid, "rkey": market.Self, "record": value}
		rig.Check(w.T, account.API.Post(w.T.Context(), "com.atproto.repo.putRecord", input, nil))
	}
	return account.DID
}

// processesWith returns the ids of the tests' processes that have an argument.
func processesWith(argument string) (ids []string) {
	paths, _ := filepath.Glob("/proc/[0-9]*/cmdline") // the pattern is valid
	for _, path := range paths {
		// One that has just ended has no arguments.
		if line, _ := os.ReadFile(path); slices.Contains(strings.Split(string(line), "\x00"), argument) {
			ids = append(ids, filepath.Base(filepath.Dir(path)))
		}
	}
	return ids
}

func TestTicketsAreAStrangersText(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	h, public, neighbour := w.Connect(rig.NewHost(t)), w.Connect(rig.NewHost(t)), rig.NewHost(t)
	h.Cable("lan", "192.168.7.1/24", neighbour, "192.168.7.2/24")
	neighbour.RouteVia("192.168.7.1")
	wires := map[string]*tripwire{"the host": newTripwire(h), "its neighbour": newTripwire(neighbour)}
	// The same tickets do reach a public host, so the silence of the others is Berth's doing.
	open := newTripwire(public)

	const flag, awayRelay = "--ipv4-addr=192.168.7.2:3340", "http://11.0.3.2:3341/"
	away := ticketTo(t, awayRelay)
	cases := []struct{ name, address, reason, did string }{
		{name: "public-address", address: ticketTo(t, "11.0.3.2:3340"), reason: "11.0.3.2:3340"},
		{name: "public-number", address: ticketTo(t, "http://184550146:3340/"), reason: "184550146"},
		{name: "private-address", address: ticketTo(t, "192.168.7.2:3340"), reason: "no public address"},
		{name: "private-relay", address: ticketTo(t, "http://192.168.7.2:3340/"), reason: "not a public address"},
		// dumbpipe reads this number as 192.168.7.2.
		{name: "private-number", address: ticketTo(t, "http://3232237314:3340/"), reason: "3232237314"},
		{name: "own-address", address: ticketTo(t, "11.0.2.2:3340"), reason: "11.0.2.2:3340"},
		{name: "own-relay", address: ticketTo(t, "http://11.0.2.2:3340/"), reason: "11.0.2.2:3340"},
		{name: "relay-away", address: away, reason: awayRelay},
		{name: "like-a-flag", address: flag, reason: "malformed iroh address"},
	}
	var trusted []string
	for i, c := range cases {
		cases[i].did = w.offer(c.name, c.address)
		trusted = append(trusted, `"`+cases[i].did+`"`)
	}
	h.Serve(configuration("requester: {%s, trust: [%s]}", w.pds.Account("buyer").Settings(), strings.Join(trusted, ", ")))
	h.AwaitMarket(rig.Market.Ready)

	h.Berth("vm", "rent", "nowhere", "--bid-timeout", "10m", "--wait=false")
	// Each round is a new request, so only the first one's dials count. A round is in the status before it dials.
	var running []string
	dials, reasons := map[string]bool{}, map[string]string{}
	h.AwaitVM("nowhere", func(s api.ComputeContractStatus) bool {
		for _, id := range running {
			if s.Round.Number <= 1 {
				dials[id] = true
			}
		}
		running = processesWith(away)
		if ids := processesWith(flag); len(ids) > 0 {
			t.Errorf("the processes %v have a stranger's flag", ids)
		}
		for _, bid := range s.Bids {
			if bid.Reason != api.BidAsking {
				reasons[bid.Bidder] = bid.Refused
			}
		}
		return s.Round.Number > 1 && len(reasons) == len(cases)
	})

	for _, c := range cases {
		if !strings.Contains(reasons[c.did], c.reason) {
			t.Errorf("of %s the contract says %q, want %q in it", c.name, reasons[c.did], c.reason)
		}
	}
	if len(dials) != 1 {
		t.Errorf("the relay that is away was dialled %d times, want once", len(dials))
	}
	for name, wire := range wires {
		if connections, packets := wire.connections.Load(), wire.packets.Load(); connections+packets > 0 {
			t.Errorf("%s got %d connections and %d packets", name, connections, packets)
		}
	}
	if connections, packets := open.connections.Load(), open.packets.Load(); connections == 0 || packets == 0 {
		t.Errorf("the public host got %d connections and %d packets, want some of each", connections, packets)
	}
}
