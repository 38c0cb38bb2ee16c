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
	"github.com/berth/berth/internal/nft"
)

const policyTable = "berth-networkpolicy"

// queueTables are those of releases that passed packets to a program. They drop selected pods' packets until they are removed.
func queueTables() []nft.Table {
	return []nft.Table{{Name: "berth-policy"}, {Name: "berth-policy-hold"}}
}

// policyChains sees each packet in the forward hook, where a Service's address has become a pod's and the source is not yet
// masqueraded. Traffic between a pod and its own node does not pass there. A packet must pass both directions' chains.
func policyChains(own netip.Prefix, rules policy.Rules) nft.Table {
	t := nft.Table{Name: policyTable, Sets: map[string][]nftables.SetElement{}}
	sets := addressSets{table: &t, names: map[string]string{}}
	first, second := probeAddresses(own)
	for _, direction := range []struct {
		name       string
		podSide    uint32
		allowances []policy.Allowance
	}{{"egress", nft.Source, rules.Egress}, {"ingress", nft.Destination, rules.Ingress}} {
		allowed := nft.Chain{Name: direction.name + "-allowed"}
		for _, probe := range []netip.Addr{first, second} {
			allowed.Rules = append(allowed.Rules, nft.Accept(nft.Address(direction.podSide, netip.PrefixFrom(probe, 32))))
		}
		for _, a := range direction.allowances {
			allowed.Rules = append(allowed.Rules, nft.Accept(ports(a), sets.match(nft.Source, a.From), sets.match(nft.Destination, a.To)))
		}
		allowed.Rules = append(allowed.Rules, nft.Drop())
		t.Chains = append(t.Chains, allowed, nft.Chain{
			Name: direction.name, Hook: nftables.ChainHookForward,
			Rules: []nft.Rule{nft.Accept(nft.Established()), nft.Jump(allowed.Name, nft.Address(direction.podSide, own))},
		})
	}
	return t
}

func ports(a policy.Allowance) nft.Rule {
	if a.Protocol == "" {
		return nil
	}
	numbers := map[corev1.Protocol]byte{corev1.ProtocolTCP: unix.IPPROTO_TCP, corev1.ProtocolUDP: unix.IPPROTO_UDP, corev1.ProtocolSCTP: unix.IPPROTO_SCTP}
	if a.FirstPort == 0 {
		return nft.Meta(expr.MetaKeyL4PROTO, numbers[a.Protocol])
	}
	return within(nft.LoadPort(numbers[a.Protocol]), binaryutil.BigEndian.PutUint16(a.FirstPort), binaryutil.BigEndian.PutUint16(a.LastPort))
}

// addressSets gives a table one set for each distinct list of ranges.
type addressSets struct {
	table *nft.Table
	names map[string]string
}

func (s addressSets) match(offset uint32, ranges []netipx.IPRange) nft.Rule {
	if len(ranges) == 1 {
		return within(nft.LoadAddress(offset), ranges[0].From().AsSlice(), ranges[0].To().AsSlice())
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
			s.table.Sets[name] = append(s.table.Sets[name], nftables.SetElement{Key: r.From().AsSlice()})
			// A range that ends with the last address has no end in the kernel.
			if after := r.To().Next(); after.IsValid() {
				s.table.Sets[name] = append(s.table.Sets[name], nftables.SetElement{Key: after.AsSlice(), IntervalEnd: true})
			}
		}
	}
	return append(nft.LoadAddress(offset), &expr.Lookup{SourceRegister: 1, SetName: name})
}

// within compares what load has loaded with two bounds, which count as inside.
func within(load nft.Rule, first, last []byte) nft.Rule {
	return append(load, &expr.Range{Op: expr.CmpOpEq, Register: 1, FromData: first, ToData: last})
}
