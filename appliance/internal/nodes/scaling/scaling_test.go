package scaling

import (
	"fmt"
	"maps"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/berth/berth/appliance/api"
)

const hold = 2 * time.Minute

func ago(span time.Duration) time.Time {
	return time.Date(2030, 1, 2, 12, 0, 0, 0, time.UTC).Add(-span)
}

func facts(parts ...any) Facts {
	f := Facts{Now: ago(0), Settings: Settings{
		Max: 10, PodsPerNode: 8, Hold: hold, Lead: 30 * time.Minute,
		Smallest: api.NodeSize{CPUs: 1, MemoryMiB: 2048, DiskMiB: 20480}, Shared: api.NodeSize{CPUs: 4, MemoryMiB: 16384, DiskMiB: 102400},
	}}
	for _, part := range parts {
		switch part := part.(type) {
		case Pod:
			f.Pods = append(f.Pods, part)
		case Workload:
			f.Workloads = append(f.Workloads, part)
		case Node:
			f.Nodes = append(f.Nodes, part)
		case func(*Facts):
			part(&f)
		}
	}
	return f
}

func with[T any](value T, change func(*T)) T {
	change(&value)
	return value
}

// node has been ready for an hour. A later letter is a newer node.
func node(name string) Node {
	return Node{Name: name, Created: ago(time.Hour).Add(time.Duration(name[0])), ReadySince: ago(time.Hour), Capacity: Size{1000, 1600, 18000}}
}

func joining(name string) Node { return Node{Name: name, Created: ago(time.Second), Joining: true} }

func draining(name string, why api.Drain) Node {
	return with(node(name), func(n *Node) { n.Draining, n.Closed = why, true })
}

func ending(n Node, left time.Duration) Node {
	return with(n, func(n *Node) { n.Expires = ago(-left) })
}

func cpu(milli int64) Needs { return Needs{Size: Size{MilliCPU: milli}} }

// replica is a pod of the workload web.
func replica(on string, milliCPU int64) Pod {
	return Pod{Needs: cpu(milliCPU), Name: "web-" + on, Workload: "web", Node: on, Movable: true, Created: ago(time.Hour)}
}

func bare(on string) Pod { return Pod{Name: "bare", Node: on, Created: ago(time.Hour)} }

func refused(milliCPU int64) Pod {
	return Pod{Needs: cpu(milliCPU), Refused: true, Created: ago(time.Minute)}
}

func web(pods int) Workload { return Workload{ID: "web", Pods: pods} }

func floor(nodes int) func(*Facts) { return func(f *Facts) { f.Min = nodes } }

