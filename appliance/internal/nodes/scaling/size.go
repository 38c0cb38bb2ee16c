package scaling

import (
	"slices"

	"github.com/berth/berth/appliance/api"
)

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
