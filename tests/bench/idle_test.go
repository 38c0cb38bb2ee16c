package bench

import (
	"fmt"
	"slices"
	"testing"
	"time"

	"github.com/berth/berth/tests/internal/rig"
)

// restTime lets every Go process make one of the collections that it makes every two minutes, and give back what that frees.
const restTime = 150 * time.Second

// idle has its rounds rest side by side, since none takes memory from another.
func idle(b *testing.B, r *report) {
	const against = "the stock members with their etcd"
	memory, cpu := r.row("An awake, idle cluster", "MiB", against), r.row("An awake, idle cluster's processes", "% of a core", against)
	daemonMemory, daemonCPU := r.row("The idle daemon", "MiB", ""), r.row("The idle daemon", "% of a core", "")
	d, empty := rig.NewHost(b).Serve(""), rig.NewHost(b).Serve("")
	var ours, stocks [][]int
	for round := range rounds(b) {
		name := fmt.Sprint("idle-", round)
		timeCreate(d, name)
		s := rig.NewStock(b).OnEtcd()
		s.StartAPIServer()
		s.StartControllers()
		ours, stocks = append(ours, processesOf(d.Object(name))), append(stocks, s.PIDs())
	}
	time.Sleep(restTime - cpuTime)
	var clocks []cpuClock
	for _, pids := range slices.Concat(ours, stocks, [][]int{{empty.Status.PID}}) {
		clocks = append(clocks, processes(b, pids...))
	}
	percents := cpuPercents(clocks...)
	daemonCPU.add(percents[2*len(ours)], 0)
	daemonMemory.add(rig.AnonymousMiB(b, empty.Status.PID), 0)
	share := (hostMiB(d) - hostMiB(empty)) / float64(len(ours))
	b.Logf("a cluster's share of the daemon and PostgreSQL is %.1f MiB", share)
	for round := range ours {
		memory.add(share+livingMiB(b, ours[round]), livingMiB(b, stocks[round]))
		cpu.add(percents[round], percents[len(ours)+round])
	}
}