func TestDemandAndTarget(t *testing.T) {
	spread := Needs{Spread: "app=web"}
	mounting := with(refused(500), func(p *Pod) { p.Mounts = true })
	full := []any{web(1), node("a"), replica("a", 900)}
	pinned, desk := Needs{Particular: true}, with(node("desk"), func(n *Node) { n.Own = true })
	db := func(on string) Pod { return Pod{Needs: pinned, Workload: "db", Node: on, Anchored: true} }
	for name, row := range map[string]struct {
		facts Facts
		want  string
	}{
		"nothing":                          {facts(), "demand 0, target 0, missing 0"},
		"a bare pod":                       {facts(bare("")), "demand 1, target 1, missing 1"},
		"a pod and its controller":         {facts(web(3), replica("", 0), replica("", 0)), "demand 3, target 1, missing 1"},
		"a controller that is not counted": {facts(replica("", 0), replica("", 0)), "demand 2, target 1, missing 1"},
		"residents and leavers":            {facts(Pod{Resident: true}, Pod{LeavesBy: ago(0)}), "demand 0, target 0, missing 0"},
		"eight to a node":                  {facts(web(8)), "demand 8, target 1, missing 1"},
		"nine":                             {facts(web(9)), "demand 9, target 2, missing 2"},
		"a claim counts before its node":   {facts(web(9), joining("a")), "demand 9, target 2, missing 1"},
		"an own machine counts":            {facts(web(1), with(node("a"), func(n *Node) { n.Own = true })), "demand 1, target 1, missing 0"},
		"anti-affinity":                    {facts(Workload{Needs: spread, ID: "web", Pods: 3}, Pod{Needs: spread}), "demand 4, target 4, missing 4"},
		"the floor":                        {facts(floor(2)), "demand 0, target 2, missing 2"},
		"a floor above the cap":            {facts(floor(12)), "demand 0, target 12, missing 12"},
		"the cap, with pods that fit":      {facts(web(200)), "demand 200, target 10, missing 10"},
		"the cap, with pods that wait":     {facts(web(200), refused(0)), "demand 201, target 10, missing 10, capped"},

		"a refused pod":                            {facts(append(full, refused(500))...), "demand 2, target 2, missing 1"},
		"two refused pods":                         {facts(append(full, refused(500), refused(900))...), "demand 3, target 2, missing 1"},
		"refused while one joins":                  {facts(append(full, refused(500), joining("b"))...), "demand 2, target 2, missing 0"},
		"refused by a node just ready":             {facts(refused(500), with(node("a"), func(n *Node) { n.ReadySince = ago(9 * time.Second) }), bare("a")), "demand 2, target 1, missing 0"},
		"refused by an empty node":                 {facts(append(full, refused(500), node("b"))...), "demand 2, target 1, missing 0"},
		"a volume, and an old own machine":         {facts(mounting, with(node("a"), func(n *Node) { n.Own, n.CannotMount = true, true })), "demand 1, target 2, missing 1"},
		"a volume, and a rented node without FUSE": {facts(mounting, with(node("a"), func(n *Node) { n.CannotMount = true })), "demand 1, target 1, missing 0"},
		"too large for the empty node":             {facts(refused(3000), node("a")), "demand 1, target 2, missing 1"},
		"refused by a cordoned node":               {facts(refused(500), with(node("a"), func(n *Node) { n.Closed = true })), "demand 1, target 2, missing 1"},
		"refused, and no node would do":            {facts(append(full, with(refused(0), func(p *Pod) { p.Particular = true }))...), "demand 2, target 1, missing 0, unmatched"},
		"refused at the cap":                       {facts(append(full, refused(500), func(f *Facts) { f.Max = 1 })...), "demand 2, target 1, missing 0, capped"},
		"a node that ends does not count":          {facts(web(1), ending(node("a"), 29*time.Minute), replica("a", 0), func(f *Facts) { f.Max = 1 }), "demand 1, target 1, missing 1"},
		"nor do its pods fit elsewhere":            {facts(web(2), node("a"), replica("a", 900), ending(node("b"), time.Minute), replica("b", 900)), "demand 2, target 2, missing 1"},

		"pinned, and its machine is away":   {facts(Pod{Needs: pinned, Refused: true}), "demand 1, target 0, missing 0, unmatched"},
		"pinned, more than eight":           {facts(Workload{Needs: pinned, ID: "web", Pods: 20}, desk), "demand 20, target 0, missing 0"},
		"pinned and spread":                 {facts(Workload{Needs: Needs{Particular: true, Spread: "a"}, ID: "web", Pods: 3}, desk), "demand 3, target 0, missing 0"},
		"pinned, beside one that is not":    {facts(Workload{Needs: pinned, ID: "db", Pods: 20}, db("desk"), web(1), desk), "demand 21, target 1, missing 0"},
		"a bare pod on a machine that left": {facts(bare("desk")), "demand 1, target 0, missing 0"},
		"volumes on a machine that left":    {facts(Workload{ID: "db", Pods: 2, Anchored: 2}, db("desk")), "demand 2, target 0, missing 0"},
		"one more replica than volumes":     {facts(Workload{ID: "db", Pods: 2, Anchored: 1}, db("desk")), "demand 2, target 1, missing 1"},
		"anchored pods take up their node":  {facts(Workload{ID: "db", Pods: 1, Anchored: 1}, db("a"), web(8), node("a")), "demand 9, target 2, missing 1"},
		"but get no successor":              {facts(Workload{ID: "db", Pods: 1, Anchored: 1}, db("a"), ending(node("a"), time.Minute)), "demand 1, target 0, missing 0"},
		"a bare pod's node gets one":        {facts(bare("a"), ending(node("a"), time.Minute)), "demand 1, target 1, missing 1"},
	} {
		plan := Decide(row.facts, new(Memory))
		got := fmt.Sprintf("demand %d, target %d, missing %d", plan.Demand, plan.Target, plan.Missing)
		if plan.Capped {
			got += ", capped"
		}
		if plan.Unmatched {
			got += ", unmatched"
		}
		if got != row.want || len(plan.Add) != plan.Missing {
			t.Errorf("%s: %s with %d to add, want %s", name, got, len(plan.Add), row.want)
		}
	}
}

