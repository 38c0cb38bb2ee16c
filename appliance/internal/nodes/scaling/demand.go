package scaling

import (
	"slices"

	"github.com/berth/berth/appliance/api"
)

// A demand counts pods.
type demand struct {
	// all need a node, and rentable are those of them that nodes are rented for.
	all, rentable int
	// largestSpread is the size of the largest group of rentable pods that must each have a node to themselves.
	largestSpread int
}

// demand counts each workload, and each pod that none of them stands for. A pod that cannot go to a new node never
// calls for one. On a rented node it still takes up room, though no more than that node has.
func (f Facts) demand(supply []Node) (d demand) {
	groups := map[string]int{}
	count := func(needs Needs, pods, pinned int) {
		if needs.Particular {
			pinned = pods
		}
		d.all, d.rentable = d.all+pods, d.rentable+pods-pinned
		if needs.Spread != "" {
			groups[needs.Spread] += pods - pinned
			d.largestSpread = max(d.largestSpread, groups[needs.Spread])
		}
	}
	workloads := map[string]Workload{}
	for _, w := range f.Workloads {
		workloads[w.ID] = w
		count(w.Needs, w.Pods, w.Anchored)
	}
	pinnedOn := map[string]int{}
	for _, p := range f.Pods {
		switch w, counted := workloads[p.Workload]; {
		case !p.counts():
		case counted:
			if w.Particular || w.Anchored > 0 && p.Anchored {
				pinnedOn[p.Node]++
			}
		// Nothing makes a bare pod again on another node.
		case p.Particular || p.Workload == "" && p.Node != "":
			count(p.Needs, 1, 1)
			pinnedOn[p.Node]++
		default:
			count(p.Needs, 1, 0)
		}
	}
	for _, n := range supply {
		if !n.Own {
			d.rentable += min(pinnedOn[n.Name], f.PodsPerNode)
		}
	}
	return d
}

// What a VM has beyond its pods' requests: the guest's kernel and the node's reserve, the system and its images.
const (
	memoryMarginMiB = 512
	diskMarginMiB   = 4 << 10
	// maxAsked keeps a request that nobody could serve within what a claim can say, so that the bidders give the reason.
	maxAsked = 999_999_999
)

// unplaced returns the sizes of the pods that new nodes are for, largest first.
func (f Facts) unplaced() (sizes []Size) {
	staying, made := map[string]bool{}, map[string]bool{}
	for _, n := range f.Nodes {
		staying[n.Name] = !f.expiring(n)
	}
	for _, p := range f.Pods {
		made[p.Workload] = true
		if p.counts() && !p.Particular && !staying[p.Node] {
			sizes = append(sizes, p.Size)
		}
	}
	// A workload is seen a moment before its pods.
	for _, w := range f.Workloads {
		if !made[w.ID] && !w.Particular {
			sizes = append(sizes, slices.Repeat([]Size{w.Size}, min(w.Pods-w.Anchored, f.PodsPerNode))...)
		}
	}
	slices.SortFunc(sizes, larger)
	return sizes
}

// sizes deals the unplaced pods out to new nodes. After a failure a node is sized for one pod alone, in turn for the
// largest and the smallest, so that neither a sum nor one pod that no bidder can serve keeps the others waiting.
func (f Facts) sizes(count, failures int) (sizes []api.NodeSize) {
	if count == 0 {
		return nil
	}
	pods := f.unplaced()
	if failures > 0 && failures%2 == 0 {
		slices.Reverse(pods)
	}
	for i := range count {
		var first, all Size
		for at := i; at < len(pods) && at < count*f.PodsPerNode; at += count {
			if all = all.Plus(pods[at]); at == i {
				first = pods[at]
			}
		}
		least, most := f.machineFor(first), f.machineFor(all)
		if failures > 0 {
			most = least
		}
		sizes = append(sizes, api.NodeSize{
			CPUs:      max(f.Smallest.CPUs, least.CPUs, min(most.CPUs, f.Shared.CPUs)),
			MemoryMiB: max(f.Smallest.MemoryMiB, least.MemoryMiB, min(most.MemoryMiB, f.Shared.MemoryMiB)),
			DiskMiB:   max(f.Smallest.DiskMiB, least.DiskMiB, min(most.DiskMiB, f.Shared.DiskMiB)),
		})
	}
	return sizes
}

// machineFor returns the least VM whose node has room for some requests.
func (f Facts) machineFor(requests Size) api.NodeSize {
	s := requests.Plus(f.Overhead)
	roundUp := func(value, step int64) int64 { return min((value+step-1)/step*step, maxAsked) }
	return api.NodeSize{
		CPUs: min((s.MilliCPU+999)/1000, 4096),
		// The kernel's tables grow with the memory, and the kubelet keeps a tenth of the disk free.
		MemoryMiB: roundUp(s.MemoryMiB+s.MemoryMiB/25+memoryMarginMiB, 256),
		DiskMiB:   roundUp(s.DiskMiB+s.DiskMiB/4+diskMarginMiB, 1<<10),
	}
}
