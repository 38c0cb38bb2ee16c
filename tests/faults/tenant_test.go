//go:build linux

package faults

import (
	"context"
	"fmt"
	"io"
	"runtime"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"
	typed "k8s.io/client-go/kubernetes/typed/core/v1"

	"github.com/berth/berth/tests/internal/rig"
)

const huge = 900 << 10

// flood has clients repeat something until stop is called. It passes on their errors, as far as those are taken.
func flood(clients int, do func(ctx context.Context, client, turn int) error) (failures <-chan error, stop func()) {
	ctx, cancel := context.WithCancel(context.Background())
	errs := make(chan error)
	var running sync.WaitGroup
	for client := range clients {
		running.Go(func() {
			for turn := 0; ctx.Err() == nil; turn++ {
				if err := do(ctx, client, turn); err != nil {
					select {
					case errs <- err:
					default:
					}
				}
			}
		})
	}
	return errs, func() { cancel(); running.Wait() }
}

func awaitFailure(t *testing.T, failures <-chan error, words string) {
	t.Helper()
	select {
	case err := <-failures:
		rig.Contains(t, err.Error(), words)
	case <-time.After(rig.Patience):
		t.Fatalf("nothing fails with %q", words)
	}
}

func TestTenantMeetsItsOwnLimits(t *testing.T) {
	d, ctx := serve(t, "limits: {writeRate: 1Mi}"), t.Context()
	greedy, neighbour := d.Create("greedy"), d.Create("neighbour").StartWriter()
	before, maps := d.Object("greedy"), configMaps(greedy.Config())

	t.Log("it floods")
	greedy.Kubectl("create", "configmap", "doomed")
	failures, stop := flood(16, func(ctx context.Context, client, _ int) error {
		return put(ctx, maps, fmt.Sprint("flood-", client), huge)
	})
	defer stop()
	awaitFailure(t, failures, "1.0 MiB a second that limits.writeRate allows")
	greedy.Kubectl("delete", "configmap", "doomed")
	neighbour.AwaitMore()
	stop()

	t.Log("it stores without end")
	d.Berth("config", "apply", d.File("limits: {storage: 80Mi, writeRate: 1Gi}"))
	d.Berth("cluster", "kubeconfig", "greedy") // this waits for a pass
	failures, stop = flood(1, func(ctx context.Context, _, turn int) error { return put(ctx, maps, fmt.Sprint("hoard-", turn), huge) })
	defer stop()
	awaitFailure(t, failures, "80 MiB that limits.storage allows")
	stop()
	neighbour.AwaitMore()
	checkUndisturbed(d, before)

	t.Log("when it is full it starts, lists in pages and deletes")
	d.Berth("cluster", "stop", "greedy", "--wait")
	d.Berth("cluster", "start", "greedy", "--wait")
	if count := strings.Count(greedy.Kubectl("get", "configmaps"), "\n"); count < 80 {
		t.Errorf("%d objects are listed", count)
	}
	rig.Check(t, maps.DeleteCollection(ctx, metav1.DeleteOptions{}, metav1.ListOptions{}))
	rig.Check(t, put(ctx, maps, "again", huge))
	neighbour.CheckKept()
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
// have a quarter of the processors, since the flood's clients and the daemon need theirs too.
func BenchmarkNeighbour(b *testing.B) {
	d := rig.NewHost(b).Serve(fmt.Sprintf("limits: {cpus: %g, storage: 64Mi}", float64(runtime.NumCPU())/4))
	greedy, neighbour := configMaps(d.Create("greedy").Config()), configMaps(d.Create("neighbour").Config())
	lister := kubernetes.NewForConfigOrDie(d.Reach("greedy").Config()).CoreV1().RESTClient()
	ratios := map[string][]float64{}
	for b.Loop() {
		for _, greed := range []struct {
			name string
			do   func(ctx context.Context, client, turn int) error
		}{
			{"flood", func(ctx context.Context, client, _ int) error {
				return put(ctx, greedy, fmt.Sprint("flood-", client), 1<<10)
			}},
			{"hoard", func(ctx context.Context, client, turn int) error {
				return put(ctx, greedy, fmt.Sprint("hoard-", client, "-", turn), huge)
			}},
			{"list", func(ctx context.Context, _, _ int) error {
				list, err := lister.Get().Resource("configmaps").Stream(ctx)
				if err != nil {
					return err
				}
				defer list.Close()
				_, err = io.Copy(io.Discard, list)
				return err
			}},
		} {
			calm := slowWrite(b, neighbour)
			_, stop := flood(16, greed.do)
			beside := slowWrite(b, neighbour)
			stop()
			ratios["ms-calm"], ratios["times-"+greed.name] = append(ratios["ms-calm"], 1000*calm), append(ratios["times-"+greed.name], beside/calm)
		}
		rig.Check(b, greedy.DeleteCollection(b.Context(), metav1.DeleteOptions{}, metav1.ListOptions{}))
	}
	for unit, values := range ratios {
		b.ReportMetric(rig.Median(values), unit)
	}
}
