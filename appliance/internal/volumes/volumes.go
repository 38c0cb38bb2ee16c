//go:build linux

// Package volumes has the volumes of all of an appliance's clusters, and keeps them within their limits.
//
// Each instance has a directory and a server of its own. The servers run inside the daemon: the nodes' links end there, so
// a separate process would have no client while the daemon is away.
package volumes

import (
	"context"
	"errors"
	"fmt"
	"math"
	"os"
	"path/filepath"
	"sync"

	"github.com/dustin/go-humanize"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/appliance/config"
	"github.com/berth/berth/components/volume/store"
)

const (
	// MaxPerCluster is how many volumes one cluster may have. Each attached one takes a stream of its node's link.
	MaxPerCluster = 100
	// keepFree is twice what the database needs, so that volumes stop well before it does.
	keepFree = 512 << 20
)

// ErrLimit marks a refusal by a limit or a quota.
var ErrLimit = errors.New("there is no room for it")

// Service is safe for concurrent use.
type Service struct {
	// Dir has a directory for each instance that has had a volume.
	Dir string
	// Shared is true in a group, whose appliances may all have Dir.
	Shared   bool
	Config   func() *config.Config
	Clusters client.Reader
	// MakeFS is nil for ext4.
	MakeFS func(ctx context.Context, disk string) error

	mu      sync.Mutex
	servers map[string]*store.Server
	// growing is locked from the count of an account's volumes until the new one exists.
	growing sync.Mutex
}

// Of returns the server of an instance's volumes, with their store. It touches no file.
func (s *Service) Of(instance string) *store.Server {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.servers == nil {
		s.servers = map[string]*store.Server{}
	}
	if s.servers[instance] == nil {
		s.servers[instance] = store.NewServer(store.New(store.Options{Dir: filepath.Join(s.Dir, instance), KeepFree: keepFree, Shared: s.Shared, MakeFS: s.MakeFS}))
	}
	return s.servers[instance]
}

// Destroy removes all of an instance's volumes. It can be repeated.
func (s *Service) Destroy(instance string) error {
	if instance == "" {
		return errors.New("remove the cluster's volumes: it has no instance")
	}
	s.Of(instance).Stop()
	if err := os.RemoveAll(filepath.Join(s.Dir, instance)); err != nil {
		return fmt.Errorf("remove the cluster's volumes: %w", err)
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	delete(s.servers, instance)
	return nil
}

// Within calls change if a cluster's limit and its account's quota have room for one of its volumes at a new size.
// The quota is math.MaxInt64 if there is none.
func (s *Service) Within(ctx context.Context, cluster *api.Cluster, quota int64, spec store.Spec, change func() error) error {
	if quota != math.MaxInt64 {
		s.growing.Lock()
		defer s.growing.Unlock()
	}
	own, count, err := s.sum(cluster.Status.Instance, spec.Name)
	if err != nil {
		return err
	}
	size := func(bytes int64) string { return humanize.IBytes(uint64(bytes)) }
	if limit := int64(s.Config().Volumes.Limit); own+spec.Size > limit {
		return fmt.Errorf("%w: volumes.limit allows a cluster %s, and its other volumes have %s; ask for less, or delete one", ErrLimit, size(limit), size(own))
	} else if count >= MaxPerCluster {
		return fmt.Errorf("%w: a cluster may have %d volumes; delete one", ErrLimit, MaxPerCluster)
	}
	if quota != math.MaxInt64 {
		others, err := s.sumOthers(ctx, cluster)
		if err != nil {
			return err
		} else if own+others+spec.Size > quota {
			return fmt.Errorf("%w: the account's quota is %s, and its other volumes have %s; ask for less, or delete one", ErrLimit, size(quota), size(own+others))
		}
	}
	return change()
}

func (s *Service) sum(instance, except string) (bytes int64, count int, err error) {
	all, err := s.Of(instance).Store.List()
	for _, v := range all {
		if v.Name != except {
			bytes, count = bytes+v.Size, count+1
		}
	}
	return bytes, count, err
}

// sumOthers counts the account's other clusters. A status lags behind the files, and is all there is of another appliance's.
func (s *Service) sumOthers(ctx context.Context, cluster *api.Cluster) (total int64, err error) {
	var all api.ClusterList
	if err := s.Clusters.List(ctx, &all, client.InNamespace(cluster.Namespace), client.UnsafeDisableDeepCopy); err != nil {
		return 0, fmt.Errorf("list the account's clusters: %w", err)
	}
	for _, other := range all.Items {
		if other.Subject() != cluster.Subject() || other.Name == cluster.Name || other.Status.Instance == "" {
			continue
		}
		bytes, _, err := s.sum(other.Status.Instance, "")
		if err != nil {
			return 0, err
		}
		total += max(bytes, other.VolumeBytes())
	}
	return total, nil
}
