//go:build linux

// Package podnet is what a node needs for its pods beside the mesh: addresses and packet rules, the CNI configuration,
// the cluster's DNS, and NetworkPolicy.
//
// Each pod has a routed veth pair of its own and there is no bridge, so every packet passes the host's rules and its
// source can be held against the link that it came by.
package podnet

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/berth/berth/components/mesh"
	"github.com/berth/berth/internal/channel"
	"github.com/berth/berth/internal/nft"
	"github.com/berth/berth/netns"
)

// DNSAddress is where pods find DNS, on their own node.
const DNSAddress = "169.254.20.10"

// Options describe a node's part of the pod network, which is IPv4 only.
type Options struct {
	// Range is this node's part of Pods.
	Range, Pods, Services netip.Prefix
	// MTU is that of pods' interfaces.
	MTU int
	// Local addresses are put on the loopback interface, for this node and its pods alone. DNSAddress always is.
	Local []netip.Addr
}

func (o Options) local() []netip.Addr {
	return append([]netip.Addr{netip.MustParseAddr(DNSAddress)}, o.Local...)
}

func (o Options) check() error {
	for _, prefix := range []netip.Prefix{o.Range, o.Pods, o.Services} {
		if !prefix.IsValid() || !prefix.Addr().Is4() || prefix != prefix.Masked() {
			return fmt.Errorf("the range %s is not an IPv4 network", prefix)
		}
	}
	if o.Range.Bits() < o.Pods.Bits() || !o.Pods.Overlaps(o.Range) || o.Pods.Overlaps(o.Services) {
		return fmt.Errorf("the pods' range %s must hold the node's, %s, and none of the Services', %s", o.Pods, o.Range, o.Services)
	}
	if slices.ContainsFunc(o.Local, func(addr netip.Addr) bool { return !addr.Is4() }) {
		return fmt.Errorf("the local addresses %v must be IPv4", o.Local)
	}
	return nil
}

// gateway is the node's own address.
func (o Options) gateway() netip.Addr { return o.Range.Addr().Next() }

// Network is a node's side of the pod network. It is not safe for concurrent use.
type Network struct {
	// Flushed has a value after another program has removed the rules, and so probably those of kube-proxy too.
	Flushed chan struct{}

	table      nft.Table
	forwarding netns.Forwarding
	docker     netns.DockerException
}

func (o Options) network() *Network {
	owns := func(link string) bool { return isPodLink(link) || link == mesh.Device || link == outsideProbeLink }
	return &Network{
		Flushed:    make(chan struct{}, 1),
		forwarding: netns.Forwarding{Range: o.Pods, Owns: owns}, docker: netns.DockerException{Name: nodeTable, Range: o.Pods},
	}
}

// Prepare makes the calling thread's network namespace fit to hold pods. It may be repeated.
func Prepare(o Options) (*Network, error) {
	if err := o.check(); err != nil {
		return nil, fmt.Errorf("prepare the pod network: %w", err)
	}
	if err := o.checkNetworks(); err != nil {
		return nil, err
	}
	n := o.network()
	n.table = nft.Table{Name: nodeTable, Chains: o.chains()}
	// The rules come first, so that nothing is open in between.
	if err := nft.Replace(n.table); err != nil {
		return nil, err
	}
	for _, addr := range o.local() {
		if err := netlink.AddrReplace(loopback(), onLoopback(addr)); err != nil {
			return nil, fmt.Errorf("put %s on the loopback interface: %w", addr, err)
		}
	}
	return n, n.forwarding.Refresh()
}

// Refresh follows the machine's links, puts back what another program has flushed, and lets pods through Docker's rules.
func (n *Network) Refresh() error {
	if !intact(n.table) {
		if err := nft.Replace(n.table); err != nil {
			return err
		}
		channel.Notify(n.Flushed)
	}
	return errors.Join(n.forwarding.Refresh(), n.docker.Refresh())
}

// checkNetworks refuses a machine that the rules would cut off from a network of its own.
func (o Options) checkNetworks() error {
	// A list that changed while it was read is good enough: pods come and go.
	addrs, err := netlink.AddrList(nil, netlink.FAMILY_V4)
	if err != nil && !errors.Is(err, netlink.ErrDumpInterrupted) {
		return fmt.Errorf("list this machine's addresses: %w", err)
	}
	for _, addr := range addrs {
		ip, _ := netip.AddrFromSlice(addr.IP.To4())
		if (o.Pods.Contains(ip) || o.Services.Contains(ip)) && addr.Label != mesh.Device && !isPodLink(addr.Label) {
			return fmt.Errorf("%s has the address %s, but the cluster needs %s and %s: move that network, or join another machine",
				addr.Label, ip, o.Pods, o.Services)
		}
	}
	return nil
}

// Remove undoes Prepare and EnforcePolicies, whose context must have ended. It needs only Pods and Local, and may be repeated.
func Remove(o Options) error {
	for _, addr := range o.local() {
		if err := netlink.AddrDel(loopback(), onLoopback(addr)); err != nil && !errors.Is(err, unix.EADDRNOTAVAIL) {
			return fmt.Errorf("take %s off the loopback interface: %w", addr, err)
		}
	}
	n := o.network()
	return errors.Join(n.docker.Close(), n.forwarding.Close(), nft.Replace(append(queueTables(), nft.Table{Name: nodeTable}, nft.Table{Name: policyTable})...))
}

// loopback has the same index in every namespace.
func loopback() netlink.Link {
	return &netlink.Device{LinkAttrs: netlink.LinkAttrs{Index: 1, Name: "lo"}}
}

// onLoopback gives the address the host's scope, so that the kernel never picks it as the source of a packet that leaves.
func onLoopback(addr netip.Addr) *netlink.Addr {
	return &netlink.Addr{IPNet: netlink.NewIPNet(addr.AsSlice()), Scope: unix.RT_SCOPE_HOST}
}
