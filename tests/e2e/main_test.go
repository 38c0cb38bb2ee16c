//go:build linux

// Package e2e drives the built binary and a real kubectl, as a user would.
package e2e

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	core "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/tests/internal/rig"
)

func TestMain(m *testing.M) { rig.Main(m) }

// serve starts a daemon on a new host, beside the other tests.
func serve(t *testing.T, config string) *rig.Daemon {
	t.Helper()
	t.Parallel()
	return rig.NewHost(t).Serve(config)
}

func berthFails(h *rig.Host, commandLine string, words ...string) {
	h.T.Helper()
	h.Fails(h.Command(rig.Binary(), strings.Fields(commandLine)...), words...)
}

func contains(t testing.TB, text string, words ...string) {
	t.Helper()
	for _, word := range words {
		if !strings.Contains(text, word) {
			t.Errorf("want %q in:\n%s", word, text)
		}
	}
}

func pids(cluster *api.Cluster) (all []int) {
	for _, member := range cluster.Status.Members {
		all = append(all, int(member.PID))
	}
	return all
}

// A writer creates ConfigMaps without pause, and remembers those that were acknowledged.
type writer struct {
	cluster *rig.Cluster
	stop    func()

	mu    sync.Mutex
	acked []string
}

func startWriter(cluster *rig.Cluster) *writer {
	ctx, cancel := context.WithCancel(context.Background())
	var running sync.WaitGroup
	w := &writer{cluster: cluster, stop: func() { cancel(); running.Wait() }}
	maps := cluster.Client().CoreV1().ConfigMaps("default")
	for range 3 {
		running.Go(func() {
			for ; ctx.Err() == nil; time.Sleep(20 * time.Millisecond) {
				made, err := maps.Create(ctx, &core.ConfigMap{ObjectMeta: metav1.ObjectMeta{GenerateName: "write-"}}, metav1.CreateOptions{})
				if err == nil {
					w.mu.Lock()
					w.acked = append(w.acked, made.Name)
					w.mu.Unlock()
				}
			}
		})
	}
	cluster.T.Cleanup(w.stop)
	return w
}

func (w *writer) written() []string {
	w.mu.Lock()
	defer w.mu.Unlock()
	return slices.Clone(w.acked)
}

// awaitMore returns when further writes have been acknowledged.
func (w *writer) awaitMore() {
	w.cluster.T.Helper()
	want := len(w.written()) + 20
	rig.Eventually(w.cluster.T, func() error {
		if got := len(w.written()); got < want {
			return fmt.Errorf("%d writes are acknowledged, want %d", got, want)
		}
		return nil
	})
}

// checkKept ends the writing, and looks for each acknowledged write.
func (w *writer) checkKept() {
	w.cluster.T.Helper()
	w.stop()
	found := strings.Fields(w.cluster.Kubectl("get", "configmaps", "-o", "name"))
	for _, name := range w.written() {
		if !slices.Contains(found, "configmap/"+name) {
			w.cluster.T.Errorf("the acknowledged write %s is lost", name)
		}
	}
}
