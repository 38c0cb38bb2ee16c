//go:build linux

package faults

import (
	"context"
	"fmt"
	"io"
	"log"
	"os"
	"runtime"
	"slices"
	"strconv"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"k8s.io/client-go/kubernetes"
	typed "k8s.io/client-go/kubernetes/typed/core/v1"
	"k8s.io/client-go/tools/clientcmd"

	"github.com/berth/berth/tests/internal/rig"
)

// greedVariable turns the test binary into a greedy tenant's clients.
const greedVariable = "BERTH_TEST_GREED"

// press floods the cluster of $KUBECONFIG until the standard input ends, and prints how many answers it had.
func press(greed string) {
	cfg, err := clientcmd.BuildConfigFromFlags("", os.Getenv("KUBECONFIG"))
	if err != nil {
		log.Fatal(err)
	}
	cfg.QPS = -1
	maps, lister := configMaps(cfg), kubernetes.NewForConfigOrDie(cfg).CoreV1().RESTClient()
	var answers atomic.Int64
	flood(16, func(ctx context.Context, client, turn int) error {
		defer answers.Add(1)
		switch greed {
		case "flood":
			return put(ctx, maps, fmt.Sprint("flood-", client), 1<<10)
		case "hoard":
			return put(ctx, maps, fmt.Sprint("hoard-", client, "-", turn), huge)
		}
		list, err := lister.Get().Resource("configmaps").Stream(ctx)
		if err != nil {
			return err
		}
		defer list.Close()
		_, err = io.Copy(io.Discard, list)
		return err
	})
	_, _ = io.Copy(io.Discard, os.Stdin)
	fmt.Println(answers.Load())
}

// beside does something while a cluster is pressed on, and returns the answers a second that its clients had.
// A tenant's clients are on other machines, so these get only the processor time that nothing else wants.
func beside(b *testing.B, c *rig.Cluster, greed string, do func()) float64 {
	self, err := os.Executable()
	rig.Check(b, err)
	cmd, answers := c.Command("chrt", "--idle", "0", self), new(strings.Builder)
	cmd.Env, cmd.Stdout, cmd.Stderr = append(cmd.Env, greedVariable+"="+greed, "KUBECONFIG="+c.Kubeconfig), answers, os.Stderr
	input, err := cmd.StdinPipe()
	rig.Check(b, err)
	c.Start(cmd)
	seconds := rig.Seconds(do)
	rig.Check(b, input.Close())
	rig.Check(b, cmd.Wait())
	count, err := strconv.ParseFloat(strings.TrimSpace(answers.String()), 64)
	rig.Check(b, err)
	return count / seconds
}

// slowWrite returns the 99th percentile of small writes that come 100 to the second at most.
func slowWrite(b *testing.B, maps typed.ConfigMapInterface) float64 {
	var seconds []float64
	for range 500 {
		time.Sleep(10 * time.Millisecond)
		seconds = append(seconds, rig.Seconds(func() { rig.Check(b, put(b.Context(), maps, "timed", 1<<10)) }))
	}
	slices.Sort(seconds)
	return seconds[len(seconds)*99/100]
}

// BenchmarkNeighbour compares a cluster's slow writes beside each kind of greed with those beside none. Each cluster may
// have a quarter of the processors, since the daemon and PostgreSQL need theirs too.
func BenchmarkNeighbour(b *testing.B) {
	d := rig.NewHost(b).Serve(fmt.Sprintf("limits: {cpus: %g, storage: 64Mi}", float64(runtime.NumCPU())/4))
	greedy, neighbour := d.Create("greedy"), configMaps(d.Create("neighbour").Config())
	figures := map[string][]float64{}
	add := func(unit string, value float64) { figures[unit] = append(figures[unit], value) }
	for b.Loop() {
		for _, greed := range []string{"flood", "hoard", "list"} {
			calm := slowWrite(b, neighbour)
			add("ms-calm", 1000*calm)
			add(greed+"-answers/s", beside(b, greedy, greed, func() { add("times-"+greed, slowWrite(b, neighbour)/calm) }))
		}
		greedy.Kubectl("delete", "--raw", "/api/v1/namespaces/default/configmaps")
	}
	for unit, values := range figures {
		b.ReportMetric(rig.Median(values), unit)
	}
}
