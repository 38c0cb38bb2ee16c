//go:build linux

package netns

import (
	"fmt"
	"log/slog"
	"net"
	"net/netip"
	"os/exec"
	"strings"
	"testing"
	"time"

	"github.com/berth/berth/internal/netnstest"
)

// TestMain moves the tests into a network namespace with no way out, which plays the host. So they take turns.
func TestMain(m *testing.M) { netnstest.Main(m) }

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// A place runs a function in a network namespace.
type place func(func() error) error

func onHost(fn func() error) error { return fn() }

func (p place) sh(t *testing.T, script string) string {
	t.Helper()
	var output []byte
	if err := p(func() (err error) { output, err = exec.Command("sh", "-ec", script).CombinedOutput(); return err }); err != nil {
		t.Fatalf("%s: %v: %s", script, err, output)
	}
	return strings.TrimSpace(string(output))
}

func sh(t *testing.T, script string) string { t.Helper(); return place(onHost).sh(t, script) }

// neighbour returns a machine at NETWORK.2, whose router is the host at NETWORK.1.
func neighbour(t *testing.T, link, network string) place {
	ns, err := New()
	must(t, err)
	t.Cleanup(ns.Close)
	sh(t, fmt.Sprintf("ip link add %s type veth peer name eth0 netns /proc/$PPID/fd/%d; ip addr add %s.1/24 dev %[1]s; ip link set %[1]s up", link, ns.FD(), network))
	t.Cleanup(func() { must(t, RemoveLink(link)) })
	place(ns.Do).sh(t, fmt.Sprintf("ip addr add %s.2/24 dev eth0; ip link set eth0 up; ip route add default via %[1]s.1", network))
	return ns.Do
}

// sends reports whether a datagram arrives, and whether the reply does.
func (p place) sends(t *testing.T, to place, address string, wait time.Duration) (arrives, answered bool) {
	t.Helper()
	var sender, receiver *net.UDPConn
	must(t, to(func() (err error) {
		receiver, err = net.ListenUDP("udp4", &net.UDPAddr{IP: net.ParseIP(address)})
		return err
	}))
	defer receiver.Close()
	must(t, p(func() (err error) { sender, err = net.ListenUDP("udp4", nil); return err }))
	defer sender.Close()
	pass := func(from, to *net.UDPConn, address net.Addr) net.Addr {
		_, err := from.WriteTo([]byte{1}, address)
		must(t, err)
		must(t, to.SetReadDeadline(time.Now().Add(wait)))
		_, source, _ := to.ReadFrom(make([]byte, 1))
		return source
	}
	source := pass(sender, receiver, &net.UDPAddr{IP: net.ParseIP(address), Port: receiver.LocalAddr().(*net.UDPAddr).Port})
	return source != nil, source != nil && pass(receiver, sender, source) != nil
}

func (p place) reaches(t *testing.T, to place, address string) {
	t.Helper()
	if arrives, answered := p.sends(t, to, address, 10*time.Second); !answered {
		t.Errorf("%s does not answer; the datagram arrived: %t", address, arrives)
	}
}

func (p place) misses(t *testing.T, to place, address string) {
	t.Helper()
	if arrives, _ := p.sends(t, to, address, 50*time.Millisecond); arrives {
		t.Errorf("a datagram gets to %s", address)
	}
}

// open starts an appliance with one cluster. Opening it again is what a daemon does after a crash or SIGHUP.
func open(t *testing.T, appliance, subnets string) (*Fabric, *Tenant) {
	f, err := OpenFabric(appliance, netip.MustParsePrefix(subnets), nil, slog.New(slog.DiscardHandler))
	must(t, err)
	tenant, err := f.Attach(0)
	must(t, err)
	t.Cleanup(func() { stop(t, f, tenant) })
	return f, tenant
}

func stop(t *testing.T, f *Fabric, tenant *Tenant) {
	must(t, tenant.Detach())
	must(t, f.Close())
}
