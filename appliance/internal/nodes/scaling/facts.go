// Package scaling decides how many nodes a cluster gets, of which size, and which of them go. It does no I/O:
// package autoscaler observes the facts and acts on the plan.
package scaling

import (
	"time"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/internal/retry"
)

// Size is what a pod asks for, or what a node has for pods.
type Size struct{ MilliCPU, MemoryMiB, DiskMiB int64 }

// Plus returns the sum.
func (s Size) Plus(o Size) Size {
	return Size{s.MilliCPU + o.MilliCPU, s.MemoryMiB + o.MemoryMiB, s.DiskMiB + o.DiskMiB}
}

func (s Size) minus(o Size) Size { return s.Plus(Size{-o.MilliCPU, -o.MemoryMiB, -o.DiskMiB}) }

func (s Size) within(o Size) bool {
	return s.MilliCPU <= o.MilliCPU && s.MemoryMiB <= o.MemoryMiB && s.DiskMiB <= o.DiskMiB
}

// Settings are a cluster's. Max and PodsPerNode are at least 1.
type Settings struct {
	Min, Max, PodsPerNode int
	Hold                  time.Duration
	// Smallest is the least that is rented, and Shared the most for several pods together.
	Smallest, Shared api.NodeSize
	// Lead is how long before the end of its contract a node is replaced.
	Lead time.Duration
}

// Needs are what a pod, or each pod of a workload, needs of a node.
type Needs struct {
	Size
	// Spread names the group of pods that must each have a node to themselves.
	Spread string
	// Particular is true if no new node would do: the pod selects other labels, or its volume is elsewhere.
	Particular bool
}

// Workload is a Deployment, a StatefulSet, or a Job that is neither finished nor suspended.
type Workload struct {
	Needs
	ID string
	// Pods is its replicas, or as many of a Job's remaining completions as may run at once.
	Pods int
	// Anchored counts those of them that use a volume on a node.
	Anchored int
}

// Pod is one that has not finished.
type Pod struct {
	Needs
	Namespace, Name, UID string
	// Workload is the ID of its controller, counted or not.
	Workload string
	Node     string
	Created  time.Time
	// Refused is true if the scheduler found no node for it.
	Refused bool
	// Resident is true of a DaemonSet's pod and a mirror pod. Every node has them, so they are no demand.
	Resident bool
	// Movable is true if a controller makes it again elsewhere, and no work is lost by that.
	Movable bool
	// Anchored is true if it uses a volume on its node.
	Anchored bool
	// Mounts is true if it uses a volume on the appliance.
	Mounts bool
	// LeavesBy is zero unless it is being deleted.
	LeavesBy time.Time
}

// Node is a live claim, with its Node if it has one.
type Node struct {
	Name    string
	Created time.Time
	// Own is true of someone's own machine.
	Own bool
	// Joining is true until the node has been ready. ReadySince is zero unless it is ready now.
	Joining    bool
	ReadySince time.Time
	// Closed is true if it is cordoned or tainted.
	Closed   bool
	Capacity Size
	// Volumes is true while it holds the only copy of a volume.
	Volumes bool
	// CannotMount is true if it takes no pod that Mounts.
	CannotMount bool
	// Attached is true while it has a volume of the appliance's, to which it may still have writes to send.
	Attached bool
	// Outdated is true of a rented node with another Kubernetes version than its cluster, or with an agent that cannot mount its volumes.
	Outdated bool
	// Expires is the end of its contract, or zero.
	Expires  time.Time
	Draining api.Drain
}

// Facts are what is known of a cluster at one moment.
type Facts struct {
	Settings
	Now       time.Time
	Workloads []Workload
	Pods      []Pod
	Nodes     []Node
	// Overhead is what the DaemonSets take on every node.
	Overhead Size
}

// Memory is what one decision leaves for the next. Losing it only delays a release or hastens a retry.
type Memory struct {
	// IdleSince is when demand ended, and SurplusSince when the nodes came to be more than the target.
	IdleSince, SurplusSince time.Time
	// Failures counts the claims that ended without a node since the last join, and FailedAt is the last one's end.
	Failures int
	FailedAt time.Time
	// LastFailure says why that one ended.
	LastFailure string
	// Hopeless has the UID of each pod that an empty node refused, with the time.
	Hopeless map[string]time.Time
}

// Fail notes that a claim ended without a node.
func (m *Memory) Fail(now time.Time, why string) {
	m.Failures, m.FailedAt, m.LastFailure = m.Failures+1, now, why
}

// Join notes that a node joined.
func (m *Memory) Join() { m.Failures, m.FailedAt = 0, time.Time{} }

// Refuse notes that a node could not be emptied, which starts another hold.
func (m *Memory) Refuse(now time.Time) {
	if m.SurplusSince = now; !m.IdleSince.IsZero() {
		m.IdleSince = now
	}
}

// RetryAt returns when the next claim may be made.
func (m *Memory) RetryAt() time.Time {
	if m.Failures == 0 {
		return time.Time{}
	}
	return m.FailedAt.Add(retry.Policy{First: 15 * time.Second, Max: 5 * time.Minute}.Delay(m.Failures))
}
