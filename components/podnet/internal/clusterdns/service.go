package clusterdns

import (
	"cmp"
	"net/netip"
	"strings"

	"github.com/miekg/dns"
	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	"k8s.io/utils/ptr"
)

func serviceName(s *corev1.Service) string { return s.Name + "." + s.Namespace + ".svc." + origin }

func isHeadless(s *corev1.Service) bool { return s.Spec.ClusterIP == corev1.ClusterIPNone }

func clusterIPs(s *corev1.Service) (addresses []netip.Addr) {
	for _, text := range s.Spec.ClusterIPs {
		if address, err := netip.ParseAddr(text); err == nil {
			addresses = append(addresses, address)
		}
	}
	return addresses
}

type endpoint struct {
	// label is the pod's hostname if its subdomain is the Service, and else made from the address.
	label   string
	address netip.Addr
}

// readyEndpoints includes those of a Service with publishNotReadyAddresses, which Kubernetes marks as ready.
func readyEndpoints(slice *discoveryv1.EndpointSlice) (ready []endpoint) {
	for _, e := range slice.Endpoints {
		for _, text := range e.Addresses {
			if address, err := netip.ParseAddr(text); err == nil && ptr.Deref(e.Conditions.Ready, true) {
				dashed := strings.ReplaceAll(strings.ReplaceAll(text, ".", "-"), ":", "-")
				ready = append(ready, endpoint{label: cmp.Or(ptr.Deref(e.Hostname, ""), dashed), address: address})
			}
		}
	}
	return ready
}

func portsOf(slice *discoveryv1.EndpointSlice) (ports []corev1.ServicePort) {
	for _, p := range slice.Ports {
		if p.Port != nil {
			ports = append(ports, corev1.ServicePort{Name: ptr.Deref(p.Name, ""), Protocol: ptr.Deref(p.Protocol, corev1.ProtocolTCP), Port: *p.Port})
		}
	}
	return ports
}

func reverseName(address netip.Addr) string {
	name, _ := dns.ReverseAddr(address.WithZone("").String()) // the address is valid
	return name
}

func reverseNames(addresses []netip.Addr) (names []string) {
	for _, address := range addresses {
		names = append(names, reverseName(address))
	}
	return names
}
