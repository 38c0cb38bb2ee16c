//go:build linux

package service

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"net/http"
	"regexp"
	"slices"
	"strings"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/rest"

	"github.com/berth/berth/appliance/internal/tenant"
	"github.com/berth/berth/components/atproto/xrpc"
	"github.com/berth/berth/internal/refusal"
)

// readManifest returns what a manifest names, with the input's namespace if it has none.
func readManifest(in tenant.ApplyInput) (head metav1.PartialObjectMetadata, err error) {
	if json.Unmarshal(in.Manifest, &head) != nil {
		return head, xrpc.Invalid("manifest must be one Kubernetes object, as JSON")
	}
	versioned, _ := regexp.MatchString(`^([a-z0-9][-a-z0-9.]{0,252}/)?[a-z0-9][-a-z0-9]{0,62}$`, head.APIVersion)
	switch {
	case !versioned || head.Kind == "":
		return head, xrpc.Invalid("the manifest needs an apiVersion, such as apps/v1, and a kind")
	case head.Kind == "List" || head.Name == "" && strings.HasSuffix(head.Kind, "List"):
		return head, xrpc.Invalid("a List is not supported: apply its items one by one")
	case head.Name == "" || head.GenerateName != "":
		return head, xrpc.Invalid("the manifest needs a metadata.name, and no generateName")
	case in.Name != "" && in.Name != head.Name:
		return head, xrpc.Invalid("name is %.253q and the manifest's is %.253q: make them agree", in.Name, head.Name)
	case in.Namespace != "" && head.Namespace != "" && in.Namespace != head.Namespace:
		return head, xrpc.Invalid("namespace is %.63q and the manifest's is %.63q: make them agree", in.Namespace, head.Namespace)
	}
	head.Namespace = cmp.Or(head.Namespace, in.Namespace)
	return head, checkSegments(head.Name, head.Namespace)
}

func checkSegments(names ...string) error {
	for _, name := range names {
		if faults := rest.IsValidPathSegmentName(name); len(faults) > 0 {
			return xrpc.Invalid("the name %.253q %s", name, faults[0])
		}
	}
	return nil
}

// Apply applies one object on the server's side, as the cluster's owner.
func (s *Service) Apply(ctx context.Context, caller Caller, in tenant.ApplyInput) (tenant.Applied, error) {
	head, err := readManifest(in)
	if err != nil {
		return tenant.Applied{}, err
	}
	owner, err := s.asOwner(ctx, caller, in.Cluster)
	if err != nil {
		return tenant.Applied{}, err
	}
	apiserver, base := owner.Discovery().RESTClient(), "/api/"+head.APIVersion
	if strings.Contains(head.APIVersion, "/") {
		base = "/apis/" + head.APIVersion
	}
	var served metav1.APIResourceList
	if err := apiserver.Get().AbsPath(base).Do(ctx).Into(&served); err != nil && !apierrors.IsNotFound(err) {
		return tenant.Applied{}, relay(err)
	}
	at := slices.IndexFunc(served.APIResources, func(r metav1.APIResource) bool { return r.Kind == head.Kind && !strings.Contains(r.Name, "/") })
	if at < 0 {
		return tenant.Applied{}, refusal.Named(http.StatusBadRequest, "KindNotFound", "the cluster serves no kind %.63q in %s", head.Kind, head.APIVersion)
	}
	resource := served.APIResources[at]
	if !resource.Namespaced && head.Namespace != "" {
		return tenant.Applied{}, xrpc.Invalid("a %s is in no namespace: leave that out", head.Kind)
	}
	request := apiserver.Patch(types.ApplyPatchType).AbsPath(base).NamespaceIfScoped(cmp.Or(head.Namespace, metav1.NamespaceDefault), resource.Namespaced).
		Resource(resource.Name).Name(head.Name).Body([]byte(in.Manifest)).SetHeader("Accept", "application/json").
		Param("fieldManager", cmp.Or(in.FieldManager, "socialweb-computer")).Param("force", fmt.Sprint(in.Force))
	if in.DryRun {
		request.Param("dryRun", metav1.DryRunAll)
	}
	result := request.Do(ctx)
	if err := result.Error(); apierrors.IsConflict(err) {
		return tenant.Applied{}, refusal.Named(http.StatusConflict, "ApplyConflict", "%.4000s; force takes the fields over", err)
	} else if err != nil {
		return tenant.Applied{}, relay(err)
	}
	object, _ := result.Raw()
	if err := json.Unmarshal(object, &head); err != nil {
		return tenant.Applied{}, fmt.Errorf("read the applied object: %w", err)
	}
	return tenant.Applied{
		APIVersion: head.APIVersion, Kind: head.Kind, Namespace: head.Namespace, Name: head.Name, UID: string(head.UID),
		ResourceVersion: head.ResourceVersion, Generation: head.Generation, DryRun: in.DryRun, Object: object,
	}, nil
}
