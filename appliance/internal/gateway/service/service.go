//go:build linux

// Package service is what a gateway does for a caller who has proved who they are, whichever way they came in.
//
// An error that is a refusal is for the caller to see. Any other means that something could not be read or
// written, and so that nothing is known.
package service

import (
	"context"
	"fmt"
	"net/http"
	"slices"
	"sync"

	"k8s.io/apimachinery/pkg/api/equality"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/rest"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/appliance/config"
	"github.com/berth/berth/appliance/internal/gateway/accounts"
	"github.com/berth/berth/appliance/internal/records"
	"github.com/berth/berth/appliance/internal/tenant"
	"github.com/berth/berth/components/atproto"
	"github.com/berth/berth/components/atproto/xrpc"
	"github.com/berth/berth/internal/refusal"
)

// Clusters is all that a gateway does to a cluster, apart from writing its object.
type Clusters interface {
	Issue(ctx context.Context, key types.NamespacedName, request api.KubeconfigRequest) (api.Kubeconfig, error)
	Revoke(ctx context.Context, cluster *api.Cluster, serial string) (api.Credential, error)
	RevokeAll(ctx context.Context, cluster *api.Cluster) error
	Deny(ctx context.Context, account string) error
	AsOwner(cluster *api.Cluster) (*rest.Config, error)
	DeleteVolume(ctx context.Context, cluster *api.Cluster, name string) error
	RoomToCreate(clusters int) error
	RoomToStart(starting int) error
}

// Shared is what all gateways of an appliance share.
type Shared struct {
	// Objects reads without a cache.
	Objects  client.Client
	Cache    client.Reader
	Clusters Clusters
	Changes  Changes
	Config   func() *config.Config
	// Versions lists those of Kubernetes that can run here.
	Versions func() api.KubernetesVersionList

	// creating makes the count of clusters and the making of one a single step.
	creating sync.Mutex
}

// Service is one gateway's. It is safe for concurrent use.
type Service struct {
	*Shared
	*accounts.Accounts
	// Way says how a client reaches the gateway. It has no secret.
	Way tenant.Token

	// visits are the calls that read from a cluster.
	streams, visits OpenCounter
}

// Caller is who asks.
type Caller struct {
	// DID is empty for a token of the operator's.
	DID string
	// Token is empty for a service token.
	Token records.Token
	// Means is the UID of the cluster that the call is about, if the caller says.
	Means types.UID
}

// scoped reports whether the caller has only the clusters that its token made.
func (c Caller) scoped() bool { return c.Token.Kind == records.CIToken }

func unavailable(format string, args ...any) error {
	return refusal.Named(http.StatusServiceUnavailable, "ClusterUnavailable", format, args...)
}

func notFound(name string) error {
	return refusal.Named(http.StatusNotFound, "ClusterNotFound", "you have no cluster %s", name)
}

func isNotFound(err error) bool { return atproto.ErrorName(err) == "ClusterNotFound" }

func draining(name string) error {
	return refusal.Named(http.StatusConflict, "ClusterDraining", "cluster %s is being deleted: wait until it is gone", name)
}

func initializing(name string) error {
	return refusal.Named(http.StatusTooManyRequests, "ClusterInitializing", "cluster %s is starting: try again", name)
}

func (s *Service) ref() api.GatewayRef {
	return api.GatewayRef(client.ObjectKeyFromObject(s.Gateway()))
}

// sees goes by the whole DID. A cluster that the operator made for an account shows at every gateway.
func (s *Service) sees(caller Caller, c *api.Cluster) bool {
	return c.Spec.Account == caller.DID && (c.Spec.Gateway == api.GatewayRef{} || c.Spec.Gateway == s.ref()) &&
		(!caller.scoped() || c.Labels[api.TokenLabel] == caller.Token.ID)
}

func (s *Service) find(ctx context.Context, caller Caller, name string) (*api.Cluster, error) {
	if err := api.CheckName(name); err != nil {
		return nil, xrpc.Invalid("%v", err)
	}
	c := new(api.Cluster)
	switch err := s.Objects.Get(ctx, client.ObjectKey{Namespace: api.Namespace(caller.DID), Name: name}, c); {
	case client.IgnoreNotFound(err) != nil:
		return nil, fmt.Errorf("read cluster %s: %w", name, err)
	case caller.Means != "" && (caller.Means != c.UID || !s.sees(caller, c)):
		return nil, refusal.Named(http.StatusGone, "ClusterDeleted", "cluster %s was deleted", name)
	case err != nil || !s.sees(caller, c):
		return nil, notFound(name)
	}
	return c, nil
}

// list reads one namespace, so its cost does not grow with the clusters of other accounts.
func (s *Service) list(ctx context.Context, caller Caller) ([]api.Cluster, error) {
	var list api.ClusterList
	if err := s.Objects.List(ctx, &list, client.InNamespace(api.Namespace(caller.DID))); err != nil {
		return nil, fmt.Errorf("list the clusters: %w", err)
	}
	return slices.DeleteFunc(list.Items, func(c api.Cluster) bool { return !s.sees(caller, &c) }), nil
}

// change writes only if edit changed the spec, since a write wakes a sleeping cluster.
func (s *Service) change(ctx context.Context, caller Caller, name string, edit func(*api.Cluster) error) (*api.Cluster, error) {
	c, err := s.find(ctx, caller, name)
	if err != nil {
		return nil, err
	}
	before := c.DeepCopy()
	if err := edit(c); err != nil || equality.Semantic.DeepEqual(before.Spec, c.Spec) {
		return c, err
	}
	// With the UID in it, the patch fails on a namesake that was made meanwhile.
	before.UID = ""
	if err := s.Objects.Patch(ctx, c, client.MergeFrom(before)); err != nil {
		return nil, fmt.Errorf("change cluster %s: %w", name, err)
	}
	return c, nil
}
