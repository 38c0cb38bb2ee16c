// Package policy works out which new connections a cluster's NetworkPolicies allow from and to the pods of one node.
package policy

import (
	"cmp"
	"maps"
	"math"
	"net/netip"
	"slices"

	"go4.org/netipx"
	corev1 "k8s.io/api/core/v1"
	networkingv1 "k8s.io/api/networking/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/intstr"
	"k8s.io/utils/ptr"
)

// Cluster is what one node knows.
type Cluster struct {
	Node string
	// Range holds the addresses of the node's pods.
	Range      netip.Prefix
	Pods       []*corev1.Pod
	Namespaces []*corev1.Namespace
	Policies   []*networkingv1.NetworkPolicy
	// Started says which pod the node last gave each address to. It is ahead of the pods' status.
	Started map[netip.Addr]types.UID
}

// Allowance lets new connections through from some addresses to others.
type Allowance struct {
	From, To []netipx.IPRange
	// Protocol is empty for all protocols, and FirstPort is zero for all ports.
	Protocol            corev1.Protocol
	FirstPort, LastPort uint16
}

// Rules are all that is allowed. So an address of the node's range that belongs to no known pod is closed.
type Rules struct {
	// Egress is for connections from the node's pods, and Ingress for those to them.
	Egress, Ingress []Allowance
}

// Compile returns the same rules for the same objects, in whatever order they are listed.
func Compile(cluster Cluster) Rules {
	c := compiler{pods: podsByNamespace(cluster), namespaces: cluster.Namespaces}
	policies := slices.SortedFunc(slices.Values(cluster.Policies), func(a, b *networkingv1.NetworkPolicy) int {
		return cmp.Or(cmp.Compare(a.Namespace, b.Namespace), cmp.Compare(a.Name, b.Name))
	})
	return Rules{Egress: c.direction(networkingv1.PolicyTypeEgress, policies), Ingress: c.direction(networkingv1.PolicyTypeIngress, policies)}
}

type compiler struct {
	pods       map[string][]pod
	namespaces []*corev1.Namespace
}

// A rule is an ingress or an egress rule of a policy.
type rule struct {
	peers []networkingv1.NetworkPolicyPeer
	ports []networkingv1.NetworkPolicyPort
}

func rulesOf(policy *networkingv1.NetworkPolicy, direction networkingv1.PolicyType) (rules []rule) {
	if direction == networkingv1.PolicyTypeIngress {
		for _, r := range policy.Spec.Ingress {
			rules = append(rules, rule{r.From, r.Ports})
		}
		return rules
	}
	for _, r := range policy.Spec.Egress {
		rules = append(rules, rule{r.To, r.Ports})
	}
	return rules
}

func (c compiler) direction(direction networkingv1.PolicyType, policies []*networkingv1.NetworkPolicy) []Allowance {
	between := func(own, peers *netipx.IPSet) (from, to *netipx.IPSet) {
		if direction == networkingv1.PolicyTypeIngress {
			return peers, own
		}
		return own, peers
	}
	isolated := map[netip.Addr]bool{}
	var granted []Allowance
	for _, policy := range policies {
		if !slices.Contains(policy.Spec.PolicyTypes, direction) {
			continue
		}
		selected := slices.DeleteFunc(c.selectPods(policy.Namespace, &policy.Spec.PodSelector), func(p pod) bool { return !p.local })
		if len(selected) == 0 {
			continue
		}
		for _, p := range selected {
			isolated[p.address] = true
		}
		for _, r := range rulesOf(policy, direction) {
			from, to := between(addressesOf(selected), c.peers(policy.Namespace, r.peers))
			granted = append(granted, c.allow(from, to, r.ports)...)
		}
	}

	var open []pod
	for _, pods := range c.pods {
		open = append(open, slices.DeleteFunc(slices.Clone(pods), func(p pod) bool { return !p.local || isolated[p.address] })...)
	}
	from, to := between(addressesOf(open), everything())
	all := c.allow(from, to, nil)
	// No policy keeps a pod from itself, which it may reach through a Service.
	for _, address := range slices.SortedFunc(maps.Keys(isolated), netip.Addr.Compare) {
		itself := []netipx.IPRange{netipx.IPRangeFrom(address, address)}
		all = append(all, Allowance{From: itself, To: itself})
	}
	return append(all, granted...)
}

