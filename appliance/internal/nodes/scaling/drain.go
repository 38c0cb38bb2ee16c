package scaling

import (
	"cmp"
	"math"
	"slices"
	"time"

	"github.com/berth/berth/appliance/api"
)

// withOneOutdated returns the nodes with that mark left on the one whose turn it is. A node with a volume waits for the end of its contract.
func (f Facts) withOneOutdated() []Node {
	turn := slices.IndexFunc(f.Nodes, func(n Node) bool { return n.Outdated && !n.Volumes && n.Draining == api.DrainUpgrade })
	if turn < 0 && !slices.ContainsFunc(f.Nodes, func(n Node) bool { return f.ending(n) && !n.Volumes || n.Draining == api.DrainScaleIn }) {
		turn = slices.IndexFunc(f.Nodes, func(n Node) bool { return n.Outdated && !n.Volumes })
	}
	nodes := slices.Clone(f.Nodes)
	for i := range nodes {
		nodes[i].Outdated = i == turn
	}
	return nodes
}

// replace drains an outdated node once its successor is ready. One whose contract is about to end waits only until half of the lead is gone.
func (f Facts) replace(plan *Plan, supply []Node) {
	successors := plan.Missing == 0 && !slices.ContainsFunc(supply, func(n Node) bool { return n.Joining })
	for _, n := range f.Nodes {
		why, left := api.DrainUpgrade, time.Duration(math.MaxInt64)
		if f.ending(n) {
			why, left = api.DrainExpiry, n.Expires.Sub(f.Now)
		}
		switch urgent := left <= f.Lead/2; {
		case !f.expiring(n):
		case n.Draining != why:
			if successors || urgent || n.Joining {
				plan.Cordon[n.Name] = why
			}
		case !n.Volumes && (left <= 0 || f.vacant(n)):
			plan.Release = append(plan.Release, n.Name)
		default:
			// A Job's pod gets until then to finish. A pod with a volume here has nowhere to go.
			plan.Evict = append(plan.Evict, slices.DeleteFunc(f.displaced(n), func(p Pod) bool { return !p.Movable && !urgent })...)
		}
	}
}

func (f Facts) vacant(n Node) bool {
	return !n.Attached && !slices.ContainsFunc(f.Pods, func(p Pod) bool { return p.Node == n.Name && p.Holds(f.Now) })
}

// spare reports whether a node could go at no loss.
func (f Facts) spare(n Node, supply []Node) bool {
	pods := f.tenants(n)
	others := slices.DeleteFunc(slices.Clone(supply), func(other Node) bool { return other.Name == n.Name })
	return !n.Own && !n.Volumes && !slices.ContainsFunc(pods, func(p Pod) bool { return !p.Movable || p.Particular }) && f.fitElsewhere(pods, others)
}

// shrink takes the next step with the nodes that are above the target. A node is cordoned in one decision
// and looked at again in the next, so that a pod which was placed in between is seen.
func (f Facts) shrink(plan *Plan, supply []Node, m *Memory) {
	surplus := len(supply) - plan.Target
	waiting := func(young bool) bool {
		return slices.ContainsFunc(f.Pods, func(p Pod) bool {
			return p.Node == "" && p.counts() && !p.Particular && (young || p.Refused) && f.Now.Sub(p.Created) < f.Hold
		})
	}
	var candidates []Node
	draining := false
	for _, n := range supply {
		switch {
		case n.Draining == "":
			candidates = append(candidates, n)
			continue
		// The successor of an evicted pod has no node for a moment, and that is no new work.
		case surplus <= 0 || waiting(false) || !f.spare(n, supply):
			plan.Keep = append(plan.Keep, n.Name)
			m.Refuse(f.Now)
			continue
		case f.vacant(n):
			plan.Release = append(plan.Release, n.Name)
		default:
			plan.Evict = append(plan.Evict, f.tenants(n)...)
		}
		surplus, draining = surplus-1, true
	}
	switch {
	case surplus <= 0:
		return
	case !m.IdleSince.IsZero() && f.Now.Sub(m.IdleSince) >= f.Hold:
	case draining || f.Now.Sub(m.SurplusSince) < f.Hold || waiting(true):
		return
	default:
		surplus = 1
	}
	candidates = slices.DeleteFunc(candidates, func(n Node) bool { return !f.spare(n, supply) })
	slices.SortFunc(candidates, func(a, b Node) int {
		return cmp.Or(cmp.Compare(len(f.tenants(a)), len(f.tenants(b))), b.Created.Compare(a.Created))
	})
	for _, n := range candidates[:min(len(candidates), surplus)] {
		plan.Cordon[n.Name], m.SurplusSince = api.DrainScaleIn, f.Now
	}
}
