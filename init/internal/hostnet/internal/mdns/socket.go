package mdns

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"syscall"
	"time"

	"golang.org/x/net/ipv4"
	"golang.org/x/net/ipv6"
	"golang.org/x/sys/unix"
)

const port = 5353

// A socket is one link's for IPv4 or for IPv6.
type socket struct {
	conn  *net.UDPConn
	group netip.AddrPort
}

func listen(link *net.Interface, useIPv6 bool) (*socket, error) {
	network, group := "udp4", netip.AddrFrom4([4]byte{224, 0, 0, 251})
	if useIPv6 {
		network, group = "udp6", netip.MustParseAddr("ff02::fb")
	}
	listener := net.ListenConfig{Control: func(_, _ string, raw syscall.RawConn) (err error) {
		return errors.Join(raw.Control(func(fd uintptr) {
			err = errors.Join(unix.SetsockoptInt(int(fd), unix.SOL_SOCKET, unix.SO_REUSEADDR, 1), unix.BindToDevice(int(fd), link.Name))
		}), err)
	}}
	packets, err := listener.ListenPacket(context.Background(), network, fmt.Sprintf(":%d", port))
	if err != nil {
		return nil, fmt.Errorf("listen for mDNS: %w", err)
	}
	s := &socket{conn: packets.(*net.UDPConn), group: netip.AddrPortFrom(group, port)}
	if target := net.UDPAddrFromAddrPort(s.group); useIPv6 {
		c := ipv6.NewPacketConn(packets)
		err = errors.Join(c.JoinGroup(link, target), c.SetMulticastHopLimit(255), c.SetHopLimit(255), c.SetMulticastLoopback(false))
	} else {
		c := ipv4.NewPacketConn(packets)
		err = errors.Join(c.JoinGroup(link, target), c.SetMulticastTTL(255), c.SetTTL(255), c.SetMulticastLoopback(false))
	}
	if err != nil {
		packets.Close()
		return nil, fmt.Errorf("join the mDNS group: %w", err)
	}
	return s, nil
}

func (s *socket) send(packet []byte, to netip.AddrPort) {
	// Whoever asked asks again, so a packet that cannot leave now is as good as lost on the way.
	_ = s.conn.SetWriteDeadline(time.Now().Add(time.Second))
	_, _ = s.conn.WriteToUDPAddrPort(packet, to)
}
