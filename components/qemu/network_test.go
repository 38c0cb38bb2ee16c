//go:build linux

package qemu

import (
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/google/nftables"
	"github.com/insomniacslk/dhcp/dhcpv4/nclient4"
	"github.com/miekg/dns"
	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/berth/berth/components/iroh"
	"github.com/berth/berth/netns"
)

// A place runs a function in a network namespace.
type place func(func() error) error

func onHost(fn func() error) error { return fn() }

func newPlace(t *testing.T) *netns.Namespace {
	ns, err := netns.New()
	must(t, err)
	t.Cleanup(ns.Close)
	return ns
}

// configure gives a link its addresses, and the namespace a default route unless gateway is empty.
func configure(name, gateway string, addresses ...string) error {
	link, err := netlink.LinkByName(name)
	if err != nil {
		return err
	}
	errs := []error{netlink.LinkSetUp(link)}
	for _, text := range addresses {
		address, _ := netlink.ParseAddr(text)
		errs = append(errs, netlink.AddrAdd(link, address))
	}
	if gateway != "" {
		errs = append(errs, netlink.RouteAdd(&netlink.Route{Gw: net.ParseIP(gateway)}))
	}
	return errors.Join(errs...)
}

// The world is the host's router. It stands for a neighbour on the LAN, and for a server on the internet.
const hostIP, neighbourIP, publicIP = "198.51.100.1", "198.51.100.2", "203.0.113.7"

func newWorld(t *testing.T) place {
	world := newPlace(t)
	uplink := netlink.NewVeth(netlink.NewLinkAttrs())
	uplink.Name, uplink.PeerName, uplink.PeerNamespace = "uplink", "lan", netlink.NsFd(world.FD())
	must(t, netlink.LinkAdd(uplink))
	t.Cleanup(func() { must(t, netlink.LinkDel(uplink)) })
	must(t, configure("uplink", neighbourIP, hostIP+"/24"))
	must(t, world.Do(func() error { return configure("lan", "", neighbourIP+"/24", publicIP+"/32") }))
	return world.Do
}

func openTap(t *testing.T, at place) (tap *os.File) {
	must(t, at(func() error {
		fd, err := unix.Open("/dev/net/tun", unix.O_RDWR|unix.O_NONBLOCK|unix.O_CLOEXEC, 0)
		if err != nil {
			return err
		}
		request, _ := unix.NewIfreq(netns.GuestLink)
		request.SetUint16(unix.IFF_TAP | unix.IFF_NO_PI)
		err = unix.IoctlIfreq(fd, unix.TUNSETIFF, request)
		tap = os.NewFile(uintptr(fd), "tap")
		return err
	}))
	t.Cleanup(func() { tap.Close() })
	return tap
}

// plugIn puts a namespace where a guest's card would be, and has it take its address by DHCP.
func plugIn(t *testing.T, fabric *netns.Fabric, subnet int) (*netns.Guest, place) {
	network, err := fabric.AttachGuest(subnet, firstUser)
	must(t, err)
	t.Cleanup(func() { must(t, network.Detach()) })
	guest := newPlace(t).Do
	outer, inner := openTap(t, network.Namespace().Do), openTap(t, guest)
	for from, to := range map[*os.File]*os.File{outer: inner, inner: outer} {
		go func() {
			for frame := make([]byte, 2048); ; {
				size, err := from.Read(frame)
				if err != nil {
					return
				}
				_, _ = to.Write(frame[:size]) // a wire loses frames
			}
		}()
	}
	must(t, guest(func() error {
		if err := configure(netns.GuestLink, ""); err != nil {
			return err
		}
		client, err := nclient4.New(netns.GuestLink, nclient4.WithTimeout(time.Second), nclient4.WithRetry(6))
		if err != nil {
			return err
		}
		defer client.Close()
		lease, err := client.Request(t.Context())
		if err != nil {
			return err
		}
		address := net.IPNet{IP: lease.ACK.YourIPAddr, Mask: lease.ACK.SubnetMask()}
		return configure(netns.GuestLink, lease.ACK.Router()[0].String(), address.String())
	}))
	<-network.Leased()
	return network, guest
}