func TestSizes(t *testing.T) {
	memory := func(mib int64) Pod { return Pod{Needs: Needs{Size: Size{MemoryMiB: mib}}} }
	for name, row := range map[string]struct {
		facts    Facts
		failures int
		want     string
	}{
		"no requests":               {facts(bare("")), 0, "[{1 2048 20480}]"},
		"a large pod":               {facts(memory(100), refused(12500)), 0, "[{13 2048 20480}]"},
		"much memory":               {facts(memory(30000)), 0, "[{1 31744 20480}]"},
		"a template before its pod": {facts(Workload{Needs: cpu(1500), ID: "web", Pods: 2}), 0, "[{3 2048 20480}]"},
		"DaemonSets take a share":   {facts(refused(1000), func(f *Facts) { f.Overhead.MilliCPU = 100 }), 0, "[{2 2048 20480}]"},
		"a volume":                  {facts(Pod{Needs: Needs{Size: Size{DiskMiB: 40960}}}), 0, "[{1 2048 55296}]"},
		"together, up to a limit":   {facts(Workload{Needs: cpu(1000), ID: "web", Pods: 8}), 0, "[{4 2048 20480}]"},
		"dealt out":                 {facts(refused(3000), refused(2000), floor(3)), 0, "[{3 2048 20480} {2 2048 20480} {1 2048 20480}]"},
		"the pod of a lost node":    {facts(web(1), replica("gone", 3000)), 0, "[{3 2048 20480}]"},
		"after a failure":           {facts(refused(1000), refused(2000)), 1, "[{2 2048 20480}]"},
		"after another":             {facts(refused(1000), refused(2000)), 2, "[{1 2048 20480}]"},
	} {
		if got := fmt.Sprint(Decide(row.facts, &Memory{Failures: row.failures, FailedAt: ago(time.Hour)}).Add); got != row.want {
			t.Errorf("%s: got %s, want %s", name, got, row.want)
		}
	}
}

func moves(plan Plan) string {
	var all []string
	for _, name := range slices.Sorted(maps.Keys(plan.Cordon)) {
		all = append(all, fmt.Sprint("cordon ", name, " for ", plan.Cordon[name]))
	}
	for _, name := range plan.Keep {
		all = append(all, "keep "+name)
	}
	for _, pod := range plan.Evict {
		all = append(all, "evict "+pod.Name)
	}
	for _, name := range plan.Release {
		all = append(all, "release "+name)
	}
	return strings.Join(all, ", ")
}

