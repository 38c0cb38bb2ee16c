//go:build linux

package podnet

import (
	"net/netip"
	"strings"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"

	"github.com/berth/berth/components/mesh"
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

func podLink(side expr.MetaKey) rule {
	nameByte := func(at int, op expr.CmpOp) rule {
		mask := make([]byte, unix.IFNAMSIZ)
		mask[at] = 0xff
		return when(rule{&expr.Meta{Key: side, Register: 1}}, masked(mask, op, make([]byte, unix.IFNAMSIZ)))
	}
	return when(meta(side, []byte(podLinkPrefix)...), nameByte(podLinkLength-1, expr.CmpOpNeq), nameByte(podLinkLength, expr.CmpOpEq))
}

// routedBack matches a packet whose source is routed to the link that it came by.
func routedBack() rule {
	return rule{
		&expr.Fib{Register: 1, FlagSADDR: true, FlagIIF: true, ResultOIF: true},
		&expr.Cmp{Op: expr.CmpOpNeq, Register: 1, Data: make([]byte, 4)},
	}
}

func (o Options) chains() []chain {
	toCluster := []rule{when(address(destination, o.Pods), drop()), when(address(destination, o.Services), drop())}
	// These see addresses before any NAT, so node ports, host ports and answers to pods still come in.
	arriving := append([]rule{
		when(link(arrival, "lo"), accept()),
		when(link(arrival, mesh.Device), accept()),
		when(podLink(arrival), jump("from-pod")),
		when(address(source, o.Pods), drop()),
	}, toCluster...)
	for _, addr := range o.local() {
		arriving = append(arriving, when(address(destination, netip.PrefixFrom(addr, 32)), drop()))
	}
	return []chain{
		{name: "from-pod", rules: []rule{when(address(source, o.Range), routedBack(), accept()), drop()}},
		{name: "prerouting", kind: nftables.ChainTypeFilter, hook: nftables.ChainHookPrerouting, priority: nftables.ChainPriorityRaw, rules: arriving},
		// While the mesh is away, its packets would take the default route in the clear.
		{name: "forward", kind: nftables.ChainTypeFilter, hook: nftables.ChainHookForward, priority: nftables.ChainPriorityFilter, rules: append([]rule{
			when(link(departure, mesh.Device), accept()),
			when(podLink(departure), accept()),
		}, toCluster...)},
		{name: "postrouting", kind: nftables.ChainTypeNAT, hook: nftables.ChainHookPostrouting, priority: nftables.ChainPriorityNATSource, rules: []rule{
			when(link(departure, "lo"), accept()),
			when(address(destination, o.Pods), accept()),
			when(address(source, o.Range), rule{&expr.Masq{}}),
		}},
	}
}