// echo serves TCP and UDP on one port.
func echo(t *testing.T, at place, address string) netip.AddrPort {
	var stream net.Listener
	var packets net.PacketConn
	must(t, at(func() (err error) {
		if stream, err = net.Listen("tcp4", address); err == nil {
			packets, err = net.ListenPacket("udp4", stream.Addr().String())
		}
		return err
	}))
	t.Cleanup(func() { must(t, errors.Join(stream.Close(), packets.Close())) })
	go func() {
		for conn, err := stream.Accept(); err == nil; conn, err = stream.Accept() {
			go func() {
				defer conn.Close()
				_, _ = io.Copy(conn, conn)
			}()
		}
	}()
	go func() {
		for packet := make([]byte, 1); ; {
			_, from, err := packets.ReadFrom(packet)
			if err != nil {
				return
			}
			_, _ = packets.WriteTo(packet, from)
		}
	}()
	return netip.MustParseAddrPort(stream.Addr().String())
}

// expect checks whether a place gets an echo from each target, such as "tcp 192.0.2.1:7".
func (p place) expect(t *testing.T, reached bool, targets ...string) {
	t.Helper()
	// The kernel sends few refusals a second, so most of those show as silence.
	wait := map[bool]time.Duration{true: time.Minute, false: 300 * time.Millisecond}[reached]
	for _, target := range targets {
		network, address, _ := strings.Cut(target, " ")
		err := p(func() error {
			conn, err := net.DialTimeout(network, address, wait)
			if err != nil {
				return err
			}
			defer conn.Close()
			_, errWrite := conn.Write([]byte{1})
			_ = conn.SetDeadline(time.Now().Add(wait))
			_, errRead := conn.Read([]byte{0})
			return errors.Join(errWrite, errRead)
		})
		if (err == nil) != reached {
			t.Errorf("%s: reached should be %t, and the error is %v", target, reached, err)
		}
	}
}

func tcp(to netip.AddrPort) string { return "tcp " + to.String() }
func udp(to netip.AddrPort) string { return "udp " + to.String() }

func TestFence(t *testing.T) {
	world := newWorld(t)
	s := newSite(t)
	options := s.open(t).options
	fabric := options.Fabric
	first, _ := netns.GuestSubnets(options.Range)
	network, guest := plugIn(t, fabric, first)
	otherNetwork, _ := plugIn(t, fabric, first+1)
	cluster, err := fabric.Attach(0)
	must(t, err)
	defer cluster.Detach() //nolint:errcheck // the test's namespace goes anyway
	otherSubnet, _ := netns.Subnet(options.Range, first+1)

	public, mail, neighbour := echo(t, world, publicIP+":7"), echo(t, world, publicIP+":25"), echo(t, world, neighbourIP+":7")
	host, hostsOther, loopback := echo(t, onHost, hostIP+":7"), echo(t, onHost, hostIP+":8"), echo(t, onHost, "127.0.0.1:7")
	otherGuest := echo(t, otherNetwork.Namespace().Do, otherSubnet.Addr().Next().Next().String()+":7")
	controlPlane := echo(t, cluster.Do, cluster.Address.String()+":7")
	viaGateway := fmt.Sprintf("tcp %s:%d", netns.GuestGateway, loopback.Port())
	never := []string{tcp(hostsOther), udp(hostsOther), tcp(otherGuest), tcp(controlPlane)}
	opened := []string{tcp(mail), tcp(host), udp(host), tcp(neighbour), viaGateway}

	guest.expect(t, true, tcp(public), udp(public))
	guest.expect(t, false, append(never, opened...)...)
	place(network.Namespace().Do).expect(t, false, tcp(public))
	place(cluster.Do).expect(t, true, tcp(mail))

	must(t, fabric.SetGuestRules(Network{Mail: true, Openings: []netip.AddrPort{host, neighbour, loopback, controlPlane}}))
	guest.expect(t, true, opened...)
	guest.expect(t, false, never...)
	place(cluster.Do).expect(t, false, tcp(host))

	must(t, fabric.SetGuestRules(Network{}))
	conn, err := nftables.New()
	must(t, err)
	conn.DelTable(&nftables.Table{Name: "berth-" + s.Appliance, Family: nftables.TableFamilyINet})
	must(t, conn.Flush())
	// The host's table is gone, and its own addresses answer without NAT.
	guest.expect(t, false, tcp(host), udp(host), viaGateway, tcp(controlPlane))
}

