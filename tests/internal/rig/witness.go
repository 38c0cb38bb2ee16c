//go:build linux

package rig

import (
	"context"
	"fmt"
	"slices"
	"sync"
	"testing"
	"time"

	core "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/client-go/kubernetes"
	typed "k8s.io/client-go/kubernetes/typed/core/v1"
)

// A Witness writes one ConfigMap after another and watches them come. It retries nothing, and takes no error.
type Witness struct {
	t    testing.TB
	maps typed.ConfigMapInterface
	// stop ends the writes, and leave the watch too.
	stop, leave func()

	mu            sync.Mutex
	written, seen []string
	slowest       time.Duration
}

// StartWitness returns one that runs until Finish, or until the test ends.
func (c *Cluster) StartWitness() *Witness {
	t, cfg := c.T, Strict(c.T, c.Config())
	w := &Witness{t: t, maps: kubernetes.NewForConfigOrDie(cfg).CoreV1().ConfigMaps("default")}
	before, err := w.maps.List(t.Context(), metav1.ListOptions{Limit: 1})
	Check(t, err)
	writing, stopWriting := context.WithCancel(context.Background())
	watching, stopWatching := context.WithCancel(context.Background())
	var writer, watcher sync.WaitGroup
	writer.Go(func() { w.write(writing) })
	watcher.Go(func() { w.watch(watching, before.ResourceVersion) })
	w.stop = func() { stopWriting(); writer.Wait() }
	w.leave = func() { w.stop(); stopWatching(); watcher.Wait() }
	t.Cleanup(w.leave)
	return w
}

func (w *Witness) write(until context.Context) {
	for ; until.Err() == nil; time.Sleep(20 * time.Millisecond) {
		began := time.Now()
		made, err := w.maps.Create(context.WithoutCancel(until), &core.ConfigMap{ObjectMeta: metav1.ObjectMeta{GenerateName: "write-"}}, metav1.CreateOptions{})
		if err != nil {
			w.t.Errorf("a write fails: %v", err)
			return
		}
		w.mu.Lock()
		w.written, w.slowest = append(w.written, made.Name), max(w.slowest, time.Since(began))
		w.mu.Unlock()
	}
}

// watch goes on from its last event whenever a stream ends in good order, as every client does.
func (w *Witness) watch(ctx context.Context, from string) {
	for ctx.Err() == nil {
		events, err := w.maps.Watch(ctx, metav1.ListOptions{ResourceVersion: from})
		if err != nil {
			return // the client has said so
		}
		for event := range events.ResultChan() {
			made, ok := event.Object.(*core.ConfigMap)
			if !ok || event.Type != watch.Added {
				if ctx.Err() == nil {
					w.t.Errorf("the watch gives %+v", event)
				}
				return
			}
			w.mu.Lock()
			if from = made.ResourceVersion; made.GenerateName != "" {
				w.seen = append(w.seen, made.Name)
			}
			w.mu.Unlock()
		}
	}
}

// Finish ends the writing, and waits until the watch has given each write once and in order.
func (w *Witness) Finish() (slowest time.Duration) {
	w.t.Helper()
	w.stop()
	defer w.leave()
	Eventually(w.t, func() error {
		w.mu.Lock()
		defer w.mu.Unlock()
		if !w.t.Failed() && (len(w.written) == 0 || !slices.Equal(w.written, w.seen)) {
			return fmt.Errorf("%d writes are acknowledged, and the watch gave %d", len(w.written), len(w.seen))
		}
		return nil
	})
	return w.slowest
}

// Writes returns how many have been acknowledged.
func (w *Witness) Writes() int {
	w.mu.Lock()
	defer w.mu.Unlock()
	return len(w.written)
}