func TestDrains(t *testing.T) {
	own, volumes := func(n *Node) { n.Own = true }, func(n *Node) { n.Volumes = true }
	anchored := with(replica("a", 0), func(p *Pod) { p.Name, p.Anchored, p.Particular = "db", true, true })
	leaving := with(replica("b", 0), func(p *Pod) { p.LeavesBy = ago(0) })
	old := func(name string) Node { return with(node(name), func(n *Node) { n.Outdated = true }) }
	upgrading := with(old("b"), func(n *Node) { n.Draining = api.DrainUpgrade })
	soon := ending(draining("a", api.DrainExpiry), 20*time.Minute)
	for name, row := range map[string]struct {
		facts Facts
		// held is for how long the cluster has been like that.
		held time.Duration
		want string
	}{
		"idle, within the hold":      {facts(node("a"), node("b")), hold - 1, ""},
		"idle for the hold":          {facts(node("a"), node("b"), joining("c"), Pod{Resident: true, Node: "a"}), hold, "cordon a for ScaleIn, cordon b for ScaleIn, cordon c for ScaleIn"},
		"idle, with a floor":         {facts(node("a"), node("b"), floor(1)), hold, "cordon b for ScaleIn"},
		"idle, with an own machine":  {facts(node("a"), with(node("b"), own)), hold, "cordon a for ScaleIn"},
		"idle, with a bound volume":  {facts(node("a"), with(node("b"), volumes)), hold, "cordon a for ScaleIn"},
		"surplus, within the hold":   {facts(web(1), node("a"), node("b"), replica("a", 0)), hold - 1, ""},
		"the emptiest goes first":    {facts(web(1), node("a"), node("b"), replica("b", 0)), hold, "cordon a for ScaleIn"},
		"then the newest, and alone": {facts(web(1), node("a"), node("b"), node("c"), replica("a", 0)), hold, "cordon c for ScaleIn"},
		"pods that fit elsewhere":    {facts(web(2), node("a"), node("b"), replica("a", 400), replica("b", 400)), hold, "cordon b for ScaleIn"},
		"pods that do not":           {facts(web(2), node("a"), node("b"), replica("a", 600), replica("b", 600)), hold, ""},
		"pods that cannot move":      {facts(node("a"), node("b"), bare("a"), bare("b")), hold, ""},
		"a young pod has no node":    {facts(node("a"), node("b"), bare("a"), Pod{Created: ago(hold - 1)}), hold, ""},
		"a pinned pod has no node":   {facts(node("a"), Pod{Needs: Needs{Particular: true}, Created: ago(0)}), hold, "cordon a for ScaleIn"},
		"an old pod has no node":     {facts(node("a"), node("b"), bare("a"), Pod{Created: ago(hold)}), hold, "cordon b for ScaleIn"},

		"cordoned, with pods":            {facts(web(1), node("a"), node("c"), draining("b", api.DrainScaleIn), replica("b", 0)), hold, "evict web-b"},
		"cordoned, as they shut down":    {facts(web(1), node("a"), draining("b", api.DrainScaleIn), leaving, Pod{Workload: "web", Created: ago(0)}), hold, ""},
		"cordoned, and one never ends":   {facts(draining("b", api.DrainScaleIn), with(leaving, func(p *Pod) { p.LeavesBy = ago(time.Minute) })), hold, "release b"},
		"a node boots for a refused pod": {facts(node("a"), bare("a"), with(refused(0), func(p *Pod) { p.Created = ago(time.Hour) }), joining("b")), hold, ""},
		"cordoned and vacant":            {facts(web(1), node("a"), draining("b", api.DrainScaleIn), Pod{Resident: true, Node: "b"}), hold, "release b"},
		"cordoned, and work arrives":     {facts(draining("a", api.DrainScaleIn), bare("")), hold, "keep a"},
		"cordoned, and a pod landed":     {facts(node("a"), draining("b", api.DrainScaleIn), bare("b")), hold, "keep b"},

		"ending, before the lead":       {facts(web(1), ending(node("a"), 31*time.Minute), replica("a", 0)), 0, ""},
		"ending, successor joins":       {facts(web(1), ending(node("a"), 20*time.Minute), replica("a", 0), joining("b")), 0, ""},
		"ending, successor is ready":    {facts(web(1), ending(node("a"), 20*time.Minute), replica("a", 0), node("b")), 0, "cordon a for Expiry"},
		"ending, no successor came":     {facts(web(1), ending(node("a"), 15*time.Minute), replica("a", 0)), 0, "cordon a for Expiry"},
		"ending, a Job may finish":      {facts(soon, replica("a", 0), bare("a"), node("b")), 0, "evict web-a"},
		"ending, but not for ever":      {facts(ending(soon, 15*time.Minute), bare("a"), node("b")), 0, "evict bare"},
		"ending and vacant":             {facts(soon), 0, "release a"},
		"ended, with a pod that stayed": {facts(ending(soon, 0), replica("a", 0)), 0, "release a"},

		"outdated, no successor yet":     {facts(web(2), old("a"), old("b"), replica("a", 0), replica("b", 0), floor(2)), 0, ""},
		"outdated, one at a time":        {facts(web(2), old("a"), old("b"), node("c"), replica("a", 0), replica("b", 0), floor(2)), 0, "cordon a for Upgrade"},
		"outdated, a Job may finish":     {facts(old("a"), upgrading, node("c"), replica("b", 0), bare("b"), floor(2)), 0, "evict web-b"},
		"outdated and vacant":            {facts(old("a"), upgrading, node("c"), floor(2)), 0, "release b"},
		"outdated, with a volume":        {facts(with(old("a"), volumes), anchored, node("c"), floor(2)), 0, ""},
		"outdated, and then rolled back": {facts(draining("b", api.DrainUpgrade), floor(1)), 0, "keep b"},

		"ended, with a volume": {facts(with(ending(soon, 0), volumes), anchored), 0, ""},
	} {
		memory := &Memory{IdleSince: ago(row.held), SurplusSince: ago(row.held)}
		if got := moves(Decide(row.facts, memory)); got != row.want {
			t.Errorf("%s: got %q, want %q", name, got, row.want)
		}
	}
}

