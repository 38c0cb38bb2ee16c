package bench

import (
	"fmt"
	"testing"
	"time"

	"github.com/prometheus/procfs"

	"github.com/berth/berth/tests/internal/rig"
)

// restTime lets every Go process make one of the collections that it makes every two minutes, and give back what that frees.
const restTime = 150 * time.Second

func cpuSeconds(t testing.TB, pid int) float64 {
	process, err := procfs.NewProc(pid)
	rig.Check(t, err)
	stat, err := process.Stat()
	rig.Check(t, err)
	return stat.CPUTime()
}

// idle has its rounds rest side by side, since none takes memory from another.
func idle(b *testing.B, r *report) {
	const against = "the stock members with their etcd"
	awake := [2]*row{r.row("An awake, idle cluster", "MiB", against), r.row("The same with saveMemory", "MiB", against)}
	daemonMemory := r.row("The idle daemon", "MiB", "")
	daemonCPU := r.row("The idle daemon", "% of a core", "")
	hosts, empty := [2]*rig.Daemon{rig.NewHost(b).Serve(""), rig.NewHost(b).Serve(saveMemory)}, rig.NewHost(b).Serve("")
	var stocks []*stock
	for round := range rounds {
		for _, d := range hosts {
			timeCreate(d, fmt.Sprint("idle-", round))
		}
		s := newStock(b).onEtcd()
		s.start()
		s.startControllers()
		stocks = append(stocks, s)
	}
	for range rounds {
		before := cpuSeconds(b, empty.Status.PID)
		time.Sleep(restTime / rounds)
		daemonCPU.add(100*(cpuSeconds(b, empty.Status.PID)-before)/(restTime/rounds).Seconds(), 0)
		daemonMemory.add(rig.AnonymousMiB(b, empty.Status.PID), 0)
	}
	for i, d := range hosts {
		share := (hostMiB(d) - hostMiB(empty)) / rounds
		for round, s := range stocks {
			sum := share
			for _, member := range d.Object(fmt.Sprint("idle-", round)).Status.Members {
				one := rig.AnonymousMiB(b, int(member.PID))
				if sum += one; round == 0 {
					b.Logf("%s: %s has %.0f MiB, and the cluster's share of the host is %.0f", awake[i].Name, member.Name, one, share)
				}
			}
			awake[i].add(sum, s.memoryMiB())
		}
	}
}
