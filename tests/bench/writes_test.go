package bench

import (
	"slices"
	"sync/atomic"
	"testing"
	"time"

	"golang.org/x/sync/errgroup"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/client-go/rest"

	"github.com/berth/berth/tests/internal/rig"
)

const (
	writeTime = 3 * time.Second
	// watchedWrites has five beyond the 99th percentile.
	watchedWrites = 500
)

// createsPerSecond gives each client a connection of its own.
func createsPerSecond(b *testing.B, cfg *rest.Config, clients int) float64 {
	cfg = rig.Strict(b, cfg)
	var all errgroup.Group
	var count atomic.Int64
	var began time.Time
	connected := make(chan struct{})
	for range clients {
		maps := configMaps(cfg)
		rig.Check(b, read(b.Context(), maps))
		all.Go(func() (err error) {
			for <-connected; err == nil && time.Since(began) < writeTime; count.Add(1) {
				err = create(b.Context(), maps, newName())
			}
			return err
		})
	}
	began = time.Now()
	close(connected)
	rig.Check(b, all.Wait())
	return float64(count.Load()) / time.Since(began).Seconds()
}

// eventDelay returns the 99th percentile, in milliseconds, from the start of a write until another client has its event.
func eventDelay(b *testing.B, cfg *rest.Config) float64 {
	writer, watcher := configMaps(cfg), configMaps(cfg)
	before, err := writer.List(b.Context(), metav1.ListOptions{Limit: 1})
	rig.Check(b, err)
	events, err := watcher.Watch(b.Context(), metav1.ListOptions{ResourceVersion: before.ResourceVersion})
	rig.Check(b, err)
	defer events.Stop()
	var delays []float64
	for range watchedWrites {
		var write errgroup.Group
		delays = append(delays, 1000*rig.Seconds(func() {
			write.Go(func() error { return create(b.Context(), writer, newName()) })
			if event := <-events.ResultChan(); event.Type != watch.Added {
				b.Fatalf("the watch gives %+v", event)
			}
		}))
		rig.Check(b, write.Wait())
	}
	slices.Sort(delays)
	return delays[len(delays)*99/100]
}

func writes(b *testing.B, r *report) {
	manyToEtcd := r.row("Creates, 64 clients", "/s", "an apiserver on etcd")
	manyToKine := r.row("Creates, 64 clients", "/s", "an apiserver on stock kine")
	oneToEtcd := r.row("Creates, 1 client", "/s", "an apiserver on etcd")
	oneToKine := r.row("Creates, 1 client", "/s", "an apiserver on stock kine")
	delayToKine := r.row("Write to watch event, p99", "ms", "an apiserver on stock kine")
	d := rig.NewHost(b).Serve("")
	ours, _ := timeCreate(d, "busy")
	etcd, kine := rig.NewStock(b).OnEtcd(), rig.NewStock(b).OnKine(d)
	etcd.StartAPIServer()
	kine.StartAPIServer()
	planes := [3]*rest.Config{ours.Config(), etcd.User, kine.User}
	for round := range rounds(b) {
		var many, one, delay [3]float64
		for turn := range planes {
			i := (round + turn) % len(planes)
			time.Sleep(time.Second)
			delay[i], one[i], many[i] = eventDelay(b, planes[i]), createsPerSecond(b, planes[i], 1), createsPerSecond(b, planes[i], 64)
		}
		manyToEtcd.add(many[0], many[1])
		manyToKine.add(many[0], many[2])
		oneToEtcd.add(one[0], one[1])
		oneToKine.add(one[0], one[2])
		delayToKine.add(delay[0], delay[2])
	}
}