func TestOneNodeGoesInEachHold(t *testing.T) {
	f, memory := facts(web(1), replica("a", 0), node("a"), node("b"), node("c")), new(Memory)
	var released []string
	for start := f.Now; f.Now.Sub(start) < 4*hold; f.Now = f.Now.Add(time.Second) {
		plan := Decide(f, memory)
		for i, n := range f.Nodes {
			if why := plan.Cordon[n.Name]; why != "" {
				f.Nodes[i].Draining = why
			}
		}
		for _, name := range plan.Release {
			released = append(released, fmt.Sprint(name, " after ", f.Now.Sub(start)))
			f.Nodes = slices.DeleteFunc(f.Nodes, func(n Node) bool { return n.Name == name })
		}
	}
	if got := strings.Join(released, ", "); got != "c after 2m1s, b after 4m1s" {
		t.Errorf("released %s", got)
	}
}

func TestPodThatNoNodeTakesRentsOnlyOne(t *testing.T) {
	f, memory := facts(node("a"), bare("a"), refused(0), node("b")), new(Memory)
	Decide(f, memory)
	f.Nodes = f.Nodes[:1]
	if plan := Decide(f, memory); plan.Missing != 0 {
		t.Errorf("once the empty node has gone, %d are missing", plan.Missing)
	}
	f.Now = f.Now.Add(hopelessTime)
	if plan := Decide(f, memory); plan.Missing != 1 {
		t.Errorf("an hour later, %d are missing", plan.Missing)
	}
}

func TestBackoff(t *testing.T) {
	f, memory := facts(bare("")), new(Memory)
	for _, want := range []time.Duration{15, 30, 60, 120, 240, 300, 300} {
		memory.Fail(f.Now, "no bid")
		f.Now = f.Now.Add(want*time.Second - 1)
		early := Decide(f, memory)
		f.Now = f.Now.Add(1)
		if late := Decide(f, memory); early.Missing != 1 || len(early.Add) != 0 || len(late.Add) != 1 {
			t.Fatalf("failure %d does not back off for %d s", memory.Failures, want)
		}
	}
	if Decide(facts(), memory); memory.Failures != 0 {
		t.Error("the end of demand does not reset the backoff")
	}
	memory.Fail(f.Now, "no bid")
	if memory.Join(); len(Decide(f, memory).Add) != 1 {
		t.Error("a join does not reset the backoff")
	}
}

// Whatever the cluster is like, no plan goes beyond the cap or below the floor, or gives up what must stay.
func TestPlansAreSafe(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	chance := func(in int) bool { return random.IntN(in) == 0 }
	for range 5000 {
		f := facts(web(random.IntN(30)), floor(random.IntN(3)), func(f *Facts) { f.Max = 1 + random.IntN(4) })
		for _, name := range []string{"a", "b", "c", "d"}[:random.IntN(5)] {
			n := []Node{node(name), node(name), joining(name), draining(name, api.DrainScaleIn)}[random.IntN(4)]
			n.Own, n.Volumes = n.Draining == "" && chance(4), chance(4)
			f.Nodes = append(f.Nodes, n)
			for range random.IntN(3) {
				f.Pods = append(f.Pods, []Pod{replica(name, random.Int64N(700)), bare(name), refused(random.Int64N(3000))}[random.IntN(3)])
			}
		}
		plan := Decide(f, &Memory{IdleSince: ago(hold), SurplusSince: ago(hold)})
		going := slices.Concat(plan.Release, slices.Collect(maps.Keys(plan.Cordon)))
		if len(plan.Add) > 0 && (len(f.Nodes)+len(plan.Add) > max(f.Max, f.Min) || len(going) > 0) || len(going) > 0 && len(f.Nodes)-len(going) < max(plan.Target, f.Min) {
			t.Fatalf("%+v gives %+v", f, plan)
		}
		for _, n := range f.Nodes {
			if slices.Contains(going, n.Name) && (n.Own || n.Volumes) || slices.Contains(plan.Release, n.Name) && !f.vacant(n) {
				t.Fatalf("%+v gives up node %s", f, n.Name)
			}
		}
	}
}
