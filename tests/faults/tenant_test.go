//go:build linux

package faults

import (
	"context"
	"fmt"
	"strings"
	"sync"
	"testing"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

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
	// The new limits are in force once the cluster takes more than the old rate allows at once.
	rig.Eventually(t, func() (err error) {
		for i := 0; i < 12 && err == nil; i++ {
			err = put(ctx, maps, "flood-0", huge)
		}
		return err
	})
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
