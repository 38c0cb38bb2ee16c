package policy

import (
	"net/netip"

	"go4.org/netipx"
	corev1 "k8s.io/api/core/v1"
	networkingv1 "k8s.io/api/networking/v1"
	"k8s.io/apimachinery/pkg/types"
	netutils "k8s.io/utils/net"
	"k8s.io/utils/ptr"
)

// A pod is one that has an address of its own.
type pod struct {
	*corev1.Pod
	address netip.Addr
	local   bool
}

// ports returns those of the containers that run for the pod's whole life.
func (p pod) ports() (ports []corev1.ContainerPort) {
	for _, container := range p.Spec.Containers {
		ports = append(ports, container.Ports...)
	}
	for _, container := range p.Spec.InitContainers {
		if ptr.Deref(container.RestartPolicy, "") == corev1.ContainerRestartPolicyAlways {
			ports = append(ports, container.Ports...)
		}
	}
	return ports
}

func podsByNamespace(cluster Cluster) map[string][]pod {
	started := map[types.UID]netip.Addr{}
	for address, uid := range cluster.Started {
		started[uid] = address
	}
	pods := map[string][]pod{}
	for _, p := range cluster.Pods {
		// A pod that has ended keeps its address in its status, and would lend its labels to the next pod that gets it.
		if p.Spec.HostNetwork || p.Status.Phase == corev1.PodSucceeded || p.Status.Phase == corev1.PodFailed {
			continue
		}
		address, known := started[p.UID]
		if !known {
			address, _ = netip.ParseAddr(p.Status.PodIP)
			if _, taken := cluster.Started[address]; taken {
				continue
			}
		}
		// Another node writes its pods' status, and has no say over this node's addresses.
		if local := p.Spec.NodeName == cluster.Node; address.Is4() && local == cluster.Range.Contains(address) {
			pods[p.Namespace] = append(pods[p.Namespace], pod{Pod: p, address: address, local: local})
		}
	}
	return pods
}

func addressesOf(pods []pod) *netipx.IPSet {
	var all netipx.IPSetBuilder
	for _, p := range pods {
		all.Add(p.address)
	}
	return build(&all)
}

func everything() *netipx.IPSet { return addressesIn(&networkingv1.IPBlock{CIDR: "0.0.0.0/0"}) }

// addressesIn returns no address for a block of IPv6.
func addressesIn(block *networkingv1.IPBlock) *netipx.IPSet {
	var all netipx.IPSetBuilder
	for i, cidr := range append([]string{block.CIDR}, block.Except...) {
		// This is how the apiserver reads them, leading zeros included.
		_, network, err := netutils.ParseCIDRSloppy(cidr)
		if err != nil {
			return new(netipx.IPSet)
		}
		if prefix, _ := netipx.FromStdIPNet(network); i > 0 {
			all.RemovePrefix(prefix)
		} else if prefix.Addr().Is4() {
			all.AddPrefix(prefix)
		}
	}
	return build(&all)
}

func build(builder *netipx.IPSetBuilder) *netipx.IPSet {
	set, _ := builder.IPSet() // it leaves out what was not valid
	return set
}
