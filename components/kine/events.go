//go:build linux

package kine

import (
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/k3s-io/kine/pkg/server"
	core "k8s.io/api/core/v1"
	"k8s.io/client-go/kubernetes/scheme"
)

// The keys of an apiserver's Events lie between these.
const firstEvent, afterEvents = "/registry/events/", "/registry/events0"

// dropOldEvents deletes the Events whose time to live is over. Kine's timers start anew each time that a store opens, so they
// never fire in a cluster that sleeps more often than that.
func (b *backend) dropOldEvents(ctx context.Context) error {
	for from := firstEvent; ; {
		page, err := b.page(ctx, from, afterEvents, streamPage, 0, false)
		if err != nil {
			return fmt.Errorf("list the events: %w", err)
		} else if len(page) == 0 {
			return nil
		}
		for _, kv := range page {
			if from = kv.Key + "\x00"; !outlived(kv) {
				continue
			}
			if _, _, _, err := b.Delete(ctx, kv.Key, kv.ModRevision); err != nil {
				return fmt.Errorf("delete %s: %w", kv.Key, err)
			}
		}
	}
}

// outlived goes by an Event's own times, since the table has none. Kine's lease is a number of seconds.
func outlived(kv *server.KeyValue) bool {
	var event core.Event
	if _, _, err := scheme.Codecs.UniversalDeserializer().Decode(kv.Value, nil, &event); err != nil || kv.Lease <= 0 {
		return false
	}
	times := []time.Time{event.CreationTimestamp.Time, event.LastTimestamp.Time}
	if event.Series != nil {
		times = append(times, event.Series.LastObservedTime.Time)
	}
	return time.Since(slices.MaxFunc(times, time.Time.Compare)) > time.Duration(kv.Lease)*time.Second
}
