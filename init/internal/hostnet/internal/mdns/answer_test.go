package mdns

import (
	"net/netip"
	"testing"

	"github.com/miekg/dns"

	"github.com/berth/berth/appliance/config/configtest"
)

func pier() host {
	return host{name: "pier.local.", addresses: []netip.Prefix{netip.MustParsePrefix("10.0.1.5/24")}}
}

func query(t testing.TB, name string, kind, class uint16) []byte {
	packet, err := (&dns.Msg{MsgHdr: dns.MsgHdr{Id: 7}, Question: []dns.Question{{Name: name, Qtype: kind, Qclass: class}}}).Pack()
	configtest.Must(t, err)
	return packet
}

func TestWhoIsAnsweredAndHow(t *testing.T) {
	const plain, wantsUnicast = dns.ClassINET, dns.ClassINET | 1<<15
	for _, c := range []struct {
		name       string
		class      uint16
		from, want string
	}{
		{"Pier.local.", plain, "10.0.1.9:5353", "multicast"},
		{"pier.local.", wantsUnicast, "10.0.1.9:5353", "unicast"},
		{"pier.local.", wantsUnicast, "192.0.2.1:5353", "multicast"},
		{"pier.local.", plain, "10.0.1.9:40000", "plain DNS"},
		{"pier.local.", plain, "192.0.2.1:40000", "nothing"},
		{"other.local.", plain, "10.0.1.9:5353", "nothing"},
	} {
		packet, unicast := pier().answer(query(t, c.name, dns.TypeA, c.class), netip.MustParseAddrPort(c.from))
		got := "nothing"
		if packet != nil {
			var answer dns.Msg
			configtest.Must(t, answer.Unpack(packet))
			switch {
			case len(answer.Answer) != 1 || answer.Answer[0].(*dns.A).A.String() != "10.0.1.5":
				got = answer.String()
			case answer.Id == 7 && len(answer.Question) == 1 && unicast:
				got = "plain DNS"
			case len(answer.Extra) != 1 || len(answer.Extra[0].(*dns.NSEC).TypeBitMap) != 1:
				got = "no word that there is no AAAA record"
			case unicast:
				got = "unicast"
			default:
				got = "multicast"
			}
		}
		if got != c.want {
			t.Errorf("%+v: got %s", c, got)
		}
	}
}

func TestRivals(t *testing.T) {
	at := func(address string) host {
		return host{name: "PIER.local.", addresses: []netip.Prefix{netip.MustParsePrefix(address)}}
	}
	twoCards, other := pier(), at("10.0.1.9/24")
	twoCards.machine, other.name = []netip.Addr{netip.MustParseAddr("10.0.1.9")}, "quay.local."
	for name, c := range map[string]struct {
		hears  host
		packet []byte
		want   rivalry
	}{
		"an answer":        {pier(), at("10.0.1.2/24").announcement(), rivalAnswer},
		"a higher probe":   {pier(), at("10.0.1.9/24").probe(), strongerProbe},
		"a lower probe":    {pier(), at("10.0.1.2/24").probe(), weakerProbe},
		"its own answer":   {pier(), pier().announcement(), noRival},
		"its other card":   {twoCards, at("10.0.1.9/24").announcement(), noRival},
		"another name":     {pier(), other.announcement(), noRival},
		"a plain question": {pier(), query(t, "pier.local.", dns.TypeA, dns.ClassINET), noRival},
	} {
		if got := c.hears.rivalry(c.packet, netip.MustParseAddrPort("10.0.1.9:5353")); got != c.want {
			t.Errorf("%s gives %d, want %d", name, got, c.want)
		}
	}
}

// FuzzAnswer checks that an answer is never answered, which would let two machines keep each other busy.
func FuzzAnswer(f *testing.F) {
	f.Add(query(f, "pier.local.", dns.TypeANY, dns.ClassINET), uint16(port))
	f.Add(query(f, "pier.local.", dns.TypeAAAA, dns.ClassINET), uint16(9))
	f.Fuzz(func(t *testing.T, packet []byte, fromPort uint16) {
		from := netip.AddrPortFrom(netip.MustParseAddr("10.0.1.9"), fromPort)
		answer, _ := pier().answer(packet, from)
		if again, _ := pier().answer(answer, from); again != nil {
			t.Errorf("%x was answered", answer)
		}
	})
}
