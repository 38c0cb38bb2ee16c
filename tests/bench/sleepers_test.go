package bench

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/berth/berth/tests/internal/rig"
)

const few, many = 20, 200

// dormitory returns a daemon with that many clusters asleep, and one of them.
func dormitory(b *testing.B, count int) (*rig.Daemon, *rig.Cluster) {
	// Starts spend part of their time waiting, so some overlap.
	const overlap = 4
	d := rig.NewHost(b).Serve("")
	first, _ := timeCreate(d, "sleeper-0")
	for i := 1; i < count+overlap; i++ {
		if i < count {
			d.Berth("cluster", "create", fmt.Sprint("sleeper-", i))
		}
		if i >= overlap {
			name := fmt.Sprint("sleeper-", i-overlap)
			d.AwaitReason(name, "ProcessGroupServing")
			d.Berth("cluster", "sleep", name)
		}
	}
	return d, first
}

// diskMiB leaves out PostgreSQL's log, whose size follows the recent writes.
func diskMiB(d *rig.Daemon) (size float64) {
	_, err := fmt.Sscan(d.Output(d.Command("du", "--summarize", "--block-size=1M", "--exclude=pg_wal", d.State)), &size)
	rig.Check(d.T, err)
	return size
}

func sleepers(b *testing.B, r *report) {
	baseline := fmt.Sprint("the same with ", few)
	with := func(name string) *row {
		return r.row(fmt.Sprintf("%s, with %d asleep", name, many), "s", baseline)
	}
	memory, disk := r.row("A sleeping cluster", "MiB", ""), r.row("A sleeping cluster's disk", "MiB", "")
	rows := [4]*row{with("Create"), with("Wake"), with("cluster get"), with("A restart of the daemon")}
	var daemons [2]*rig.Daemon
	var clusters [2]*rig.Cluster
	for i, count := range []int{many, few} {
		daemons[i], clusters[i] = dormitory(b, count)
	}
	// These are the daemons that ran the clusters, so whatever they failed to let go of counts.
	time.Sleep(restTime)
	disk.add((diskMiB(daemons[0])-diskMiB(daemons[1]))/(many-few), 0)
	for range rounds(b) {
		memory.add((hostMiB(daemons[0])-hostMiB(daemons[1]))/(many-few), 0)
		time.Sleep(time.Second)
	}
	if left := daemons[0].Count("postgres", `SELECT count(*) FROM pg_stat_activity WHERE usename LIKE 'cluster%'`); left > 0 {
		b.Errorf("sleeping clusters hold %d connections", left)
	}
	for range rounds(b) {
		var seconds [4][2]float64
		for i, d := range daemons {
			_, seconds[0][i] = timeCreate(d, "timed")
			d.Berth("cluster", "delete", "timed", "--wait")
			seconds[1][i] = timeWake(clusters[i])
			const gets = 10
			seconds[2][i] = rig.Seconds(func() {
				for range gets {
					if text := d.Berth("cluster", "get", "sleeper-1"); !strings.Contains(text, "Sleeping") {
						b.Fatal(text)
					}
				}
			}) / gets
			d.Stop()
			seconds[3][i] = rig.Seconds(func() { daemons[i] = d.Serve("") })
			time.Sleep(settleTime)
		}
		for i, row := range rows {
			row.add(seconds[i][0], seconds[i][1])
		}
	}
}
