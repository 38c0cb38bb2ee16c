//go:build linux

package faults

import (
	"fmt"
	"regexp"
	"strconv"
	"testing"
	"time"

	"k8s.io/client-go/rest"

	"github.com/berth/berth/tests/internal/rig"
)

// usage is what a daemon keeps open.
type usage struct {
	goroutines int
	// connections are those to PostgreSQL, and files all other descriptors.
	connections, files int
}

// measureUsage returns the medians of two seconds, since single samples also count whatever the daemon is just doing.
// The caller keeps the client, since each new one would add a connection to the counts.
func measureUsage(d *rig.Daemon, control rest.Interface) usage {
	t, ctx := d.T, d.T.Context()
	postgres := d.Database("postgres")
	defer postgres.Close(ctx)
	var goroutines, connections, files []float64
	for range 11 {
		time.Sleep(200 * time.Millisecond)
		metrics, err := control.Get().AbsPath("/metrics").DoRaw(ctx)
		rig.Check(t, err)
		gauge := func(name string) float64 {
			value, err := strconv.ParseFloat(string(regexp.MustCompile(`(?m)^` + name + ` (\d+)$`).FindSubmatch(metrics)[1]), 64)
			rig.Check(t, err)
			return value
		}
		var open float64
		rig.Check(t, postgres.QueryRow(ctx, `SELECT count(*) FROM pg_stat_activity WHERE backend_type = 'client backend' AND pid <> pg_backend_pid()`).Scan(&open))
		goroutines, connections, files = append(goroutines, gauge("go_goroutines")), append(connections, open), append(files, gauge("process_open_fds")-open)
	}
	return usage{goroutines: int(rig.Median(goroutines)), connections: int(rig.Median(connections)), files: int(rig.Median(files))}
}

func TestRoundsOfCreateAndDeleteLeakNothing(t *testing.T) {
	// The count of a daemon at rest varies by one. There are more rounds than this allows for, so one leak in each round fails.
	const slack = 2
	d := serve(t, "")
	census, control := d.Census(), d.Admin().Client().RESTClient()
	round := func() {
		d.Create("demo").Kubectl("create", "configmap", "brief")
		d.Berth("cluster", "delete", "demo", "--wait")
	}
	// The first round starts what the daemon starts only once. Some goroutines of a deleted cluster end seconds after it,
	// and counting those would leave room for as many leaks.
	round()
	first := measureUsage(d, control)
	rig.Eventually(t, func() error {
		earlier := first
		if first = measureUsage(d, control); first.goroutines != earlier.goroutines || first.files != earlier.files {
			return fmt.Errorf("the daemon does not come to rest: it had %+v, and has %+v", earlier, first)
		}
		return nil
	})

	rounds := size(2*slack, 99)
	for range rounds {
		round()
	}
	checkCensus(d, census)
	rig.Eventually(t, func() error {
		now := measureUsage(d, control)
		if now.goroutines > first.goroutines+slack || now.files > first.files+slack || now.connections > first.connections+slack {
			return fmt.Errorf("in %d rounds the daemon went from %+v to %+v", rounds, first, now)
		}
		return nil
	})
}
