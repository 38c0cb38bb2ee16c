package bench

import (
	"context"
	"encoding/json"
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"golang.org/x/sync/errgroup"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	typed "k8s.io/client-go/kubernetes/typed/core/v1"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/tests/internal/rig"
)

const (
	// few is how many clusters are asleep for the baseline.
	few = 5
	// overlap is how many clusters are made at once. Each spends part of its time waiting, for the disk or for its turn.
	overlap = 6
)

// A crowd is a daemon with many clusters, each of which it has started once.
type crowd struct {
	*rig.Daemon
	b *testing.B
	// first is asleep, except while it is timed.
	first *rig.Cluster
	// awake has a client for each cluster that stays so.
	awake []typed.ConfigMapInterface
}

// add makes the clusters with the numbers from one up to another, and returns the seconds that this took for each.
func (c *crowd) add(prefix string, from, to int, asleep bool) float64 {
	berth := func(args ...string) error {
		if result := c.Run(c.Command(rig.Binary(), args...)); result.Code != 0 {
			return fmt.Errorf("%v: %s%s", args, result.Stdout, result.Stderr)
		}
		return nil
	}
	began := time.Now()
	all, ctx := errgroup.WithContext(c.b.Context())
	all.SetLimit(overlap)
	for i := from; i < to && ctx.Err() == nil; i++ {
		if i%50 == 0 && i > from {
			fmt.Printf("%s: %d of %d after %s\n", prefix, i, to, time.Since(began).Round(time.Second))
		}
		all.Go(func() error {
			name := fmt.Sprint(prefix, "-", i)
			if err := berth("cluster", "create", name, "--wait"); err != nil || !asleep {
				return err
			}
			return berth("cluster", "sleep", name)
		})
	}
	rig.Check(c.b, all.Wait())
	return time.Since(began).Seconds() / float64(to-from)
}

// in returns the clusters that are in a phase.
func (c *crowd) in(phase api.Phase) []api.Cluster {
	var list api.ClusterList
	rig.Check(c.b, json.Unmarshal([]byte(c.Berth("cluster", "list", "-o", "json")), &list))
	return slices.DeleteFunc(list.Items, func(cluster api.Cluster) bool { return cluster.Phase() != phase })
}

// members returns the processes of the clusters that are awake.
func (c *crowd) members() (pids []int) {
	ready := c.in(api.PhaseReady)
	if len(ready) != len(c.awake) {
		c.b.Fatalf("%d clusters are Ready, want %d", len(ready), len(c.awake))
	}
	for _, cluster := range ready {
		pids = append(pids, processesOf(&cluster)...)
	}
	return pids
}

// diskMiB leaves out PostgreSQL's log, whose size follows the recent writes.
func (c *crowd) diskMiB() (size float64) {
	_, err := fmt.Sscan(c.Output(c.Command("du", "--summarize", "--block-size=1M", "--exclude=pg_wal", c.State)), &size)
	rig.Check(c.b, err)
	return size
}

// rest reports what the crowd takes while nobody asks for anything. It fails if a cluster's process ends meanwhile.
func (c *crowd) rest(r *report, with string) {
	members := c.members()
	time.Sleep(restTime - cpuTime)
	percents := cpuPercents(processes(c.b, c.Status.PID), postgresOf(c.Daemon), processes(c.b, members...))
	daemon := rig.AnonymousMiB(c.b, c.Status.PID)
	add := func(name string, mib, percent float64) {
		r.row(name+", with "+with, "MiB", "").add(mib, 0)
		r.row(name+", with "+with, "% of a core", "").add(percent, 0)
	}
	add("The idle daemon", daemon, percents[0])
	add("The idle PostgreSQL", hostMiB(c.Daemon)-daemon, percents[1])
	if len(members) > 0 {
		add("The idle clusters", livingMiB(c.b, members), percents[2])
	}
}

var timedSteps = []string{"Create", "Wake", "cluster get", "A new daemon that adopts the clusters"}

// timeSteps returns each round's seconds for each of timedSteps.
func (c *crowd) timeSteps() (all [][]float64) {
	for range rounds(c.b) {
		_, create := timeCreate(c.Daemon, "timed")
		c.Berth("cluster", "delete", "timed", "--wait")
		wake := timeWake(c.first)
		const gets = 10
		get := rig.Seconds(func() {
			for range gets {
				if text := c.Berth("cluster", "get", c.first.Name); !strings.Contains(text, "Sleeping") {
					c.b.Fatal(text)
				}
			}
		}) / gets
		before := c.members()
		adopt := rig.Seconds(func() {
			c.Reexecute()
			c.awaitAwake()
		})
		if !slices.Equal(c.members(), before) {
			c.b.Error("the new daemon has not adopted every process")
		}
		all = append(all, []float64{create, wake, get, adopt})
		time.Sleep(settleTime)
	}
	return all
}

// awaitAwake waits until each of those clusters has answered a request.
func (c *crowd) awaitAwake() {
	for _, maps := range c.awake {
		rig.Poll(c.b, func(ctx context.Context) error {
			_, err := maps.List(ctx, metav1.ListOptions{Limit: 1})
			return err
		})
	}
}

// density has one daemon run ASLEEP clusters and put them to sleep, and then keep AWAKE more running.
func density(b *testing.B, r *report) {
	asleep, awake := max(setting(b, "ASLEEP", 1000), few+1), setting(b, "AWAKE", 100)
	c := &crowd{Daemon: rig.NewHost(b).Serve(""), b: b}
	c.first, _ = timeCreate(c.Daemon, "asleep-0")
	c.Berth("cluster", "sleep", c.first.Name)
	c.add("asleep", 1, few, true)
	baseline := c.timeSteps()

	// The daemon that is measured is the one that ran the clusters, so whatever it failed to let go of counts.
	memory, disk, added := hostMiB(c.Daemon), c.diskMiB(), float64(asleep-few)
	r.row("Create and put to sleep, in bulk", "s each", "").add(c.add("asleep", few, asleep, true), 0)
	c.rest(r, fmt.Sprint(asleep, " asleep"))
	r.row("A sleeping cluster", "MiB", "").add((hostMiB(c.Daemon)-memory)/added, 0)
	r.row("A sleeping cluster's disk", "MiB", "").add((c.diskMiB()-disk)/added, 0)
	if left := c.Count("postgres", `SELECT count(*) FROM pg_stat_activity WHERE usename LIKE 'cluster%'`); left > 0 {
		b.Errorf("sleeping clusters hold %d connections", left)
	}

	c.add("awake", 0, awake, false)
	for i := range awake {
		c.awake = append(c.awake, configMaps(c.Reach(fmt.Sprint("awake-", i)).Config()))
	}
	with := fmt.Sprintf("%d asleep and %d awake", asleep, awake)
	c.rest(r, with)
	crowded := c.timeSteps()
	for i, step := range timedSteps {
		row := r.row(step+", with "+with, "s", fmt.Sprintf("the same with %d asleep", few))
		for round := range crowded {
			row.add(crowded[round][i], baseline[round][i])
		}
	}

	r.row("A stop of the daemon, with "+with, "s", "").add(rig.Seconds(c.Stop), 0)
	began := time.Now()
	c.Daemon = c.Serve("")
	r.row("Its next start, until it is ready", "s", "").add(time.Since(began).Seconds(), 0)
	c.awaitAwake()
	r.row("The same, until those that were awake have answered", "s", "").add(time.Since(began).Seconds(), 0)
	if got := len(c.in(api.PhaseSleeping)); got != asleep {
		b.Errorf("%d clusters are asleep, want %d", got, asleep)
	}
}
