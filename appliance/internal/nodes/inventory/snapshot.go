//go:build linux

// Package inventory is what the controllers of a cluster's nodes share: a Snapshot of the cluster with its NodeClaims, and
// the Store that reads it and writes changes back.
package inventory

import (
	"cmp"
	"math"
	"slices"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/appliance/config"
	"github.com/berth/berth/appliance/internal/nodes/local"
	"github.com/berth/berth/appliance/internal/nodes/scaling"
	"github.com/berth/berth/appliance/internal/nodes/view"
	"github.com/berth/berth/appliance/internal/nodes/wire"
	"github.com/berth/berth/appliance/internal/quota"
	"github.com/berth/berth/appliance/internal/records"
	"github.com/berth/berth/components/kube"
	"github.com/berth/berth/components/volume/store"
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
	// Parked is true while the cluster gives up its nodes to sleep.
	Parked bool
	Now    time.Time
	Memory *Memory

	// Claims are sorted from the oldest. Orphans are not among them: they are kept for another instance, which may come back.
	Claims, Orphans []*api.NodeClaim
	// Records and Reports are by node name.
	Records map[string]records.Node
	Reports map[string]Report
	// Volumes are those on the appliance.
	Volumes []store.Status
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
	// LocalFailure says why a local node does not run.
	LocalFailure error
	// Busy asks for another reconcile soon, and Polled for one in a while.
	Busy, Polled bool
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

// SetView adds the cluster's objects to a snapshot. A Node with another pod range than its record came back with a backup,
// from an earlier machine of the same name. A pod range cannot be changed, so that Node is moved to the view's stale ones.
func (s *Snapshot) SetView(v *view.View) {
	s.View = v
	for name, node := range v.Nodes {
		if s.Joined(name) && node.PodRange != kube.NodeRange(s.Records[name].PodRange).String() {
			v.StaleNodes = append(v.StaleNodes, node)
			delete(v.Nodes, name)
		}
	}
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

// IsLocal reports whether a name is that of one of the local nodes that the cluster asks for.
func (s *Snapshot) IsLocal(name string) bool {
	for number := range int(s.Cluster.Spec.Nodes.Local) {
		if name == local.Name(s.Cluster.HostLabel(), number+1) {
			return true
		}
	}
	return false
}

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

// SizeOf converts a configured size to that of a claim.
func SizeOf(size config.NodeSize) api.NodeSize {
	return api.NodeSize{CPUs: int64(size.CPUs), MemoryMiB: int64(size.Memory) >> 20, DiskMiB: int64(size.Disk) >> 20}
}

// Memory is what one reconcile of an instance leaves for the next. Losing it in a restart only starts the timers again.
type Memory struct {
	Timers  Timers
	Scaling scaling.Memory
	// Since is when this daemon first reconciled the instance.
	Since time.Time
	// Worked has the nodes that this daemon has seen working.
	Worked map[string]bool
	// MarketOnline is whether the market answered at MarketProbedAt.
	MarketOnline   bool
	MarketProbedAt time.Time
	// Images is the last list of images that could be read, or nil.
	Images []api.Image
}

// State is one that a time limit applies to.
type State int

// The states of a node. Warned is that of a warning, whose Event exists.
const (
	Ready State = iota
	// Healthy is ready, with its link up and no failure reported.
	Healthy
	// NotReady counts only while the node could reach its cluster.
	NotReady
	// Away is an own machine that is not ready.
	Away
	// Unclaimed has a record and no claim.
	Unclaimed
	// Unreachable is not ready, or has its link down.
	Unreachable
	// Unused is the state of an attached volume that no pod on its node uses.
	Unused
	Warned
)

// maxGap is the longest pause between two reconciles over which a state is taken to have lasted.
const maxGap = time.Minute

type timer struct {
	state State
	name  string
}

// Timers measure for how long states have lasted, by the monotonic clock.
type Timers struct {
	previous, current map[timer]time.Time
	// LastBegin is when the last reconcile began.
	LastBegin time.Time
}

// Begin starts a reconcile. After a long gap, as when the daemon was frozen or its database was away, all timers start again.
func (t *Timers) Begin(now time.Time) {
	if now.Sub(t.LastBegin) > maxGap {
		t.current = nil
	}
	t.previous, t.current, t.LastBegin = t.current, map[timer]time.Time{}, now
}

// Since returns when a state was first seen in an unbroken run of reconciles.
func (t *Timers) Since(state State, name string, now time.Time) time.Time {
	key := timer{state, name}
	t.current[key] = cmp.Or(t.previous[key], now)
	return t.current[key]
}

// Reset makes a state start again in the next reconcile.
func (t *Timers) Reset(state State, name string) { delete(t.current, timer{state, name}) }
