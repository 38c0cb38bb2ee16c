//go:build linux

package podnet

import (
	"fmt"
	"net"
	"net/netip"
	"os"
	"testing"
	"time"

	"github.com/google/nftables"
	"github.com/vishvananda/netlink"

	"github.com/berth/berth/internal/netnstest"
	"github.com/berth/berth/netns"
)

const (
	patience = time.Minute
	// moment is how long a packet that must not arrive is waited for.
	moment = 40 * time.Millisecond
)

// TestMain moves the tests into a network namespace with no way out, which plays the node. So they take turns.
func TestMain(m *testing.M) { netnstest.Main(m) }

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func options() Options {
	return Options{
		Range: netip.MustParsePrefix("10.42.1.0/24"), Pods: netip.MustParsePrefix("10.42.0.0/16"), Services: netip.MustParsePrefix("10.43.0.0/16"),
		MTU: 1160, Local: []netip.Addr{netip.MustParseAddr("198.18.255.254")},
	}
}

func prepare(t *testing.T) *Network {
	network, err := Prepare(options())
	must(t, err)
	t.Cleanup(func() { must(t, Remove(options())) })
	return network
}

func tables(t *testing.T) (names []string) {
	all, err := new(nftables.Conn).ListTables()
	must(t, err)
	for _, table := range all {
		names = append(names, table.Name)
	}
	return names
}

// A place runs a function in a network namespace.
type place func(func() error) error

func onNode(fn func() error) error { return fn() }

func named(name string) netlink.Link {
	return &netlink.Device{LinkAttrs: netlink.LinkAttrs{Name: name}}
}

// plug joins a new namespace to the node as the CNI plugin does, and routes a range to it. It may send from all addresses.
func plug(t *testing.T, name, gateway, routed string, addresses ...string) place {
	ns, err := netns.New()
	must(t, err)
	t.Cleanup(ns.Close)
	pair := netlink.NewVeth(netlink.NewLinkAttrs())
	pair.Name, pair.PeerName, pair.PeerNamespace = name, "eth0", netlink.NsFd(ns.FD())
	must(t, netlink.LinkAdd(pair))
	t.Cleanup(func() { _ = netlink.LinkDel(pair) })
	configure := func(in place, name, to, via string, own ...string) {
		end := named(name)
		must(t, in(func() error { return netlink.LinkSetUp(end) }))
		// So that only Berth's rules drop packets, whatever the namespace took over from this machine.
		for _, link := range []string{"all", name} {
			must(t, in(func() error { return os.WriteFile("/proc/sys/net/ipv4/conf/"+link+"/rp_filter", []byte("0"), 0) }))
		}
		for _, address := range own {
			must(t, in(func() error {
				return netlink.AddrAdd(end, &netlink.Addr{IPNet: netlink.NewIPNet(net.ParseIP(address))})
			}))
		}
		_, network, _ := net.ParseCIDR(to)
		route := &netlink.Route{LinkIndex: end.Attrs().Index, Dst: network, Gw: net.ParseIP(via), Flags: int(netlink.FLAG_ONLINK)}
		must(t, in(func() error { return netlink.RouteAdd(route) }))
	}
	configure(ns.Do, "eth0", "0.0.0.0/0", gateway, addresses...)
	configure(onNode, name, routed, addresses[0], gateway)
	return ns.Do
}

func plugPod(t *testing.T, number int, otherAddresses ...string) place {
	address := fmt.Sprint("10.42.1.", number)
	return plug(t, fmt.Sprintf("veth%08x", number), "10.42.1.1", address+"/32", append([]string{address}, otherAddresses...)...)
}

// A probe is one datagram.
type probe struct {
	from        place
	source      string
	to          place
	destination string
}

// send returns the source address that arrives in time, or nothing.
func (p probe) send(t *testing.T, wait time.Duration) string {
	t.Helper()
	var sender, receiver *net.UDPConn
	must(t, p.to(func() (err error) { receiver, err = net.ListenUDP("udp4", nil); return err }))
	defer receiver.Close()
	must(t, p.from(func() (err error) {
		sender, err = net.ListenUDP("udp4", &net.UDPAddr{IP: net.ParseIP(p.source)})
		return err
	}))
	defer sender.Close()
	_, err := sender.WriteTo([]byte{1}, &net.UDPAddr{IP: net.ParseIP(p.destination), Port: receiver.LocalAddr().(*net.UDPAddr).Port})
	must(t, err)
	must(t, receiver.SetReadDeadline(time.Now().Add(wait)))
	if _, from, err := receiver.ReadFromUDPAddrPort(make([]byte, 1)); err == nil {
		return from.Addr().String()
	}
	return ""
}

func (p probe) passes(t *testing.T, seenAs string) {
	t.Helper()
	var got string
	for began := time.Now(); got == "" && time.Since(began) < patience; {
		got = p.send(t, time.Second)
	}
	if got != seenAs {
		t.Errorf("a datagram from %s to %s arrives from %q, want %s", p.source, p.destination, got, seenAs)
	}
}

func (p probe) isDropped(t *testing.T) {
	t.Helper()
	if p.send(t, moment) != "" {
		t.Errorf("a datagram from %s gets to %s", p.source, p.destination)
	}
}
