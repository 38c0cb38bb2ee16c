//go:build linux

package kube

import (
	"context"
	"encoding/json"
	"fmt"
	"slices"
	"strings"

	"golang.org/x/sync/errgroup"
	core "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/version"
	"k8s.io/client-go/discovery"
	"k8s.io/client-go/tools/pager"
)

// This file has the questions that an upgrade asks of a cluster.

// maxWarmed bounds the kinds that are warmed, since a tenant can define any number.
const maxWarmed = 512

// HoldsDefaults reports whether a store key is among those where an apiserver puts its default objects. A new version
// brings new ones, and exits or stays unready if it cannot write them.
func HoldsDefaults(key string) bool {
	return slices.ContainsFunc([]string{
		"clusterroles/", "clusterrolebindings/", "roles/kube-", "rolebindings/kube-", "configmaps/kube-system/", "namespaces/kube-",
		"flowschemas/", "prioritylevelconfigurations/", "priorityclasses/", "apiregistration.k8s.io/", "servicecidrs/", "ipaddresses/", "ranges/",
	}, func(prefix string) bool { return strings.HasPrefix(key, "/registry/"+prefix) })
}

// StrayEndpoint returns an address other than the front's at which pods look for the apiserver, or "".
func (a *Access) StrayEndpoint(ctx context.Context) (string, error) {
	found, err := a.client.DiscoveryV1().EndpointSlices("default").List(ctx, metav1.ListOptions{LabelSelector: "kubernetes.io/service-name=kubernetes", Limit: 16})
	if err != nil {
		return "", fmt.Errorf("read the apiserver's endpoints: %w", err)
	}
	for _, slice := range found.Items {
		for _, endpoint := range slice.Endpoints {
			if at := slices.IndexFunc(endpoint.Addresses, func(address string) bool { return address != AdvertiseAddress }); at >= 0 {
				return fmt.Sprintf("%s in the EndpointSlice default/%s", endpoint.Addresses[at], slice.Name), nil
			}
		}
	}
	return "", nil
}

// EachKubelet calls visit with each node's name and version.
func (a *Access) EachKubelet(ctx context.Context, visit func(node, version string)) error {
	lister := pager.ListPager{PageSize: 50, PageFn: pages(a.client.CoreV1().Nodes().List)}
	err := lister.EachListItem(ctx, metav1.ListOptions{}, func(object runtime.Object) error {
		node := object.(*core.Node)
		visit(node.Name, node.Status.NodeInfo.KubeletVersion)
		return nil
	})
	if err != nil {
		return fmt.Errorf("read the nodes' versions: %w", err)
	}
	return nil
}

// RunningPod names one that runs outside kube-system, or returns "".
func (a *Access) RunningPod(ctx context.Context) (string, error) {
	found, err := a.client.CoreV1().Pods("").List(ctx, metav1.ListOptions{FieldSelector: "status.phase=Running,metadata.namespace!=kube-system", Limit: 1})
	if err != nil {
		return "", fmt.Errorf("look for running pods: %w", err)
	} else if len(found.Items) == 0 {
		return "", nil
	}
	return found.Items[0].Namespace + "/" + found.Items[0].Name, nil
}

// CheckVersion returns nil if the apiserver is the version that it was started as.
func (a *Access) CheckVersion(ctx context.Context, want string) error {
	var info version.Info
	text, err := a.client.Discovery().RESTClient().Get().AbsPath("/version").DoRaw(ctx)
	if err == nil {
		err = json.Unmarshal(text, &info)
	}
	if err != nil {
		return fmt.Errorf("ask kube-apiserver for its version: %w", err)
	}
	if got := PlainVersion(info.GitVersion); got != want {
		return fmt.Errorf("the programs of Kubernetes %s report version %.32s: check kubernetes.paths", want, got)
	}
	return nil
}

// PlainVersion returns the three numbers of a version as a program reports it.
func PlainVersion(reported string) string {
	plain := strings.TrimPrefix(reported, "v")
	if at := strings.IndexAny(plain, "-+"); at >= 0 {
		return plain[:at]
	}
	return plain
}

// Warm has an apiserver fill its cache of each kind, which for a custom one it otherwise does while it turns the first client away.
// A kind that cannot be read stays cold.
func (a *Access) Warm(ctx context.Context) {
	lists, _ := a.client.Discovery().ServerPreferredResourcesWithContext(ctx)
	kinds, _ := discovery.GroupVersionResources(discovery.FilteredBy(discovery.SupportsAllVerbs{Verbs: []string{"list", "watch"}}, lists))
	var reads errgroup.Group
	reads.SetLimit(8)
	warmed := 0
	for kind := range kinds {
		if warmed++; warmed <= maxWarmed {
			reads.Go(func() error { return a.warm(ctx, kind) })
		}
	}
	_ = reads.Wait()
}

// warm asks for what only the cache can give, and matches nothing. It reads no answer, since a tenant's own server may give it.
func (a *Access) warm(ctx context.Context, kind schema.GroupVersionResource) error {
	root := "/apis"
	if kind.Group == "" {
		root = "/api"
	}
	answer, err := a.client.Discovery().RESTClient().Get().AbsPath(root, kind.Group, kind.Version, kind.Resource).
		Param("resourceVersion", "0").Param("labelSelector", "socialweb.computer/none").Stream(ctx)
	if err != nil {
		return err
	}
	return answer.Close()
}
