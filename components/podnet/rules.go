//go:build linux

package podnet

import (
	"net/netip"
	"slices"
	"strings"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"

	"github.com/berth/berth/components/mesh"
	"github.com/berth/berth/internal/nft"
)

const (
	nodeTable = "berth-node"

	// The CNI plugin calls the host's end of a pod's link "veth" and eight digits. The length tells it from Docker's and
	// from most that a person has named.
	podLinkPrefix = "veth"
	podLinkLength = 12
)

func isPodLink(name string) bool {
	return strings.HasPrefix(name, podLinkPrefix) && len(name) == podLinkLength
}

func podLink(side expr.MetaKey) nft.Rule {
	nameByte := func(at int, op expr.CmpOp) nft.Rule {
		mask := make([]byte, unix.IFNAMSIZ)
		mask[at] = 0xff
		return nft.Masked(nft.Rule{&expr.Meta{Key: side, Register: 1}}, mask, op, make([]byte, unix.IFNAMSIZ))
	}
	return slices.Concat(nft.Meta(side, []byte(podLinkPrefix)...), nameByte(podLinkLength-1, expr.CmpOpNeq), nameByte(podLinkLength, expr.CmpOpEq))
}

// routedBack matches a packet whose source is routed to the link that it came by.
func routedBack() nft.Rule {
	return nft.Rule{
		&expr.Fib{Register: 1, FlagSADDR: true, FlagIIF: true, ResultOIF: true},
		&expr.Cmp{Op: expr.CmpOpNeq, Register: 1, Data: make([]byte, 4)},
	}
}

func (o Options) chains() []nft.Chain {
	toCluster := []nft.Rule{nft.Drop(nft.Address(nft.Destination, o.Pods)), nft.Drop(nft.Address(nft.Destination, o.Services))}
	// These see addresses before any NAT, so node ports, host ports and answers to pods still come in.
	arriving := append([]nft.Rule{
		nft.Accept(nft.Link(nft.In, "lo")),
		nft.Accept(nft.Link(nft.In, mesh.Device)),
		nft.Jump("from-pod", podLink(nft.In)),
		nft.Drop(nft.Address(nft.Source, o.Pods)),
	}, toCluster...)
	for _, addr := range o.local() {
		arriving = append(arriving, nft.Drop(nft.Address(nft.Destination, netip.PrefixFrom(addr, 32))))
	}
	return []nft.Chain{
		{Name: "from-pod", Rules: []nft.Rule{nft.Accept(nft.Address(nft.Source, o.Range), routedBack()), nft.Drop()}},
		{Name: "prerouting", Hook: nftables.ChainHookPrerouting, Priority: nftables.ChainPriorityRaw, Rules: arriving},
		// While the mesh is away, its packets would take the default route in the clear.
		{Name: "forward", Hook: nftables.ChainHookForward, Rules: append([]nft.Rule{
			nft.Accept(nft.Link(nft.Out, mesh.Device)),
			nft.Accept(podLink(nft.Out)),
		}, toCluster...)},
		{Name: "postrouting", Hook: nftables.ChainHookPostrouting, Rules: []nft.Rule{
			nft.Accept(nft.Link(nft.Out, "lo")),
			nft.Accept(nft.Address(nft.Destination, o.Pods)),
			nft.Masquerade(nft.Address(nft.Source, o.Range)),
		}},
	}
}

// intact reports whether the kernel has the table, with the rules of its hooks.
func intact(t nft.Table) bool {
	return len(t.Chains) > 0 && !slices.ContainsFunc(t.Chains, func(c nft.Chain) bool {
		if c.Hook == nil {
			return false
		}
		rules, err := new(nftables.Conn).GetRules(t.Handle(), &nftables.Chain{Name: c.Name, Table: t.Handle()})
		return err != nil || len(rules) != len(c.Rules)
	})
}
