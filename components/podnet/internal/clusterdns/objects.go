package clusterdns

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/netip"
	"strings"

	"github.com/miekg/dns"
	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	"k8s.io/client-go/informers"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/tools/cache"
	"k8s.io/utils/ptr"
)

const (
	byReverseName = "reverse"
	byService     = "service"
)

// objects are the cluster's, as last seen. They outlast the apiserver's absence.
type objects struct{ namespaces, services, slices cache.Indexer }

func watch(ctx context.Context, client kubernetes.Interface) (objects, error) {
	watches := informers.NewSharedInformerFactory(client, 0)
	o := objects{
		namespaces: watches.Core().V1().Namespaces().Informer().GetIndexer(),
		services:   watches.Core().V1().Services().Informer().GetIndexer(),
		slices:     watches.Discovery().V1().EndpointSlices().Informer().GetIndexer(),
	}
	err := errors.Join(
		o.services.AddIndexers(cache.Indexers{byReverseName: index(func(s *corev1.Service) []string { return reverseNames(clusterIPs(s)) })}),
		o.slices.AddIndexers(cache.Indexers{
			byService: index(func(s *discoveryv1.EndpointSlice) []string { return []string{serviceKey(s)} }),
			byReverseName: index(func(s *discoveryv1.EndpointSlice) (names []string) {
				for _, e := range readyEndpoints(s) {
					names = append(names, reverseName(e.address))
				}
				return names
			}),
		}))
	if err != nil {
		return objects{}, fmt.Errorf("index the cluster's Services: %w", err)
	}
	watches.Start(ctx.Done())
	for _, synced := range watches.WaitForCacheSync(ctx.Done()) {
		if !synced {
			return objects{}, fmt.Errorf("read namespaces, Services and EndpointSlices from the apiserver: %w", context.Cause(ctx))
		}
	}
	return o, nil
}

func index[T any](keys func(T) []string) cache.IndexFunc {
	return func(object any) ([]string, error) { return keys(object.(T)), nil }
}

func serviceKey(slice *discoveryv1.EndpointSlice) string {
	return slice.Namespace + "/" + slice.Labels[discoveryv1.LabelServiceName]
}

func get[T any](store cache.Indexer, key string) (object T, found bool) {
	stored, _, _ := store.GetByKey(key) // a cache never fails
	object, found = stored.(T)
	return object, found
}

func find[T any](store cache.Indexer, index, key string) (found []T) {
	stored, _ := store.ByIndex(index, key) // it fails only for an unknown index
	for _, object := range stored {
		found = append(found, object.(T))
	}
	return found
}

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
