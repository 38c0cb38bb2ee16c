package routes

import (
	"cmp"
	"net/netip"
	"slices"
	"strings"

	core "k8s.io/api/core/v1"
	discovery "k8s.io/api/discovery/v1"
	networking "k8s.io/api/networking/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/utils/ptr"
)

// classAnnotation named an Ingress's class before there was a field for it. Many charts still set it.
const classAnnotation = "kubernetes.io/ingress.class"

// Facts are what a cluster says, as the functions below reduce it.
type Facts struct {
	Ingresses []*networking.Ingress
	// Classes are those that name Berth's controller.
	Classes  []Class
	Services []Service
	Slices   []Slice
	Secrets  map[SecretKey]Secret
	// Hosts has nil for each name outside the zone that the cluster was given, and for the others why not.
	Hosts map[string]error
}

// ReduceIngress keeps what a plan needs, with the class in its field. Of the annotations, it keeps those that ask for protection.
func ReduceIngress(in *networking.Ingress) (*networking.Ingress, bool) {
	class := cmp.Or(ptr.Deref(in.Spec.IngressClassName, ""), in.Annotations[classAnnotation])
	return &networking.Ingress{
		ObjectMeta: metav1.ObjectMeta{Namespace: in.Namespace, Name: in.Name, UID: in.UID, CreationTimestamp: in.CreationTimestamp, Annotations: protections(in.Annotations)},
		Spec:       networking.IngressSpec{IngressClassName: &class, DefaultBackend: in.Spec.DefaultBackend, Rules: in.Spec.Rules, TLS: in.Spec.TLS},
		Status:     in.Status,
	}, true
}

// Class is an IngressClass.
type Class struct {
	Name    string
	Default bool
}

// ReduceClass returns a function that keeps the classes of one controller.
func ReduceClass(controller string) func(*networking.IngressClass) (Class, bool) {
	return func(c *networking.IngressClass) (Class, bool) {
		return Class{c.Name, c.Annotations[networking.AnnotationIsDefaultIngressClass] == "true"}, c.Spec.Controller == controller
	}
}

// Service is one with its TCP ports.
type Service struct {
	Namespace, Name string
	External        bool
	// Protection is an annotation that asks Ingress controllers for some, or empty.
	Protection string
	// Ports maps the name of each to its number.
	Ports map[string]int32
	// HTTP2 names those that speak it, without TLS.
	HTTP2 []string
}

// ReduceService keeps every Service.
func ReduceService(in *core.Service) (Service, bool) {
	s := Service{Namespace: in.Namespace, Name: in.Name, External: in.Spec.Type == core.ServiceTypeExternalName, Ports: map[string]int32{}}
	for key := range protections(in.Annotations) {
		if serviceKeyPrefix.MatchString(key) {
			s.Protection = max(s.Protection, key)
		}
	}
	for _, port := range in.Spec.Ports {
		if cmp.Or(port.Protocol, core.ProtocolTCP) == core.ProtocolTCP {
			s.Ports[port.Name] = port.Port
		}
		if slices.Contains([]string{"kubernetes.io/h2c", "h2c", "grpc"}, strings.ToLower(ptr.Deref(port.AppProtocol, ""))) {
			s.HTTP2 = append(s.HTTP2, port.Name)
		}
	}
	return s, true
}

// Slice is the ready endpoints of an EndpointSlice.
type Slice struct {
	Namespace, Service string
	// Ports maps the name of a Service's port to the number that these endpoints have for it.
	Ports map[string]uint16
	Ready []netip.Addr
}

// ReduceSlice keeps a slice that has a ready IPv4 endpoint.
func ReduceSlice(in *discovery.EndpointSlice) (Slice, bool) {
	s := Slice{Namespace: in.Namespace, Service: in.Labels[discovery.LabelServiceName], Ports: map[string]uint16{}}
	for _, port := range in.Ports {
		if port.Port != nil && ptr.Deref(port.Protocol, core.ProtocolTCP) == core.ProtocolTCP {
			s.Ports[ptr.Deref(port.Name, "")] = uint16(*port.Port)
		}
	}
	s.Ready = ReadyAddresses(in)
	return s, len(s.Ready) > 0
}

// ReadyAddresses returns those of a slice's ready IPv4 endpoints.
func ReadyAddresses(in *discovery.EndpointSlice) (ready []netip.Addr) {
	for _, endpoint := range in.Endpoints {
		// Only the first address has a meaning.
		if len(endpoint.Addresses) > 0 && ptr.Deref(endpoint.Conditions.Ready, true) {
			if address, _ := netip.ParseAddr(endpoint.Addresses[0]); address.Is4() {
				ready = append(ready, address)
			}
		}
	}
	return ready
}
