//go:build linux

package kube

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"strconv"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/client-go/discovery"
	"k8s.io/client-go/metadata"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/pager"
)

// This file is for an apiserver with Launch.LowMemory, which must never be asked for a whole collection at once.

// SmallPages lowers the page size of lists to Limit. A client that asks for pages goes on until it has all of them.
type SmallPages struct {
	http.RoundTripper
	Limit int64
}

// RoundTrip implements http.RoundTripper.
func (p SmallPages) RoundTrip(r *http.Request) (*http.Response, error) {
	query := r.URL.Query()
	if asked, _ := strconv.ParseInt(query.Get("limit"), 10, 64); r.Method == http.MethodGet && asked > p.Limit {
		query.Set("limit", strconv.FormatInt(p.Limit, 10))
		r = r.Clone(r.Context())
		r.URL.RawQuery = query.Encode()
	}
	return p.RoundTripper.RoundTrip(r)
}

// EmptyDeleted deletes, a page at a time, the objects of each namespace and custom kind that is being deleted.
// Kubernetes' own controllers would have the apiserver read each collection whole. They finish the deletion later.
func (a *Access) EmptyDeleted(ctx context.Context, pageSize int64) error {
	client, err := metadata.NewForConfigAndClient(&rest.Config{Host: "https://" + a.Address, QPS: -1}, a.admin)
	if err != nil {
		return fmt.Errorf("make a client for the apiserver: %w", err)
	}
	each := func(kind schema.GroupVersionResource, namespace string, visit func(*metav1.PartialObjectMetadata) error) error {
		lister := pager.ListPager{PageSize: pageSize, PageFn: pages(client.Resource(kind).Namespace(namespace).List)}
		return lister.EachListItem(ctx, metav1.ListOptions{}, func(o runtime.Object) error { return visit(o.(*metav1.PartialObjectMetadata)) })
	}
	deleted := func(kind schema.GroupVersionResource) (map[string]bool, error) {
		names := map[string]bool{}
		return names, each(kind, "", func(o *metav1.PartialObjectMetadata) error {
			if o.DeletionTimestamp != nil {
				names[o.Name] = true
			}
			return nil
		})
	}
	empty := func(kind schema.GroupVersionResource, namespace string) error {
		return each(kind, namespace, func(o *metav1.PartialObjectMetadata) error {
			if o.DeletionTimestamp != nil {
				return nil
			}
			err := client.Resource(kind).Namespace(o.Namespace).Delete(ctx, o.Name, *metav1.NewPreconditionDeleteOptions(string(o.UID)))
			if apierrors.IsNotFound(err) {
				return nil
			}
			return err
		})
	}

	namespaces, errNamespaces := deleted(schema.GroupVersionResource{Version: "v1", Resource: "namespaces"})
	definitions, errDefinitions := deleted(schema.GroupVersionResource{Group: "apiextensions.k8s.io", Version: "v1", Resource: "customresourcedefinitions"})
	if err = errors.Join(errNamespaces, errDefinitions); err != nil || len(namespaces)+len(definitions) == 0 {
		return err
	}
	// A tenant's aggregated API may be away, which must not keep the other kinds from being emptied.
	lists, _ := a.client.Discovery().ServerPreferredResourcesWithContext(ctx)
	for _, list := range discovery.FilteredBy(discovery.SupportsAllVerbs{Verbs: []string{"list", "delete"}}, lists) {
		version, _ := schema.ParseGroupVersion(list.GroupVersion) // the apiserver wrote it
		for _, resource := range list.APIResources {
			kind := version.WithResource(resource.Name)
			if definitions[resource.Name+"."+version.Group] {
				err = errors.Join(err, empty(kind, ""))
				continue
			}
			for namespace := range namespaces {
				if resource.Namespaced {
					err = errors.Join(err, empty(kind, namespace))
				}
			}
		}
	}
	return err
}