// allow returns the allowances for some ports, or for all traffic if there are none.
func (c compiler) allow(from, to *netipx.IPSet, ports []networkingv1.NetworkPolicyPort) (all []Allowance) {
	sources, destinations := from.Ranges(), to.Ranges()
	if len(sources) == 0 || len(destinations) == 0 {
		return nil
	}
	if len(ports) == 0 {
		return []Allowance{{From: sources, To: destinations}}
	}
	for _, port := range ports {
		allowance := Allowance{From: sources, To: destinations, Protocol: ptr.Deref(port.Protocol, corev1.ProtocolTCP)}
		switch {
		case port.Port == nil:
			all = append(all, allowance)
		case port.Port.Type == intstr.Int:
			allowance.FirstPort, allowance.LastPort = uint16(port.Port.IntVal), uint16(ptr.Deref(port.EndPort, port.Port.IntVal))
			all = append(all, allowance)
		default:
			// Each destination pod has its own number for the name.
			byNumber := c.namedPort(to, port.Port.StrVal, allowance.Protocol)
			for _, number := range slices.Sorted(maps.Keys(byNumber)) {
				allowance.To, allowance.FirstPort, allowance.LastPort = addressesOf(byNumber[number]).Ranges(), number, number
				all = append(all, allowance)
			}
		}
	}
	return all
}

func (c compiler) namedPort(among *netipx.IPSet, name string, protocol corev1.Protocol) map[uint16][]pod {
	byNumber := map[uint16][]pod{}
	for _, pods := range c.pods {
		for _, p := range pods {
			if !among.Contains(p.address) {
				continue
			}
			for _, port := range p.ports() {
				if port.Name == name && cmp.Or(port.Protocol, corev1.ProtocolTCP) == protocol && port.ContainerPort > 0 && port.ContainerPort <= math.MaxUint16 {
					byNumber[uint16(port.ContainerPort)] = append(byNumber[uint16(port.ContainerPort)], p)
				}
			}
		}
	}
	return byNumber
}

func (c compiler) peers(namespace string, peers []networkingv1.NetworkPolicyPeer) *netipx.IPSet {
	if len(peers) == 0 {
		return everything()
	}
	var all netipx.IPSetBuilder
	for _, peer := range peers {
		pods := cmp.Or(peer.PodSelector, &metav1.LabelSelector{})
		switch {
		case peer.IPBlock != nil:
			all.AddSet(addressesIn(peer.IPBlock))
		case peer.NamespaceSelector == nil:
			all.AddSet(addressesOf(c.selectPods(namespace, pods)))
		default:
			var found []pod
			selector := parseSelector(peer.NamespaceSelector)
			for _, other := range c.namespaces {
				if selector.Matches(labels.Set(other.Labels)) {
					found = append(found, c.selectPods(other.Name, pods)...)
				}
			}
			all.AddSet(addressesOf(found))
		}
	}
	return build(&all)
}

func (c compiler) selectPods(namespace string, by *metav1.LabelSelector) []pod {
	selector := parseSelector(by)
	return slices.DeleteFunc(slices.Clone(c.pods[namespace]), func(p pod) bool { return !selector.Matches(labels.Set(p.Labels)) })
}

func parseSelector(written *metav1.LabelSelector) labels.Selector {
	selector, err := metav1.LabelSelectorAsSelector(written)
	if err != nil {
		return labels.Nothing() // the apiserver admits no such selector
	}
	return selector
}
