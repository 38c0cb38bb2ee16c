package scaling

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
