//go:build linux

package podnet

import (
	"cmp"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"time"

	"github.com/google/nftables"
	"github.com/miekg/dns"
	"go4.org/netipx"

	"github.com/berth/berth/netns"
)

const (
	probeAttempts = 3
	probeTimeout  = 500 * time.Millisecond

	// The first two links are named like pods'. The third stands for the world outside the cluster.
	firstProbeLink, secondProbeLink, outsideProbeLink = "vethberth001", "vethberth002", "berth-probe"
	outsideGateway, outsideAddress                    = "169.254.20.11", "169.254.20.12"
)

// ErrNoWayOut means that the pod network works, but perhaps not beyond the cluster. A firewall that accepts pods' packets
// for the real uplink alone gives this too.
var ErrNoWayOut = errors.New("pods may not reach addresses outside the cluster")

// probeAddresses returns the two addresses of a node's range that no pod gets.
func probeAddresses(own netip.Prefix) (first, second netip.Addr) {
	return own.Addr(), netipx.PrefixLastIP(own)
}

// IsProbe reports whether a connection from an address is a Probe's, which needs no service.
func (o Options) IsProbe(from netip.Addr) bool {
	first, _ := probeAddresses(o.Range)
	return from == first
}

// Probe sends packets the way that pods' go, to see whether the machine's own firewall lets them through. None leaves the machine.
type Probe struct {
	pods                   netip.Prefix
	apiServer              netip.AddrPort
	first, second, outside probeEnd
}

type probeEnd struct {
	link    string
	address netip.Addr
	ns      *netns.Namespace
}

// OpenProbe makes the probe's namespaces. StartDNS must have been called, and apiServer must listen.
func OpenProbe(o Options, apiServer netip.AddrPort) (*Probe, error) {
	first, second := probeAddresses(o.Range)
	p := &Probe{
		pods: o.Pods, apiServer: apiServer, first: probeEnd{link: firstProbeLink, address: first}, second: probeEnd{link: secondProbeLink, address: second},
		outside: probeEnd{link: outsideProbeLink, address: netip.MustParseAddr(outsideAddress)},
	}
	if err := cmp.Or(p.first.open(o.gateway()), p.second.open(o.gateway()), p.outside.open(netip.MustParseAddr(outsideGateway))); err != nil {
		return nil, errors.Join(err, p.Close())
	}
	return p, nil
}

// Close removes the probe's links. They also go when the process ends.
func (p *Probe) Close() error {
	return errors.Join(p.first.close(), p.second.close(), p.outside.close())
}

// Check returns an error that names the way that is shut, the firewall, and how to open it.
func (p *Probe) Check() error {
	for _, way := range []struct {
		failure error
		hook    *nftables.ChainHook
		try     func() error
	}{
		{errors.New("pods cannot reach each other"), nftables.ChainHookForward, func() error { return p.first.exchange(p.second) }},
		{errors.New("pods cannot reach DNS on their node"), nftables.ChainHookInput, func() error { return p.first.ns.Do(askDNS) }},
		{errors.New("pods cannot reach the apiserver through their node"), nftables.ChainHookInput, func() error { return p.first.ns.Do(p.dialAPIServer) }},
		{ErrNoWayOut, nftables.ChainHookForward, func() error { return p.first.exchange(p.outside) }},
	} {
		for attempt := 1; way.try() != nil; attempt++ {
			if attempt == probeAttempts {
				return fmt.Errorf("%w: %s", way.failure, p.cause(way.hook))
			}
		}
	}
	return nil
}

func (p *Probe) cause(hook *nftables.ChainHook) string {
	blocker := "a rule of the machine's firewall"
	found, _ := netns.Firewalls(hook) // the advice holds without a name
	for _, firewall := range found {
		switch firewall.Tool {
		case netns.UFW:
			return fmt.Sprintf("ufw drops their packets; on the machine, run `ufw allow from %s && ufw route allow from %[1]s`", p.pods)
		case netns.Firewalld:
			return fmt.Sprintf("firewalld rejects their packets; on the machine, run `firewall-cmd --permanent --zone=trusted --add-source=%s && firewall-cmd --reload`", p.pods)
		case netns.Docker:
			blocker = "Docker's chain " + firewall.Chain
		default:
			blocker = "the chain " + firewall.Chain
		}
	}
	return fmt.Sprintf("%s drops their packets; accept those from and to %s there", blocker, p.pods)
}

func askDNS() error {
	_, _, err := (&dns.Client{Timeout: probeTimeout}).Exchange(new(dns.Msg).SetQuestion("cluster.local.", dns.TypeSOA), DNSAddress+":53")
	return err
}

func (p *Probe) dialAPIServer() error {
	conn, err := net.DialTimeout("tcp4", p.apiServer.String(), probeTimeout)
	if err != nil {
		return err
	}
	return conn.Close()
}

func (e *probeEnd) open(gateway netip.Addr) (err error) {
	// The kernel takes a moment to remove the links of an agent that has just ended.
	if err := netns.RemoveLink(e.link); err != nil {
		return err
	}
	if e.ns, err = netns.New(); err != nil {
		return err
	}
	return vethPair{outer: e.link, inner: "eth0", gateway: gateway, address: netip.PrefixFrom(e.address, 32)}.connect(e.ns)
}

func (e *probeEnd) close() error {
	if e.ns != nil {
		defer e.ns.Close()
	}
	return netns.RemoveLink(e.link)
}

// exchange sends a datagram to another end, and one back. New sockets make it a new connection for the firewall.
func (e *probeEnd) exchange(other probeEnd) error {
	var sockets [2]*net.UDPConn
	for i, end := range []probeEnd{*e, other} {
		if err := end.ns.Do(func() (err error) {
			sockets[i], err = net.ListenUDP("udp4", &net.UDPAddr{IP: end.address.AsSlice()})
			return err
		}); err != nil {
			return err
		}
		defer sockets[i].Close()
	}
	to := sockets[1].LocalAddr()
	for i, sender := range sockets {
		receiver := sockets[1-i]
		_, err := sender.WriteTo([]byte{0}, to)
		if err = cmp.Or(err, receiver.SetReadDeadline(time.Now().Add(probeTimeout))); err != nil {
			return err
		}
		if _, to, err = receiver.ReadFrom(make([]byte, 1)); err != nil {
			return err
		}
	}
	return nil
}
