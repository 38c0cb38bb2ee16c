//go:build linux

// Package credentials issues and revokes the kubeconfigs of clusters' owners.
//
// Each change is written to the records first, and then to the cluster's API proxy, so none waits for a reconcile.
package credentials

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	"golang.org/x/sync/errgroup"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/appliance/internal/apiproxy"
	"github.com/berth/berth/appliance/internal/controlplane/registry"
	"github.com/berth/berth/appliance/internal/ha"
	"github.com/berth/berth/appliance/internal/records"
)

// changeTimeout bounds a change that is finished even if its caller leaves.
const changeTimeout = time.Minute

// Records is what the service needs of package records.
type Records interface {
	AddCredential(ctx context.Context, instance string, c api.Credential) error
	Credentials(ctx context.Context, instance string) ([]api.Credential, error)
	Revoke(ctx context.Context, instance, serial string) (api.Credential, error)
	Deny(ctx context.Context, subject string) error
	Denied(ctx context.Context, subject string) (bool, error)
}

// Service is safe for concurrent use.
type Service struct {
	// Objects reads without a cache.
	Objects, Cache client.Reader
	Records        Records
	Registry       *registry.Registry
	Endpoints      *apiproxy.Endpoints
	Placement      *ha.Placement
}

// Load has an instance's proxy admit exactly the kubeconfigs that its records call valid.
func (s *Service) Load(ctx context.Context, entry *registry.Entry) error {
	return entry.Endpoint.Proxy.Reload(func() ([]string, error) { return s.unrevoked(ctx, entry.Instance.ID) })
}

func (s *Service) unrevoked(ctx context.Context, instance string) (serials []string, err error) {
	all, err := s.Records.Credentials(ctx, instance)
	for _, credential := range all {
		if !credential.Revoked {
			serials = append(serials, credential.Serial)
		}
	}
	return serials, err
}

// Revoke ends a kubeconfig and its open requests.
func (s *Service) Revoke(ctx context.Context, cluster *api.Cluster, serial string) (api.Credential, error) {
	// A record that says revoked must not be left with a proxy that was never told.
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), changeTimeout)
	defer cancel()
	revoked, err := s.Records.Revoke(ctx, cluster.Status.Instance, serial)
	if errors.Is(err, records.ErrNoCredential) {
		return revoked, err
	}
	return revoked, cmp.Or(err, s.revokeAtProxy(ctx, cluster, serial))
}

// RevokeAll ends every kubeconfig of a cluster.
func (s *Service) RevokeAll(ctx context.Context, cluster *api.Cluster) error {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), changeTimeout)
	defer cancel()
	serials, err := s.unrevoked(ctx, cluster.Status.Instance)
	for _, serial := range serials {
		_, errRevoke := s.Records.Revoke(ctx, cluster.Status.Instance, serial)
		err = cmp.Or(err, errRevoke)
	}
	// The holder is told even if none were left, since this may repeat a call that it did not confirm.
	return cmp.Or(err, s.revokeAtProxy(ctx, cluster, serials...))
}

// revokeAtProxy can skip an instance that is not registered yet, since that loads the records before it listens.
func (s *Service) revokeAtProxy(ctx context.Context, cluster *api.Cluster, serials ...string) error {
	if entry := s.Registry.Get(cluster.Status.Instance); entry != nil {
		entry.Endpoint.Proxy.Revoke(serials...)
	}
	return s.Placement.Reload(ctx, cluster)
}

// Deny revokes an account for good: the record first, and then the proxy of each of its clusters. Their reconciles do the rest.
func (s *Service) Deny(ctx context.Context, account string) error {
	if err := s.Records.Deny(ctx, account); err != nil {
		return err
	}
	// An instance that is registered later reads the record before it listens.
	for _, entry := range s.Registry.All() {
		if entry.Account == account {
			entry.Endpoint.Proxy.Deny()
			entry.Enqueue()
		}
	}
	var clusters api.ClusterList
	if err := s.Cache.List(context.WithoutCancel(ctx), &clusters, client.UnsafeDisableDeepCopy); err != nil {
		return fmt.Errorf("list the clusters: %w", err)
	}
	var holders errgroup.Group
	for _, cluster := range clusters.Items {
		if cluster.Spec.Account == account {
			holders.Go(func() error { return s.Placement.Reload(ctx, &cluster) })
		}
	}
	return holders.Wait()
}

// OwnerRevoked reports whether a cluster's account was denied.
func (s *Service) OwnerRevoked(ctx context.Context, cluster *api.Cluster) (bool, error) {
	if cluster.Spec.Account == "" {
		return false, nil
	}
	return s.Records.Denied(ctx, cluster.Spec.Account)
}
