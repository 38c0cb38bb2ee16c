//go:build linux

package netns

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net/netip"
	"slices"
	"sync"
	"time"

	"github.com/vishvananda/netlink"

	"github.com/berth/berth/internal/nft"
	"github.com/berth/berth/internal/sleep"
	"github.com/berth/berth/netns/internal/resolver"
)

const (
	tenantTable = "berth"
	tenantLink  = "eth0"
	// checkInterval bounds how long the fence lags behind the host's networks, or behind another tool's flush.
	checkInterval = 3 * time.Second
)

// Fabric is one appliance's side of the host's network: its nftables table and its tenants' links.
type Fabric struct {
	appliance  string
	log        *slog.Logger
	forwarding Forwarding
	docker     DockerException
	upstream   *resolver.Upstream

	mu   sync.Mutex
	host Host
	// allow is what the operator wants, which fence has once it is in force.
	allow      []netip.Prefix
	fence      fence
	tenants    map[*Tenant]struct{}
	guests     map[*Guest]struct{}
	rules      GuestRules
	inbound    map[uint16]netip.AddrPort
	repairedAt time.Time
}

// OpenFabric puts up the appliance's fence and has the host route for its tenants.
func OpenFabric(appliance string, subnets netip.Prefix, allow []netip.Prefix, log *slog.Logger) (*Fabric, error) {
	f := &Fabric{appliance: appliance, log: log, fence: fence{tenants: subnets}, tenants: map[*Tenant]struct{}{}, guests: map[*Guest]struct{}{}}
	f.inbound = map[uint16]netip.AddrPort{}
	f.forwarding = Forwarding{Range: subnets, Owns: isTenantLink}
	f.docker = DockerException{Name: f.table(), Range: subnets, Links: linkPrefix + appliance}
	f.upstream = resolver.NewUpstream("/etc/resolv.conf")
	if err := f.Allow(allow); err != nil {
		return nil, err
	}
	// With probing, TCP finds its way through a path that drops large packets in silence.
	if err := errors.Join(f.forwarding.Refresh(), sysctl("ipv4/tcp_mtu_probing", "1")); err != nil {
		return nil, err
	}
	if err := f.docker.Refresh(); err != nil {
		log.Error("cannot add an exception to Docker's firewall rules, so clusters and guests have no internet access; retrying", "err", err)
	}
	return f, nil
}

// CheckKernel tries what a fabric needs in a namespace of its own, so it changes nothing on the host.
func CheckKernel() error {
	ns, err := New()
	if err != nil {
		return fmt.Errorf("%w; in a container, run it privileged", err)
	}
	defer ns.Close()
	return ns.Do(func() error {
		veth := netlink.NewVeth(netlink.NewLinkAttrs())
		veth.Name, veth.PeerName = "near", "far"
		if err := netlink.LinkAdd(veth); err != nil {
			return fmt.Errorf("add a veth link: %w; run `modprobe veth`", err)
		}
		trial := newFence(netip.MustParsePrefix("10.100.0.0/16"), nil, Host{})
		if err := nft.Replace(nft.Table{Name: tenantTable, Chains: trial.hostChains(linkPrefix)}, nft.Table{Name: "guest", Chains: trial.guestChains(netip.Addr{})}); err != nil {
			return fmt.Errorf("%w; run `modprobe -a nf_tables nft_ct nft_masq nft_nat nft_chain_nat nft_reject_inet`", err)
		}
		return nil
	})
}

// Host returns the host's network as it was last read.
func (f *Fabric) Host() Host {
	f.mu.Lock()
	defer f.mu.Unlock()
	return f.host
}

// RepairedAt returns when the fence was last put back after another program's change, or zero.
func (f *Fabric) RepairedAt() time.Time {
	f.mu.Lock()
	defer f.mu.Unlock()
	return f.repairedAt
}

// Allow replaces the operator's openings in the fence.
func (f *Fabric) Allow(allow []netip.Prefix) error {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.allow = allow
	return f.refresh()
}

// Keep holds the fence in step with the host until ctx ends. It calls moved when the host's addresses change.
func (f *Fabric) Keep(ctx context.Context, moved func()) {
	for range sleep.Ticks(ctx, checkInterval) {
		f.mu.Lock()
		before := f.host.Addresses
		err := f.refresh()
		changed := !slices.Equal(before, f.host.Addresses)
		f.mu.Unlock()
		if err := errors.Join(err, f.forwarding.Refresh(), f.docker.Refresh()); err != nil {
			f.log.Error("cannot update the firewall rules that isolate clusters and guests", "err", err)
		}
		if changed {
			moved()
		}
	}
}

func (f *Fabric) refresh() error {
	host, err := ReadHost()
	if err != nil {
		return err
	}
	f.host = host
	next := newFence(f.fence.tenants, f.allow, host)
	next.openings, next.mail = f.rules.Openings, f.rules.Mail
	next.admit(f.inbound, host)
	chains := next.hostChains(linkPrefix + f.appliance)
	if next.equal(f.fence) {
		if tableIntact(f.table(), chains) {
			return nil
		}
		f.repairedAt = time.Now()
		f.log.Warn("another program changed Berth's nftables table; writing it again", "table", f.table())
		return nft.Replace(nft.Table{Name: f.table(), Chains: chains})
	}
	errs := []error{nft.Replace(nft.Table{Name: f.table(), Chains: chains})}
	for tenant := range f.tenants {
		errs = append(errs, tenant.enclose(next))
	}
	if err := errors.Join(errs...); err != nil {
		return err
	}
	f.fence = next
	return nil
}

// Close removes the appliance's rules and ends its forwarding. Its tenants must be detached, and Keep must have returned.
func (f *Fabric) Close() error {
	return errors.Join(f.docker.Close(), f.forwarding.Close(), nft.Replace(nft.Table{Name: f.table()}))
}

func (f *Fabric) table() string { return "berth-" + f.appliance }
