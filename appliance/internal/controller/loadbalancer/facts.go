//go:build linux

package loadbalancer

import (
	"cmp"
	"fmt"
	"maps"
	"net/netip"
	"regexp"
	"slices"
	"strings"
	"time"

	core "k8s.io/api/core/v1"
	discovery "k8s.io/api/discovery/v1"
	"k8s.io/utils/ptr"

	"github.com/berth/berth/appliance/internal/controller/ingress/routes"
)

// A service is one of type LoadBalancer that names no other controller.
type service struct {
	core.ObjectReference
	created time.Time
	ports   []core.ServicePort
	// sources is nil if anyone may connect.
	sources []netip.Prefix
	// refusal says why it is not served at all.
	refusal string
	status  []core.LoadBalancerIngress
}

func (s service) key() string { return s.Namespace + "/" + s.Name }

// asksPrivacy matches the annotations by which clouds are asked for an address that the internet cannot reach.
var asksPrivacy = regexp.MustCompile(`(?i)^[^=]*(internal[^=/]*=|(scheme|type)=(internal|intranet|private)$)`)

func reduceService(in *core.Service) (service, bool) {
	s := service{
		ObjectReference: core.ObjectReference{APIVersion: "v1", Kind: "Service", Namespace: in.Namespace, Name: in.Name, UID: in.UID},
		created:         in.CreationTimestamp.Time, ports: in.Spec.Ports, status: in.Status.LoadBalancer.Ingress,
	}
	var err error
	if s.sources, err = routes.ParseRanges(cmp.Or(strings.Join(in.Spec.LoadBalancerSourceRanges, ","), in.Annotations[core.AnnotationLoadBalancerSourceRangesKey])); err != nil {
		s.refusal = err.Error()
	}
	for _, key := range slices.Sorted(maps.Keys(in.Annotations)) {
		if value := in.Annotations[key]; s.sources == nil && value != "false" && strings.Contains(key, "balancer") && asksPrivacy.MatchString(key+"="+value) {
			s.refusal = fmt.Sprintf("it asks for a private address with %s, and the appliance has only one: set loadBalancerSourceRanges", key)
		}
	}
	return s, in.Spec.Type == core.ServiceTypeLoadBalancer && in.Spec.LoadBalancerClass == nil && in.DeletionTimestamp == nil
}

// A slice is the ready endpoints of an EndpointSlice.
type slice struct {
	service string
	// ports maps the name of a Service's port to the number that these endpoints have for it.
	ports map[string]uint16
	ready []netip.Addr
}

func reduceSlice(in *discovery.EndpointSlice) (slice, bool) {
	s := slice{service: in.Namespace + "/" + in.Labels[discovery.LabelServiceName], ports: map[string]uint16{}, ready: routes.ReadyAddresses(in)}
	for _, port := range in.Ports {
		if port.Port != nil {
			s.ports[ptr.Deref(port.Name, "")] = uint16(*port.Port)
		}
	}
	return s, len(s.ready) > 0
}

func podsOf(all []slice, service, port string) (pods []netip.AddrPort) {
	for _, s := range all {
		if number, has := s.ports[port]; has && s.service == service {
			for _, address := range s.ready {
				pods = append(pods, netip.AddrPortFrom(address, number))
			}
		}
	}
	return pods
}
