package dhcp

import (
	"net"
	"strings"
	"testing"
	"time"

	"github.com/insomniacslk/dhcp/dhcpv4"

	"github.com/berth/berth/appliance/config/configtest"
)

func TestPauseAfterARenewalWithoutAnswer(t *testing.T) {
	start := time.Now()
	lease := Lease{rebind: start.Add(7 * time.Hour), Expires: start.Add(8 * time.Hour)}
	for after, want := range map[time.Duration]time.Duration{
		4 * time.Hour: 90 * time.Minute, 7*time.Hour - 90*time.Second: time.Minute, 7*time.Hour - time.Second: time.Second, 7 * time.Hour: 30 * time.Minute,
	} {
		if got := lease.retryAfter(start.Add(after)); got != want {
			t.Errorf("after %s: got %s, want %s", after, got, want)
		}
	}
}

// FuzzLease checks that no server can set the pace, or write lines of its own into resolv.conf.
func FuzzLease(f *testing.F) {
	for _, option := range []dhcpv4.Option{
		dhcpv4.OptIPAddressLeaseTime(0), dhcpv4.OptRenewTimeValue(100 * time.Hour), dhcpv4.OptRebindingTimeValue(time.Second),
		dhcpv4.OptDomainName("lan\nnameserver 192.0.2.1\x1b"), dhcpv4.OptSubnetMask(net.IPMask{255, 0, 255, 0}),
		dhcpv4.OptGeneric(dhcpv4.OptionClasslessStaticRoute, []byte{24, 10, 0, 0, 10, 0, 0, 1}), dhcpv4.OptGeneric(dhcpv4.OptionInterfaceMTU, []byte{0, 9}),
	} {
		ack, err := dhcpv4.New(dhcpv4.WithYourIP(net.IPv4(10, 0, 0, 5)), dhcpv4.WithOption(option))
		configtest.Must(f, err)
		f.Add(ack.ToBytes())
	}
	f.Fuzz(func(t *testing.T, packet []byte) {
		ack, err := dhcpv4.FromBytes(packet)
		if err != nil {
			return
		}
		asked := time.Now()
		l, err := newLease(ack, asked)
		if err != nil {
			return
		}
		if l.renew.Sub(asked) < time.Second || l.rebind.Before(l.renew) || !l.Expires.After(l.rebind) {
			t.Errorf("the times are out of order: %+v", l)
		}
		if l.Address.Bits() <= 0 || l.MTU != 0 && l.MTU < 1280 || strings.ContainsAny(strings.Join(l.DNS.Search, ""), " \n\x1b") {
			t.Errorf("the lease is not safe to apply: %+v", l)
		}
	})
}
