package manifests

import (
	"context"
	"errors"
	"fmt"
	"net/http"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/client-go/dynamic"
	"k8s.io/client-go/rest"
	"sigs.k8s.io/controller-runtime/pkg/client/apiutil"
)

// ErrRefused marks an object that the cluster will not take, however often it is asked.
var ErrRefused = errors.New("the cluster refuses")

// Apply applies objects on the server's side, in their order, and returns those that are left after the first failure.
func Apply(ctx context.Context, host string, transport http.RoundTripper, objects []*unstructured.Unstructured) (left []*unstructured.Unstructured, err error) {
	cfg, client := &rest.Config{Host: host, QPS: -1, UserAgent: "berth", WarningHandler: rest.NoWarnings{}}, &http.Client{Transport: withContext{ctx, transport}}
	mapper, errMapper := apiutil.NewDynamicRESTMapper(cfg, client)
	resources, errClient := dynamic.NewForConfigAndClient(cfg, client)
	if err := errors.Join(errMapper, errClient); err != nil {
		return objects, fmt.Errorf("make a client for the apiserver: %w", err)
	}
	for i, object := range objects {
		switch err := apply(ctx, mapper, resources, object); {
		case apierrors.IsInvalid(err) || apierrors.IsBadRequest(err) || apierrors.IsRequestEntityTooLargeError(err):
			return objects[i:], fmt.Errorf("%w %s: %w", ErrRefused, nameOf(object), err)
		case err != nil:
			return objects[i:], fmt.Errorf("apply %s: %w", nameOf(object), err)
		}
	}
	return nil, nil
}

func apply(ctx context.Context, mapper meta.RESTMapper, resources dynamic.Interface, object *unstructured.Unstructured) error {
	kind := object.GroupVersionKind()
	mapping, err := mapper.RESTMapping(kind.GroupKind(), kind.Version)
	if err != nil {
		return err
	}
	if mapping.Scope.Name() != meta.RESTScopeNameNamespace {
		object.SetNamespace("")
	} else if object.GetNamespace() == "" {
		object.SetNamespace(metav1.NamespaceDefault)
	}
	// What `kubectl get` printed has these, which belong to another cluster.
	object.SetResourceVersion("")
	object.SetUID("")
	object.SetManagedFields(nil)
	// Under kubectl's name, a later `kubectl apply` of the same files has no conflict.
	_, err = resources.Resource(mapping.Resource).Namespace(object.GetNamespace()).Apply(ctx, object.GetName(), object, metav1.ApplyOptions{FieldManager: "kubectl", Force: true})
	return err
}

// withContext bounds the mapper's requests, which have none of their own.
type withContext struct {
	ctx context.Context
	http.RoundTripper
}

func (w withContext) RoundTrip(r *http.Request) (*http.Response, error) {
	return w.RoundTripper.RoundTrip(r.WithContext(w.ctx))
}
