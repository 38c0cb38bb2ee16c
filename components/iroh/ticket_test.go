package iroh

import (
	"fmt"
	"math/rand/v2"
	"net/netip"
	"reflect"
	"strings"
	"testing"
)

func TestTicketsSurviveTheirText(t *testing.T) {
	random := rand.NewChaCha8([32]byte{1})
	for i := range 500 {
		var want Ticket
		_, _ = random.Read(want.Key[:]) // it never fails
		for range i % 3 {
			want.Relays = append(want.Relays, fmt.Sprintf("https://%s.example.org./", strings.Repeat("r", 1+i%150)))
		}
		for j := range i % 5 {
			raw := make([]byte, 4+12*(j%2))
			_, _ = random.Read(raw)
			address, _ := netip.AddrFromSlice(raw)
			want.Addrs = append(want.Addrs, netip.AddrPortFrom(address, uint16(random.Uint64())))
		}
		for _, text := range []string{want.String(), want.Origin(), " " + strings.ToUpper(want.String()) + "\r\n"} {
			if got, err := ParseTicket(text); err != nil || !reflect.DeepEqual(got, want) {
				t.Fatalf("%q gives %+v and %v, want %+v", text, got, err, want)
			}
		}
	}
}

func TestBadTicketsAreNamed(t *testing.T) {
	good := Ticket{Relays: []string{"https://relay.example.org/"}}.String()
	for text, want := range map[string]string{
		"--help": "not an iroh ticket", "": "not an iroh ticket", good + " --verbose": "damaged", good[:len(good)-8]: "cut short",
		"endpoint" + strings.Repeat("a", maxTicket): "at most", "endpoint" + strings.Repeat("7", 56): "not that of iroh 1",
		Ticket{Relays: []string{"file:///etc/passwd"}}.String(): "not an http or https URL",
	} {
		if _, err := ParseTicket(text); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%.80q gives %v, want %q", text, err, want)
		}
	}
}

func FuzzParseTicket(f *testing.F) {
	f.Add(Ticket{}.String())
	f.Add(Ticket{Relays: []string{"http://r/"}, Addrs: []netip.AddrPort{netip.MustParseAddrPort("1.2.3.4:5"), netip.MustParseAddrPort("[::ffff:1.2.3.4]:500")}}.Origin())
	f.Fuzz(func(t *testing.T, text string) {
		ticket, err := ParseTicket(text)
		if err != nil {
			return
		}
		if again, err := ParseTicket(ticket.String()); err != nil || !reflect.DeepEqual(again, ticket) {
			t.Errorf("%q is %+v, which reads back as %+v, %v", text, ticket, again, err)
		}
	})
}
