//go:build linux

// Package inventory is what the controllers of a cluster's nodes share: a Snapshot of the cluster with its NodeClaims, and
// the Store that reads it and writes changes back.
package inventory

import (
	"context"
	"fmt"
	"math"
	"slices"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/kubernetes"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/appliance/config"
	"github.com/berth/berth/appliance/internal/nodes/view"
	"github.com/berth/berth/appliance/internal/nodes/wire"
	"github.com/berth/berth/appliance/internal/quota"
	"github.com/berth/berth/appliance/internal/records"
)

// Snapshot is one cluster's nodes as one reconcile sees them. The Store's writes keep it current, so each controller sees
// what the ones before it did.
type Snapshot struct {
	Key types.NamespacedName
	// Cluster is nil and Instance is empty if the cluster is gone, or if another appliance runs it.
	Cluster  *api.Cluster
	Instance string
	Config   config.Nodes
	Quota    quota.Settings
	Release  Release
	Now      time.Time
	Memory   *Memory

	// Claims are sorted from the oldest. Orphans are not among them: they are kept for another instance, which may come back.
	Claims, Orphans []*api.NodeClaim
	// Records and Reports are by node name.
	Records map[string]records.Node
	Reports map[string]Report
	// Tenant is nil unless the cluster is awake, and View is nil unless it serves and can be read.
	Tenant *Tenant
	View   *view.View

	Progress
	// stored has each claim's status as it is in the control API.
	stored map[string]*api.NodeClaimStatus
}

// Progress is what the controllers find out during one reconcile.
type Progress struct {
	Link api.ClusterLinkStatus
	// NoRequester says why a node that is wanted cannot be rented.
	NoRequester error
	// Busy asks for another reconcile soon.
	Busy bool
}

// Report is what a node last said over its link.
type Report struct {
	wire.Report
	LinkUp bool
}

// Release says which of a cluster's nodes must go, however much work there is for them.
type Release int

// A stopped cluster keeps its own machines and the nodes with volumes, a revoked owner's cluster keeps only its own
// machines, and a deleted cluster keeps none.
const (
	ReleaseNone Release = iota
	ReleaseRentedWithoutVolumes
	ReleaseRented
	ReleaseAll
)

// ReleaseOf decides which nodes a cluster gives up. A stop or a deletion waits until the tenant can no longer write.
func ReleaseOf(cluster *api.Cluster, ownerRevoked bool) Release {
	shut := cluster.Condition(api.ConditionTenantPathShut).Status == metav1.ConditionTrue
	switch {
	case cluster.DeletionTimestamp != nil && (shut || ownerRevoked):
		return ReleaseAll
	case ownerRevoked:
		// The API proxy admits no kubelet of a revoked owner, so each node would be lost and rented again.
		return ReleaseRented
	case shut && !cluster.IsRunning():
		return ReleaseRentedWithoutVolumes
	}
	return ReleaseNone
}

// Claim returns a node's claim, or nil.
func (s *Snapshot) Claim(name string) *api.NodeClaim {
	if at := slices.IndexFunc(s.Claims, func(claim *api.NodeClaim) bool { return claim.Name == name }); at >= 0 {
		return s.Claims[at]
	}
	return nil
}

// NewClaim returns a claim for the cluster, which is not stored yet.
func (s *Snapshot) NewClaim(name string) *api.NodeClaim {
	return &api.NodeClaim{
		ObjectMeta: metav1.ObjectMeta{Namespace: s.Key.Namespace, Name: name, Finalizers: []string{Finalizer}},
		Spec:       api.NodeClaimSpec{ClusterRef: api.ClusterRef{Name: s.Key.Name}, OwnerDID: s.Cluster.Spec.Account},
	}
}

// MaxClaims returns how many claims the cluster may have.
func (s *Snapshot) MaxClaims() int { return int(min(s.Quota.Limits.ClaimsPerCluster, math.MaxInt32)) }

// Joined reports whether a machine has joined under a name.
func (s *Snapshot) Joined(name string) bool { return s.Records[name].LinkKey != nil }

// Allowed reports whether a node may be in the cluster: its claim is live, or it has joined and its lost claim may yet be created again.
func (s *Snapshot) Allowed(name string) bool {
	if claim := s.Claim(name); claim != nil {
		return claim.Live() && claim.Status.Instance == s.Instance
	}
	return s.Joined(name)
}

// Removed reports whether this reconcile has removed a claim's finalizer, so that the claim no longer exists.
func (s *Snapshot) Removed(claim *api.NodeClaim) bool { return s.stored[claim.Name] == nil }

// Lasted returns for how long a node has been in a state. A state that a reconcile does not ask about starts again at zero.
func (s *Snapshot) Lasted(state State, node string) time.Duration {
	return s.Now.Sub(s.Memory.Timers.Since(state, node, s.Now))
}

// Tenant is the API of a cluster that is awake.
type Tenant struct {
	Client kubernetes.Interface
	// Store is full when it takes no new object.
	Store interface{ Full() bool }
	// Deadline ends all writes of this reconcile, because a tenant's webhook may hang each of them.
	Deadline time.Time
}

const writeTimeout = 15 * time.Second

// Write makes one change in the cluster. An object that is gone or exists already counts as success.
func (t *Tenant) Write(ctx context.Context, step string, do func(context.Context) error) error {
	ctx, cancel := context.WithTimeout(ctx, min(writeTimeout, time.Until(t.Deadline)))
	defer cancel()
	if err := do(ctx); client.IgnoreNotFound(client.IgnoreAlreadyExists(err)) != nil {
		return fmt.Errorf("%s: %w", step, err)
	}
	return nil
}

// SizeOf converts a configured size to that of a claim.
func SizeOf(size config.NodeSize) api.NodeSize {
	return api.NodeSize{CPUs: int64(size.CPUs), MemoryMiB: int64(size.Memory) >> 20, DiskMiB: int64(size.Disk) >> 20}
}
