//go:build linux

package podnet

import (
	"fmt"
	"net/netip"

	"github.com/google/nftables"
	"github.com/google/nftables/binaryutil"
	"github.com/google/nftables/expr"
	"go4.org/netipx"
	"golang.org/x/sys/unix"
	corev1 "k8s.io/api/core/v1"

	"github.com/berth/berth/components/podnet/internal/policy"
)

const policyTable = "berth-networkpolicy"

// queueTables are those of releases that passed packets to a program. They drop selected pods' packets until they are removed.
func queueTables() []table { return []table{{name: "berth-policy"}, {name: "berth-policy-hold"}} }

// policyChains sees each packet in the forward hook, where a Service's address has become a pod's and the source is not yet
// masqueraded. Traffic between a pod and its own node does not pass there. A packet must pass both directions' chains.
func policyChains(own netip.Prefix, rules policy.Rules) table {
	t := table{name: policyTable, sets: map[string][]nftables.SetElement{}}
	sets := addressSets{table: &t, names: map[string]string{}}
	first, second := probeAddresses(own)
	for _, direction := range []struct {
		name       string
		podSide    uint32
		allowances []policy.Allowance
	}{{"egress", source, rules.Egress}, {"ingress", destination, rules.Ingress}} {
		allowed := chain{name: direction.name + "-allowed"}
		for _, probe := range []netip.Addr{first, second} {
			allowed.rules = append(allowed.rules, when(address(direction.podSide, netip.PrefixFrom(probe, 32)), accept()))
		}
		for _, a := range direction.allowances {
			allowed.rules = append(allowed.rules, when(ports(a), sets.match(source, a.From), sets.match(destination, a.To), accept()))
		}
		allowed.rules = append(allowed.rules, drop())
		t.chains = append(t.chains, allowed, chain{
			name: direction.name, kind: nftables.ChainTypeFilter, hook: nftables.ChainHookForward, priority: nftables.ChainPriorityFilter,
			rules: []rule{when(answer(), accept()), when(address(direction.podSide, own), jump(allowed.name))},
		})
	}
	return t
}

func ports(a policy.Allowance) rule {
	if a.Protocol == "" {
		return nil
	}
	numbers := map[corev1.Protocol]byte{corev1.ProtocolTCP: unix.IPPROTO_TCP, corev1.ProtocolUDP: unix.IPPROTO_UDP, corev1.ProtocolSCTP: unix.IPPROTO_SCTP}
	protocol := meta(expr.MetaKeyL4PROTO, numbers[a.Protocol])
	if a.FirstPort == 0 {
		return protocol
	}
	// All three protocols have the destination port in the same place.
	port := rule{&expr.Payload{DestRegister: 1, Base: expr.PayloadBaseTransportHeader, Offset: 2, Len: 2}}
	return when(protocol, port, within(binaryutil.BigEndian.PutUint16(a.FirstPort), binaryutil.BigEndian.PutUint16(a.LastPort)))
}

// addressSets gives a table one set for each distinct list of ranges.
type addressSets struct {
	table *table
	names map[string]string
}

func (s addressSets) match(offset uint32, ranges []netipx.IPRange) rule {
	if len(ranges) == 1 {
		return when(loadAddress(offset), within(ranges[0].From().AsSlice(), ranges[0].To().AsSlice()))
	}
	var key []byte
	for _, r := range ranges {
		key = r.AppendTo(append(key, ' '))
	}
	name, known := s.names[string(key)]
	if !known {
		name = fmt.Sprint("addresses-", len(s.names))
		s.names[string(key)] = name
		for _, r := range ranges {
			s.table.sets[name] = append(s.table.sets[name], nftables.SetElement{Key: r.From().AsSlice()})
			// A range that ends with the last address has no end in the kernel.
			if after := r.To().Next(); after.IsValid() {
				s.table.sets[name] = append(s.table.sets[name], nftables.SetElement{Key: after.AsSlice(), IntervalEnd: true})
			}
		}
	}
	return addressIn(offset, name)
}
