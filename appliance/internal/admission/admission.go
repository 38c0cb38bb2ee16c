//go:build linux

// Package admission decides whether a Cluster may be written, in all that its schema cannot say.
package admission

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"

	"k8s.io/apimachinery/pkg/api/equality"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apiserver/pkg/admission"
	"k8s.io/apiserver/pkg/authentication/user"
	"k8s.io/utils/ptr"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/appliance/config"
	"github.com/berth/berth/appliance/internal/citokens"
	"github.com/berth/berth/appliance/internal/oidc"
)

// Checker is safe for concurrent use.
type Checker struct {
	Config   func() *config.Config
	Versions func() api.KubernetesVersionList
}

// Admit is the control API's validating admission.
func (c Checker) Admit(ctx context.Context, a admission.Attributes) error {
	if a.GetResource().Resource != "clusters" || a.GetSubresource() != "" || a.GetObject() == nil {
		return nil
	}
	before, errBefore := typed(a.GetOldObject())
	after, errAfter := typed(a.GetObject())
	if err := errors.Join(errBefore, errAfter); err != nil {
		return apierrors.NewBadRequest(err.Error())
	}
	return c.Check(ctx, a.GetUserInfo(), before, after)
}

func typed(object runtime.Object) (*api.Cluster, error) {
	cluster := new(api.Cluster)
	if fields, ok := object.(runtime.Unstructured); ok {
		return cluster, runtime.DefaultUnstructuredConverter.FromUnstructured(fields.UnstructuredContent(), cluster)
	}
	return cluster, nil
}

// Check returns a status error unless someone may make the change. For a new cluster, before is empty, or has the spec of its original.
func (c Checker) Check(ctx context.Context, who user.Info, before, after *api.Cluster) error {
	if token, is := citokens.Of(who); is {
		if err := c.checkToken(token, before, after); err != nil {
			return apierrors.NewForbidden(schema.GroupResource{Group: api.Group, Resource: "clusters"}, after.Name, err)
		}
	}
	if equality.Semantic.DeepEqual(before.Spec, after.Spec) {
		return nil
	}
	err := cmp.Or(after.Spec.Limits.Check(), after.Spec.Features.Check(cmp.Or(before.Status.Version, after.Spec.Version, c.Config().Kubernetes.Version)))
	if settings := after.Spec.OIDC; err == nil && settings != nil && *settings != ptr.Deref(before.Spec.OIDC, api.OIDC{}) {
		var provider *oidc.Provider
		// A restore, which the daemon writes, must not depend on the provider.
		if provider, err = oidc.New(*settings); err == nil && who.GetName() != user.APIServerUser {
			err = provider.Discover(ctx)
		}
	}
	if err != nil {
		return apierrors.NewBadRequest(err.Error())
	}
	return nil
}

func (c Checker) checkToken(token citokens.Grant, before, after *api.Cluster) error {
	created, was, now := before.UID == "", before.Spec, after.Spec
	// A field that is not named here is the operator's.
	may := was
	may.Running, may.StartRequests, may.Version, may.PodWait, may.Vault = now.Running, now.StartRequests, now.Version, now.PodWait, now.Vault
	may.SleepAfter, may.SleepWorkloads, may.DeleteAfter, may.Features, may.Metrics = now.SleepAfter, now.SleepWorkloads, now.DeleteAfter, now.Features, now.Metrics
	may.PublishIssuer, may.Nodes.Min, may.Nodes.Local = now.PublishIssuer, now.Nodes.Min, now.Nodes.Local
	switch {
	case after.Namespace != api.OperatorNamespace || after.Labels[api.TokenLabel] != token.ID || !created && before.Labels[api.TokenLabel] != token.ID:
		return errors.New("a token manages only the clusters that it has made")
	case !maps.Equal(reserved(before.Labels), reserved(after.Labels)) || !maps.Equal(reserved(before.Annotations), reserved(after.Annotations)) ||
		!slices.Equal(before.Finalizers, after.Finalizers) || !equality.Semantic.DeepEqual(before.OwnerReferences, after.OwnerReferences):
		return fmt.Errorf("a token cannot change finalizers, owners, or the labels and annotations of %s", api.Group)
	case !equality.Semantic.DeepEqual(may, now):
		return errors.New("only the operator can set a cluster's owner, limits, OIDC provider, issuer or terms for renting nodes")
	case now.Nodes.Local > token.LocalNodes && (created || now.Nodes.Local > was.Nodes.Local):
		return fmt.Errorf("this token may give a cluster %d local nodes, since they make it root on the host: "+
			"pass --local-nodes %[1]d, or ask the operator for a token from `berth token create --local-nodes %d`", token.LocalNodes, now.Nodes.Local)
	case now.Nodes.Min > max(was.Nodes.Min, int32(c.Config().Nodes.Max)):
		return fmt.Errorf("a token's cluster may keep at most %d nodes here", c.Config().Nodes.Max)
	case now.Version != was.Version && now.Version != "" && !slices.ContainsFunc(c.Versions().Items, func(v api.KubernetesVersion) bool {
		return v.Source != api.VersionDownloadable && api.Matches(now.Version, v.Version)
	}):
		return fmt.Errorf("this host has not installed Kubernetes %s: choose another from `berth cluster versions`, or ask the operator", now.Version)
	}
	return nil
}

// reserved returns Berth's own labels or annotations, without the one that names a token.
func reserved(all map[string]string) map[string]string {
	own := maps.Clone(all)
	maps.DeleteFunc(own, func(key, _ string) bool { return !strings.HasPrefix(key, api.Group+"/") || key == api.TokenLabel })
	return own
}
