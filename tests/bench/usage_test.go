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

// cpuTime is how long idle processes are watched. Most of what they do comes round within it.
const cpuTime = time.Minute

// processesOf counts each process once, since members may share one.
func processesOf(cluster *api.Cluster) []int {
	return slices.Compact(slices.Sorted(slices.Values(rig.PIDs(cluster))))
}

// cpuSeconds includes the children that have ended, and fails if one of the processes has.
func cpuSeconds(t testing.TB, pids []int) (sum float64) {
	const ticksPerSecond = 100
	for _, pid := range pids {
		process, err := procfs.NewProc(pid)
		rig.Check(t, err)
		stat, err := process.Stat()
		rig.Check(t, err)
		sum += stat.CPUTime() + float64(stat.CUTime+stat.CSTime)/ticksPerSecond
	}
	return sum
}

// cpuPercents returns how much of a core each set of processes takes in the next cpuTime.
func cpuPercents(t testing.TB, sets ...[]int) []float64 {
	percents := make([]float64, len(sets))
	for i, pids := range sets {
		percents[i] = cpuSeconds(t, pids)
	}
	time.Sleep(cpuTime)
	for i, pids := range sets {
		percents[i] = 100 * (cpuSeconds(t, pids) - percents[i]) / cpuTime.Seconds()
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
