//go:build linux

package netns

import (
	"net/netip"

	"github.com/google/nftables"

	"github.com/berth/berth/internal/nft"
)

// nodeBits gives a node's link two addresses of its cluster's subnet.
const nodeBits = 31

// AttachNode makes a namespace that routes for pods. It is the number-th, from 1 to 5, of the cluster on the index-th subnet.
func (f *Fabric) AttachNode(index, number int) (*Tenant, error) {
	ns, err := New()
	if err != nil {
		return nil, err
	}
	return f.join(index, &Tenant{Namespace: ns, node: number}, (*Tenant).connect)
}

// AdoptNode takes over the namespace that a node's surviving process is in.
func (f *Fabric) AdoptNode(index, number, pid int) (*Tenant, error) {
	ns, err := OfProcess(pid)
	if err != nil {
		return nil, err
	}
	return f.join(index, &Tenant{Namespace: ns, node: number}, (*Tenant).checkConnected)
}

// nodeAddresses returns the two ends of a node's link. They follow the first four addresses, of which the control plane has two.
func nodeAddresses(subnet netip.Prefix, number int) (gateway, own netip.Addr) {
	address := subnet.Addr().As4()
	address[3] += byte(2 + 2*number)
	return netip.AddrFrom4(address), netip.AddrFrom4(address).Next()
}

// nodeChains repeat the fence on a node's uplink, and leave its pods' other traffic to the node.
func (f fence) nodeChains() []nft.Chain {
	arriving, leaving := nft.Link(nft.In, tenantLink), nft.Link(nft.Out, tenantLink)
	established := nft.Accept(nft.Established())
	return []nft.Chain{
		{Name: "leaving", Rules: f.outbound(nft.Accept())},
		{Name: "input", Hook: nftables.ChainHookInput, Rules: []nft.Rule{established, nft.Drop(arriving)}},
		{Name: "output", Hook: nftables.ChainHookOutput, Rules: []nft.Rule{established, nft.Jump("leaving", leaving)}},
		{Name: "forward", Hook: nftables.ChainHookForward, Rules: []nft.Rule{established, nft.Drop(arriving), nft.Jump("leaving", leaving)}},
	}
}
