//go:build linux

package service

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/http"
	"slices"
	"time"

	"github.com/dustin/go-humanize"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/appliance/internal/controlplane/capacity"
	"github.com/berth/berth/appliance/internal/kubeversion"
	"github.com/berth/berth/appliance/internal/quota"
	"github.com/berth/berth/appliance/internal/tenant"
	"github.com/berth/berth/components/atproto/xrpc"
	"github.com/berth/berth/internal/refusal"
)

// The bounds of a cluster's time to live, in seconds.
const (
	minLife = 60
	maxLife = 10 * 365 * 24 * 60 * 60
)

func overQuota(format string, args ...any) error {
	return refusal.Named(http.StatusForbidden, "QuotaExceeded", format, args...)
}

// offeredVersions leaves out those that need a download, with which any tenant could fill the disk.
func (s *Service) offeredVersions() api.KubernetesVersionList {
	list := s.Versions()
	list.Items = slices.DeleteFunc(list.Items, func(v api.KubernetesVersion) bool { return v.Source == api.VersionDownloadable })
	return list
}

// ListVersions returns those that createCluster takes.
func (s *Service) ListVersions(context.Context, Caller, struct{}) (api.KubernetesVersionList, error) {
	return s.offeredVersions(), nil
}

// settings checks the optional inputs of createCluster, and returns what applies them.
func (s *Service) settings(in tenant.CreateInput) (apply func(*api.Cluster) error, err error) {
	var version string
	if in.Version != "" {
		if in.Version, err = api.ParseWantedVersion(in.Version); err != nil {
			return nil, xrpc.Invalid("%v", err)
		}
		if version = kubeversion.Newest(in.Version, s.offeredVersions().Versions()); version == "" {
			return nil, xrpc.Invalid("Kubernetes %s is not offered here: leave version out, choose one from `berth cluster versions`, or ask the operator for it", in.Version)
		}
	}
	most := *cmp.Or(s.Gateway().Spec.ClusterProvider.ScaleMaxNodes, new(int32(s.Config().Nodes.Max)))
	if floor := in.MinNodes; floor != nil && (*floor < 0 || *floor > most) {
		return nil, xrpc.Invalid("minNodes is from 0 to %d here", most)
	}
	if life := in.TTLSeconds; life != nil && *life != 0 && (*life < minLife || *life > maxLife) {
		return nil, xrpc.Invalid("a cluster's ttlSeconds is from %d to %d, or 0 for no end", minLife, maxLife)
	}
	return func(c *api.Cluster) error {
		if c.UID == "" {
			c.Spec.Version = cmp.Or(version, c.Spec.Version)
		} else if has := cmp.Or(c.Status.Version, c.Spec.Version, in.Version); in.Version != "" && !api.Matches(in.Version, has) {
			return xrpc.Invalid("cluster %s exists with Kubernetes %s, and its version cannot change", c.Name, has)
		}
		if in.MinNodes != nil {
			c.Spec.Nodes.Min = *in.MinNodes
		}
		// A time to live counts from the creation, so a shorter one could delete a cluster that has run for a while.
		if in.TTLSeconds != nil && *in.TTLSeconds != 0 && c.UID == "" {
			c.Spec.DeleteAfter = &metav1.Duration{Duration: time.Duration(*in.TTLSeconds) * time.Second}
		}
		return nil
	}, nil
}

// create makes a stopped cluster with an edit, if the caller is admitted and everything has room.
func (s *Service) create(ctx context.Context, caller Caller, name string, edit func(*api.Cluster) error) (*api.Cluster, error) {
	g := s.Gateway()
	if err := s.Admit(ctx, caller.DID); err != nil {
		return nil, err
	}
	if blocked := quota.ForAccount(g, caller.DID).Blocked; blocked != nil {
		return nil, unavailable("no cluster can be created now, because %v", blocked)
	}
	c := &api.Cluster{ObjectMeta: metav1.ObjectMeta{Namespace: api.Namespace(caller.DID), Name: name}}
	if err := quota.Override(g, quota.Clusters, &c.Spec); err != nil {
		return nil, err
	}
	c.Spec.Account, c.Spec.Gateway, c.Spec.Running = caller.DID, s.ref(), new(false)
	if caller.scoped() {
		c.Labels = map[string]string{api.TokenLabel: caller.Token.ID}
	}

	s.creating.Lock()
	defer s.creating.Unlock()
	held, err := s.list(ctx, Caller{DID: caller.DID})
	if err != nil {
		return nil, err
	}
	for _, other := range held {
		if other.Name == name && s.sees(caller, &other) {
			return s.change(ctx, caller, name, edit) // another call has just made it
		}
	}
	if err := checkQuota(quota.LimitsOf(g.Spec.Quota), caller, held); err != nil {
		return nil, err
	}
	all, _, err := s.census(ctx)
	if err := cmp.Or(err, explainRoom(s.Clusters.RoomToCreate(all)), edit(c)); err != nil {
		return nil, err
	}
	if err := s.Objects.Create(ctx, c); client.IgnoreAlreadyExists(err) != nil {
		return nil, fmt.Errorf("create cluster %s: %w", name, err)
	} else if err != nil {
		return nil, xrpc.Forbidden("the account has a cluster %s that is not yours to manage from here: choose another name", name)
	}
	return c, nil
}

// checkQuota returns nil if a caller may add a cluster to those that the account holds.
func checkQuota(limits quota.Limits, caller Caller, held []api.Cluster) error {
	var own, stored int64
	for _, c := range held {
		if stored += c.Status.StoredBytes; c.Labels[api.TokenLabel] == caller.Token.ID {
			own++
		}
	}
	switch {
	case caller.scoped() && own >= caller.Token.MaxClusters:
		return overQuota("this token may have %d clusters at a time: delete one", caller.Token.MaxClusters)
	case caller.DID != "" && int64(len(held)) >= limits.ClustersPerAccount:
		return overQuota("an account may have %d clusters here: delete one", limits.ClustersPerAccount)
	case stored >= limits.StoredBytesPerAccount:
		return overQuota("an account may store %s here, and yours does: delete some objects or a cluster", humanize.IBytes(uint64(limits.StoredBytesPerAccount)))
	}
	return nil
}

// census counts all of the appliance's clusters, and those that are about to take their memory.
func (s *Service) census(ctx context.Context) (all, starting int, err error) {
	var list api.ClusterList
	if err := s.Cache.List(ctx, &list, client.UnsafeDisableDeepCopy); err != nil {
		return 0, 0, fmt.Errorf("count the clusters: %w", err)
	}
	for i := range list.Items {
		if phaseOf(&list.Items[i]) == api.PhaseInitializing {
			starting++
		}
	}
	return len(list.Items), starting, nil
}

func (s *Service) roomToStart(ctx context.Context) error {
	_, starting, err := s.census(ctx)
	if err = cmp.Or(err, s.Clusters.RoomToStart(starting)); errors.Is(err, capacity.ErrNoRoom) {
		return refusal.Named(http.StatusTooManyRequests, "RateLimitExceeded", "%v; try again later", err)
	}
	return err
}

func explainRoom(err error) error {
	if errors.Is(err, capacity.ErrNoRoom) {
		return unavailable("%v; try again later", err)
	}
	return err
}
