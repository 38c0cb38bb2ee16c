package link

import (
	"math/rand/v2"
	"net/netip"
	"reflect"
	"regexp"
	"strings"
	"testing"
)

func randomPeer(random *rand.ChaCha8) (peer Peer) {
	_, _ = random.Read(peer.Key[:])
	for range random.Uint64() % (maxAddrs + 1) {
		raw := make([]byte, 4+12*(random.Uint64()%2))
		_, _ = random.Read(raw)
		addr, _ := netip.AddrFromSlice(raw)
		peer.Addrs = append(peer.Addrs, netip.AddrPortFrom(addr, uint16(random.Uint64())))
	}
	return peer
}

func TestTicketsSurviveBeingCopied(t *testing.T) {
	random, plain := rand.NewChaCha8([32]byte{1}), regexp.MustCompile(`^[a-z0-9]+$`)
	for i := range 500 {
		ticket := Ticket{Peer: randomPeer(random)}
		if i%2 == 0 {
			ticket.Relay = new(randomPeer(random))
		}
		text := ticket.String()
		if !plain.MatchString(text) {
			t.Fatalf("%q has other characters than a-z and 0-9", text)
		}
		for _, copied := range []string{text, " " + strings.ToUpper(text) + "\r\n"} {
			if got, err := ParseTicket(copied); err != nil || !reflect.DeepEqual(got, ticket) {
				t.Fatalf("%q gives %v, %v; want %v", copied, got, err, ticket)
			}
		}
	}
}

func TestBadTickets(t *testing.T) {
	good := Ticket{Peer: Peer{Addrs: []netip.AddrPort{netip.MustParseAddrPort("192.0.2.1:1")}}}.String()
	for text, want := range map[string]string{
		"": "not a link ticket", "iroh://endpointabc": "not a link ticket", "berth": "damaged", good[:len(good)-4]: "damaged",
		good + "aaaaaaaa": "damaged", good + "!": "damaged", "berthai": "format 2", strings.Repeat(good, 20): "at most 1024",
	} {
		if _, err := ParseTicket(text); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%.30q gives %v, want %q", text, err, want)
		}
	}
}

func FuzzTicket(f *testing.F) {
	random := rand.NewChaCha8([32]byte{2})
	for range 8 {
		f.Add(appendPeer(appendPeer([]byte{ticketVersion}, randomPeer(random)), randomPeer(random)))
	}
	f.Fuzz(func(t *testing.T, raw []byte) {
		ticket, err := ParseTicket(ticketPrefix + alphabet().EncodeToString(raw))
		if err != nil {
			return
		}
		if again, err := ParseTicket(ticket.String()); err != nil || !reflect.DeepEqual(again, ticket) {
			t.Fatalf("%v comes back as %v, %v", ticket, again, err)
		}
		for _, addr := range ticket.Addrs {
			new(Node).mayDial(addr)
		}
	})
}

// The rule alone is asked, so nothing is dialled.
func TestOnlyPublicAddressesMayBeDialled(t *testing.T) {
	for text, want := range map[string]bool{
		"11.0.0.1": true, "2a00::1": true, "127.0.0.1": false, "10.0.0.1": false, "192.168.1.1": false, "172.16.0.1": false,
		"169.254.0.9": false, "100.64.0.1": false, "0.0.0.0": false, "224.0.0.1": false, "255.255.255.255": false, "::1": false, "::": false,
		"fe80::1": false, "fd00::1": false, "::ffff:10.0.0.1": false, "64:ff9b::a00:1": false, "2002:a00:1::": false,
	} {
		addr := netip.AddrPortFrom(netip.MustParseAddr(text), 1)
		if node := new(Node); node.mayDial(addr) != want || (gate{node}).InterceptAddrDial("", quicAddr(addr)) != want {
			t.Errorf("may %s be dialled? want %t", text, want)
		}
	}
}
