package bench

import (
	"fmt"
	"os"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/prometheus/procfs"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/tests/internal/rig"
)

// cpuTime is how long idle processes are watched. Go's collector comes round once in it.
const cpuTime = 2 * time.Minute

// processesOf counts each process once, since members may share one.
func processesOf(cluster *api.Cluster) []int {
	return slices.Compact(slices.Sorted(slices.Values(rig.PIDs(cluster))))
}

// A cpuClock returns the processor time that something has taken so far, in seconds.
type cpuClock func() float64

// cpuSeconds includes the children that have ended.
func cpuSeconds(pid int) (float64, error) {
	const ticksPerSecond = 100
	process, err := procfs.NewProc(pid)
	if err != nil {
		return 0, err
	}
	stat, err := process.Stat()
	return stat.CPUTime() + float64(stat.CUTime+stat.CSTime)/ticksPerSecond, err
}

// processes fails once one of them has ended.
func processes(t testing.TB, pids ...int) cpuClock {
	return func() (sum float64) {
		for _, pid := range pids {
			seconds, err := cpuSeconds(pid)
			rig.Check(t, err)
			sum += seconds
		}
		return sum
	}
}

// postgresOf counts processes that come and go. The time of one that has ended is with its parent.
func postgresOf(d *rig.Daemon) cpuClock {
	return func() (sum float64) {
		pids, err := d.Group().Child("postgres").Processes()
		rig.Check(d.T, err)
		for _, pid := range pids {
			seconds, _ := cpuSeconds(pid)
			sum += seconds
		}
		return sum
	}
}

// cpuPercents returns how much of a core each takes in the next cpuTime.
func cpuPercents(clocks ...cpuClock) []float64 {
	percents := make([]float64, len(clocks))
	for i, clock := range clocks {
		percents[i] = clock()
	}
	time.Sleep(cpuTime)
	for i, clock := range clocks {
		percents[i] = 100 * (clock() - percents[i]) / cpuTime.Seconds()
	}
	return percents
}

// livingMiB returns the anonymous memory of processes, and fails if one has ended.
func livingMiB(t testing.TB, pids []int) (sum float64) {
	for _, pid := range pids {
		one := rig.AnonymousMiB(t, pid)
		if sum += one; one == 0 {
			t.Fatalf("process %d has ended", pid)
		}
	}
	return sum
}

// hostMiB returns the anonymous memory of a daemon and its PostgreSQL, whose processes share pages that count once.
func hostMiB(d *rig.Daemon) float64 {
	pids, err := d.Group().Child("postgres").Processes()
	rig.Check(d.T, err)
	sum := rig.AnonymousMiB(d.T, d.Status.PID)
	for _, pid := range pids {
		// One that has ended counts as none.
		text, _ := os.ReadFile(fmt.Sprintf("/proc/%d/smaps_rollup", pid))
		if _, rest, found := strings.Cut(string(text), "Pss_Anon:"); found {
			kib, err := strconv.ParseFloat(strings.Fields(rest)[0], 64)
			rig.Check(d.T, err)
			sum += kib / 1024
		}
	}
	return sum
}
