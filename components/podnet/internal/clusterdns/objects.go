package clusterdns

import (
	"context"
	"errors"
	"fmt"

	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	"k8s.io/client-go/informers"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/tools/cache"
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
