//go:build linux

package service

import (
	"context"
	"fmt"
	"net/http"

	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/appliance/internal/tenant"
	"github.com/berth/berth/components/atproto/xrpc"
	"github.com/berth/berth/internal/refusal"
)

// CreateCluster makes a cluster unless it exists, and has it run.
func (s *Service) CreateCluster(ctx context.Context, caller Caller, in tenant.CreateInput) (tenant.Phase, error) {
	set, err := s.settings(in)
	if err == nil {
		err = s.CheckDeny(ctx, caller.DID)
	}
	if err != nil {
		return tenant.Phase{}, err
	}
	start := func(c *api.Cluster) error {
		if err := set(c); err != nil {
			return err
		}
		return s.start(ctx, c)
	}
	c, err := s.change(ctx, caller, in.Name, start)
	if isNotFound(err) {
		c, err = s.create(ctx, caller, in.Name, start)
	}
	return phaseOutput(c, err)
}

// start edits a cluster so that it runs, and gives one that has given up a new time to start.
func (s *Service) start(ctx context.Context, c *api.Cluster) error {
	switch phase := phaseOf(c); {
	case phase == api.PhaseDraining:
		return draining(c.Name)
	case phase != api.PhaseUnavailable:
		return nil
	case c.IsRunning():
		c.Spec.StartRequests++
	}
	c.Spec.Running = new(true)
	return s.roomToStart(ctx)
}

// ControlPlaneUp starts a cluster.
func (s *Service) ControlPlaneUp(ctx context.Context, caller Caller, in tenant.Named) (tenant.Phase, error) {
	if err := s.CheckDeny(ctx, caller.DID); err != nil {
		return tenant.Phase{}, err
	}
	return phaseOutput(s.change(ctx, caller, in.Name, func(c *api.Cluster) error {
		if phaseOf(c) == api.PhaseInitializing {
			return initializing(c.Name)
		}
		return s.start(ctx, c)
	}))
}

// ControlPlaneDown stops a cluster and keeps its objects.
func (s *Service) ControlPlaneDown(ctx context.Context, caller Caller, in tenant.StopInput) (tenant.Phase, error) {
	if in.DeleteVolumes {
		if err := s.releaseVolumes(ctx, caller, in.Name); err != nil {
			return tenant.Phase{}, err
		}
	}
	return phaseOutput(s.change(ctx, caller, in.Name, func(c *api.Cluster) error {
		if c.DeletionTimestamp == nil {
			c.Spec.Running = new(false)
		}
		return nil
	}))
}

// releaseVolumes releases the rented nodes that a stop would keep for their volumes.
func (s *Service) releaseVolumes(ctx context.Context, caller Caller, name string) error {
	c, err := s.find(ctx, caller, name)
	if err != nil {
		return err
	}
	var claims api.NodeClaimList
	if err := s.Objects.List(ctx, &claims, client.InNamespace(c.Namespace), client.MatchingFields{"spec.clusterRef.name": c.Name}); err != nil {
		return fmt.Errorf("list the nodes of cluster %s: %w", c.Name, err)
	}
	for _, claim := range claims.Items {
		if !claim.HoldsVolumes() || claim.Status.Instance != c.Status.Instance {
			continue
		}
		if err := s.Objects.Delete(ctx, &claim, client.Preconditions{UID: &claim.UID}); client.IgnoreNotFound(err) != nil {
			return fmt.Errorf("release node %s: %w", claim.Name, err)
		}
	}
	return nil
}

// DeleteCluster revokes a cluster's kubeconfigs and begins its teardown.
func (s *Service) DeleteCluster(ctx context.Context, caller Caller, in tenant.Named) (tenant.Phase, error) {
	c, err := s.find(ctx, caller, in.Name)
	if err == nil {
		err = s.Clusters.RevokeAll(ctx, c)
	}
	if err != nil {
		return tenant.Phase{}, err
	}
	if err := s.Objects.Delete(ctx, c, client.Preconditions{UID: &c.UID}); client.IgnoreNotFound(err) != nil {
		return tenant.Phase{}, fmt.Errorf("delete cluster %s: %w", c.Name, err)
	}
	return tenant.Phase{Phase: string(api.PhaseDraining)}, nil
}

// DeleteVolume destroys a volume that is kept without a PersistentVolume, and so frees its share of the quota.
func (s *Service) DeleteVolume(ctx context.Context, caller Caller, in tenant.VolumeInput) (none struct{}, err error) {
	if err := s.CheckDeny(ctx, caller.DID); err != nil {
		return none, err
	}
	c, err := s.find(ctx, caller, in.Cluster)
	if err != nil {
		return none, err
	}
	err = s.Clusters.DeleteVolume(ctx, c, in.Name)
	switch refused := refusal.As(err); {
	case refused == nil:
		return none, err
	case refused.Status == http.StatusNotFound:
		return none, refusal.Named(refused.Status, "VolumeNotFound", "%v", err)
	}
	return none, refusal.Named(http.StatusConflict, "VolumeInUse", "%v", err)
}

// ListClusters returns the caller's.
func (s *Service) ListClusters(ctx context.Context, caller Caller, _ struct{}) (tenant.Clusters, error) {
	found, err := s.list(ctx, caller)
	out := tenant.Clusters{Clusters: make([]tenant.Cluster, len(found))}
	for i := range found {
		out.Clusters[i] = showCluster(&found[i])
	}
	return out, err
}

// SetPublishInfra says whether a cluster's nodes are mirrored to its owner's repo.
func (s *Service) SetPublishInfra(ctx context.Context, caller Caller, in tenant.PublishInput) (tenant.Published, error) {
	switch err := s.CheckDeny(ctx, caller.DID); {
	case err != nil:
		return tenant.Published{}, err
	case in.Publish == nil:
		return tenant.Published{}, xrpc.Invalid("give publish as true or false")
	case caller.scoped():
		return tenant.Published{}, xrpc.Forbidden("a token cannot write to its account's repo: sign in")
	}
	phase, err := phaseOutput(s.change(ctx, caller, in.Name, func(c *api.Cluster) error {
		if c.DeletionTimestamp != nil {
			return draining(c.Name)
		}
		if *in.Publish && c.Spec.Gateway.Name == "" {
			return xrpc.Forbidden("cluster %s was made by the operator, and no gateway publishes it", c.Name)
		}
		c.Spec.PublishInfra = *in.Publish
		return nil
	}))
	return tenant.Published{Phase: phase.Phase, PublishInfra: *in.Publish}, err
}
