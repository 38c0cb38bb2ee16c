//go:build linux

package netns

import (
	"net"
	"testing"

	"github.com/insomniacslk/dhcp/dhcpv4"
)

// Whatever a guest sends, it is offered its own address or none.
func FuzzDHCPReply(f *testing.F) {
	for _, kind := range []dhcpv4.MessageType{dhcpv4.MessageTypeDiscover, dhcpv4.MessageTypeRequest, dhcpv4.MessageTypeRelease} {
		request, err := dhcpv4.New(dhcpv4.WithMessageType(kind), dhcpv4.WithOption(dhcpv4.OptRequestedIPAddress(net.IPv4(10, 0, 0, 1))))
		if err != nil {
			f.Fatal(err)
		}
		f.Add(request.ToBytes())
	}
	f.Fuzz(func(t *testing.T, packet []byte) {
		if reply := dhcpReply(packet); reply != nil && (len(reply.ToBytes()) == 0 || !reply.YourIPAddr.IsUnspecified() && reply.YourIPAddr.String() != GuestAddress) {
			t.Errorf("the reply is %s", reply.Summary())
		}
	})
}
