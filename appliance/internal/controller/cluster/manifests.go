//go:build linux

package cluster

import (
	"context"
	"errors"
	"fmt"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/client-go/transport"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/appliance/internal/lifecycle"
	"github.com/berth/berth/appliance/internal/manifests"
	"github.com/berth/berth/components/kube"
	"github.com/berth/berth/components/vault"
)

const (
	applyTimeout = 25 * time.Second
	// applyPatience is how long an object may keep failing, as while the pod of its webhook starts.
	applyPatience = 5 * time.Minute
)

// An applier applies the manifests that a new cluster begins with, once.
type applier struct {
	// left is nil until they have been read.
	left         []*unstructured.Unstructured
	failingSince time.Time
}

// noteManifests says in the status that some are waiting. A refusal stands until the spec changes, as at `berth cluster start`.
func noteManifests(s *scope) {
	now := s.cluster.Condition(api.ConditionManifestsApplied)
	retry := now.Reason == api.ReasonManifestRefused && now.ObservedGeneration != s.cluster.Generation
	if s.cluster.Annotations[api.ManifestsAnnotation] != "" && (now.Type == "" || retry) {
		s.hosted.manifests = applier{}
		s.status.set(api.ConditionManifestsApplied, false, api.ReasonApplying, "applying its manifests")
	}
}

func applying(c *api.Cluster) bool {
	return c.Condition(api.ConditionManifestsApplied).Reason == api.ReasonApplying
}

func (a *applier) reconcile(ctx context.Context, s *scope) error {
	if !applying(s.cluster) || s.ownerRevoked {
		return nil
	}
	before := len(a.left)
	err := a.apply(ctx, s)
	if len(a.left) != before || a.failingSince.IsZero() {
		a.failingSince = time.Now()
	}
	switch {
	case err == nil:
		s.status.set(api.ConditionManifestsApplied, true, api.ReasonApplied, "")
		if err := s.save(ctx); err != nil {
			return err
		}
		return forgetManifests(ctx, s)
	case errors.Is(err, manifests.ErrRefused) || time.Since(a.failingSince) > applyPatience:
		s.status.set(api.ConditionManifestsApplied, false, api.ReasonManifestRefused,
			lifecycle.Truncate(fmt.Sprintf("%d of its manifests are not applied: %v", len(a.left), err)))
	default:
		s.status.set(api.ConditionManifestsApplied, false, api.ReasonApplying, lifecycle.Truncate(err.Error()))
		s.status.requeue(time.Second)
	}
	return nil
}

func (a *applier) apply(ctx context.Context, s *scope) (err error) {
	ctx, cancel := context.WithTimeout(ctx, applyTimeout)
	defer cancel()
	if a.left == nil {
		text, err := s.options.Host.Vault.Get(ctx, manifests.VaultPath(s.cluster.Annotations[api.ManifestsAnnotation]))
		// The annotation may have been copied from a cluster that has had them.
		if errors.Is(err, vault.ErrNotFound) {
			return fmt.Errorf("%w manifests that are not stored: apply them with kubectl", manifests.ErrRefused)
		} else if err != nil {
			return err
		}
		if a.left, err = manifests.Parse(string(text)); err != nil {
			return err
		}
	}
	access := s.instance.State().API.Transports()
	asOwner := transport.NewAuthProxyRoundTripper(s.cluster.Subject(), "", []string{kube.OwnersGroup}, nil, access.Trusted)
	a.left, err = manifests.Apply(ctx, "https://"+access.Address, asOwner, a.left)
	return err
}

// forgetManifests removes them from the vault. It can be repeated.
func forgetManifests(ctx context.Context, s *scope) error {
	if !metav1.HasAnnotation(s.cluster.ObjectMeta, api.ManifestsAnnotation) {
		return nil
	}
	return s.options.Host.Vault.Delete(ctx, manifests.VaultPath(s.cluster.Annotations[api.ManifestsAnnotation]))
}
