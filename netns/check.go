//go:build linux

package netns

import (
	"fmt"
	"net/netip"

	"github.com/vishvananda/netlink"

	"github.com/berth/berth/internal/nft"
)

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
		if err := nft.Replace(nft.Table{Name: tenantTable, Chains: trial.hostChains(linkPrefix)}); err != nil {
			return fmt.Errorf("%w; run `modprobe -a nf_tables nft_ct nft_masq nft_chain_nat nft_reject_inet`", err)
		}
		return nil
	})
}
