package scaling

import (
	"cmp"
	"maps"
	"slices"
	"time"

	"github.com/berth/berth/appliance/api"
)

const (
	// settleTime is how long all nodes must have been ready before a refused pod is believed.
	settleTime = 10 * time.Second
	// hopelessTime is how long no node is rented for a pod that an empty one refused.
	hopelessTime = time.Hour
	// leavingGrace is how long past its time a pod that shuts down may keep its node.
	leavingGrace = time.Minute
)

// Plan is what to do next.
type Plan struct {
	Demand, Target int
	// Missing counts the nodes that are wanted and have no claim. Add has the sizes of those that may be claimed now.
	Missing int
	Add     []api.NodeSize
	// Capped is true if pods wait because of Max.
	Capped bool
	// Unmatched is true if pods wait that no new node would take.
	Unmatched bool
	// Cordon names the nodes whose drain begins, and Keep those whose drain is called off.
	Cordon map[string]api.Drain
	Keep   []string
	// Evict has the pods to move off draining nodes, and Release the nodes that have nothing left.
	Evict   []Pod
	Release []string
}

// Decide returns the plan, and updates the memory.
func Decide(f Facts, m *Memory) Plan {
	f.Nodes = f.withOneOutdated()
	supply := slices.DeleteFunc(slices.Clone(f.Nodes), f.expiring)
	demand, limit := f.demand(supply), max(f.Max, f.Min)
	plan := Plan{Demand: demand.all, Cordon: map[string]api.Drain{}}
	wanted := max((demand.rentable+f.PodsPerNode-1)/f.PodsPerNode, demand.largestSpread, f.Min)
	wanted = max(wanted, f.forRefused(supply, m))
	// The pods of a node that is about to end need another, also if they made the cluster grow beyond its demand.
	needsSuccessor := func(n Node) bool {
		return f.expiring(n) && !f.fitElsewhere(slices.DeleteFunc(f.tenants(n), func(p Pod) bool { return p.Particular }), supply)
	}
	if slices.ContainsFunc(f.Nodes, needsSuccessor) && !slices.ContainsFunc(supply, func(n Node) bool { return n.Joining || len(f.tenants(n)) == 0 }) {
		wanted = max(wanted, len(supply)+1)
	}
	plan.Target = min(wanted, limit)
	plan.Capped = wanted > limit && slices.ContainsFunc(f.Pods, func(p Pod) bool { return p.Refused && p.counts() && !p.Particular })
	plan.Unmatched = slices.ContainsFunc(f.Pods, func(p Pod) bool { return p.Refused && p.counts() && p.Particular })
	plan.Missing = max(plan.Target-len(supply), 0)

	idle := demand.rentable == 0
	if idle && f.Min == 0 {
		m.Join()
	}
	since(&m.IdleSince, idle, f.Now)
	since(&m.SurplusSince, len(supply) > plan.Target, f.Now)
	if !f.Now.Before(m.RetryAt()) {
		plan.Add = f.sizes(plan.Missing, m.Failures)
	}
	f.replace(&plan, supply)
	f.shrink(&plan, supply, m)
	return plan
}

func since(start *time.Time, holds bool, now time.Time) {
	if !holds {
		*start = time.Time{}
	} else if start.IsZero() {
		*start = now
	}
}

func (p Pod) counts() bool { return !p.Resident && p.LeavesBy.IsZero() }

// Holds reports whether a pod keeps its node from being released. It does so also while it shuts down, though not for ever.
func (p Pod) Holds(now time.Time) bool {
	return !p.Resident && (p.LeavesBy.IsZero() || now.Sub(p.LeavesBy) < leavingGrace)
}

func (f Facts) ending(n Node) bool {
	return !n.Expires.IsZero() && n.Expires.Sub(f.Now) <= f.Lead
}

// expiring reports whether a node is to be replaced now.
func (f Facts) expiring(n Node) bool { return f.ending(n) || n.Outdated }

// tenants returns the pods on a node that are there for their own sake.
func (f Facts) tenants(n Node) (pods []Pod) {
	for _, p := range f.Pods {
		if p.Node == n.Name && p.counts() {
			pods = append(pods, p)
		}
	}
	return pods
}

// displaced returns the pods that need another node when this one goes.
func (f Facts) displaced(n Node) []Pod {
	return slices.DeleteFunc(f.tenants(n), func(p Pod) bool { return p.Anchored })
}

// forRefused returns how many nodes the pods that every node refused call for: none, those that there are, or one more.
func (f Facts) forRefused(supply []Node, m *Memory) (wanted int) {
	maps.DeleteFunc(m.Hopeless, func(_ string, since time.Time) bool { return f.Now.Sub(since) >= hopelessTime })
	settled := true
	var empty []Node
	for _, n := range supply {
		settled = settled && !n.ReadySince.IsZero() && f.Now.Sub(n.ReadySince) >= settleTime
		if !n.Closed && len(f.tenants(n)) == 0 {
			empty = append(empty, n)
		}
	}
	for _, p := range f.Pods {
		switch _, hopeless := m.Hopeless[p.UID]; {
		case !p.Refused || !p.counts() || p.Particular || hopeless:
		case !settled:
			// A node that is on its way may be for this pod.
			return len(supply)
		case !slices.ContainsFunc(empty, func(n Node) bool { return p.Plus(f.Overhead).within(n.Capacity) && likeNew(n, p) }):
			wanted = len(supply) + 1
		case f.Now.Sub(p.Created) >= settleTime:
			// If an empty node of its size refuses a pod, another would too.
			if m.Hopeless == nil {
				m.Hopeless = map[string]time.Time{}
			}
			m.Hopeless[p.UID] = f.Now
		}
	}
	return wanted
}

// likeNew reports whether a node's refusal of a pod says anything about a new node. One that stays with an older agent says nothing.
func likeNew(n Node, p Pod) bool { return !p.Mounts || !n.CannotMount || !n.Own && !n.Volumes }

// fitElsewhere reports whether the nodes that take pods have room for some more.
func (f Facts) fitElsewhere(pods []Pod, nodes []Node) bool {
	type room struct {
		free   Size
		groups map[string]bool
		mounts bool
	}
	rooms, byName := []*room{}, map[string]*room{}
	for _, n := range nodes {
		if !n.ReadySince.IsZero() && !n.Closed && n.Draining == "" {
			byName[n.Name] = &room{free: n.Capacity, groups: map[string]bool{}, mounts: !n.CannotMount}
			rooms = append(rooms, byName[n.Name])
		}
	}
	take := func(r *room, p Pod) { r.free, r.groups[p.Spread] = r.free.minus(p.Size), p.Spread != "" }
	for _, p := range f.Pods {
		if r := byName[p.Node]; r != nil {
			take(r, p)
		}
	}
	for _, p := range slices.SortedFunc(slices.Values(pods), func(a, b Pod) int { return larger(a.Size, b.Size) }) {
		at := slices.IndexFunc(rooms, func(r *room) bool { return p.within(r.free) && !r.groups[p.Spread] && (r.mounts || !p.Mounts) })
		if at < 0 {
			return false
		}
		take(rooms[at], p)
	}
	return true
}

// larger orders sizes from the largest down, counting a CPU as 2 GiB.
func larger(a, b Size) int {
	return cmp.Compare(2*b.MilliCPU+b.MemoryMiB, 2*a.MilliCPU+a.MemoryMiB)
}