func TestHostTable(t *testing.T) {
	options := newSite(t).open(t).options
	must(t, options.Fabric.SetGuestRules(Network{Hosts: map[string]netip.Addr{
		"market.test": netip.MustParseAddr("127.0.0.1"), "pds.market.test": netip.MustParseAddr(hostIP),
	}}))
	first, _ := netns.GuestSubnets(options.Range)
	_, guest := plugIn(t, options.Fabric, first)
	for name, want := range map[string]string{"market.test.": netns.GuestGateway, "App.Market.test.": netns.GuestGateway, "a.pds.market.test.": hostIP} {
		// Other requesters' user data names 172.30.0.1.
		for _, server := range []string{"udp " + netns.GuestGateway, "udp 172.30.0.1", "tcp 172.30.0.1"} {
			protocol, address, _ := strings.Cut(server, " ")
			var answer *dns.Msg
			must(t, guest(func() (err error) {
				answer, _, err = (&dns.Client{Net: protocol, Timeout: time.Minute}).Exchange(new(dns.Msg).SetQuestion(name, dns.TypeA), address+":53")
				return err
			}))
			if len(answer.Answer) != 1 || answer.Answer[0].(*dns.A).A.String() != want {
				t.Errorf("at %s, %s is %v, want %s", server, name, answer.Answer, want)
			}
		}
	}
}

// A slow machine only makes a transfer longer, so the least time that the cap allows is safe to check.
func TestBandwidthCap(t *testing.T) {
	const bytesPerSecond, size = 250_000, 300_000
	world := newWorld(t)
	options := newSite(t).open(t).options
	first, _ := netns.GuestSubnets(options.Range)
	network, guest := plugIn(t, options.Fabric, first)
	must(t, options.Fabric.SetGuestRules(Network{Bandwidth: 8 * bytesPerSecond}))

	var listener net.Listener
	var near net.Conn
	must(t, world(func() (err error) { listener, err = net.Listen("tcp4", publicIP+":7"); return err }))
	defer listener.Close()
	must(t, guest(func() (err error) { near, err = net.Dial("tcp4", publicIP+":7"); return err }))
	defer near.Close()
	far, err := listener.Accept()
	must(t, err)
	defer far.Close()
	for direction, ends := range map[string][2]net.Conn{"up": {near, far}, "down": {far, near}} {
		start := time.Now()
		go ends[0].Write(make([]byte, size)) //nolint:errcheck // the read would fail
		must(t, ends[1].SetDeadline(start.Add(patience)))
		_, err := io.CopyN(io.Discard, ends[1], size)
		if took := time.Since(start); err != nil || took < time.Second {
			t.Errorf("%s: %d bytes took %s (%v)", direction, size, took, err)
		}
	}

	must(t, options.Fabric.SetGuestRules(Network{}))
	must(t, network.Namespace().Do(func() error {
		queues, err := netlink.QdiscList(nil)
		for _, queue := range queues {
			if queue.Type() == "tbf" {
				t.Errorf("a lifted cap is still there: %v", queue)
			}
		}
		return err
	}))
}

func TestGuestWithoutARelayGetsAPublicPort(t *testing.T) {
	world := newWorld(t)
	must(t, world(func() error {
		return netlink.RouteAdd(&netlink.Route{Dst: netlink.NewIPNet(net.ParseIP(hostIP)), Gw: net.ParseIP(hostIP), Src: net.ParseIP(publicIP)})
	}))
	h := newSite(t).open(t)
	h.options.Ports = netns.Ports{First: 22000, Count: 2}
	first, _ := netns.GuestSubnets(h.options.Range)
	g := h.newGuest("direct")
	g.record.Subnet = first + 1
	network, guest := plugIn(t, h.options.Fabric, g.record.Subnet)
	inside := echo(t, guest, netns.GuestAddress+":1022")
	outside := netip.MustParseAddrPort(hostIP + ":22001")

	relayed := iroh.Ticket{Relays: []string{"https://relay.example.org/"}, Addrs: []netip.AddrPort{inside}}.Origin()
	must(t, g.openDirectPort(network, relayed))
	if got := g.publicAddress(relayed); got != relayed {
		t.Errorf("a ticket with a relay has become %s", got)
	}
	world.expect(t, false, udp(outside))

	alone := iroh.Ticket{Addrs: []netip.AddrPort{inside}}.Origin()
	must(t, g.openDirectPort(network, alone))
	if got, want := g.publicAddress(alone), (iroh.Ticket{Addrs: []netip.AddrPort{outside}}).Origin(); got != want {
		t.Errorf("the ticket is %s, want %s", got, want)
	}
	world.expect(t, true, udp(outside))
	world.expect(t, false, tcp(outside), "udp "+hostIP+":22000")
}
