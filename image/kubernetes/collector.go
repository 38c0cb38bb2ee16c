//go:build linux

package main

import (
	"runtime"
	"runtime/debug"
	"runtime/metrics"
	"time"
)

const (
	// The heap may grow by these percentages between two collections.
	tightPercent, generousPercent = 20, 300
	// busyRate is how many bytes a second a process must allocate to count as busy.
	busyRate = 4 << 20
	// calmTime is how long it must have stayed below that rate to count as idle.
	calmTime = 10 * time.Second
)

// followLoad collects seldom while the process is busy, and keeps its heap small while it is not. It never returns.
func followLoad() {
	collected := make(chan struct{}, 1)
	afterEachCollection(collected)
	for {
		debug.SetGCPercent(generousPercent)
		for isBusyUntil(time.After(calmTime)) {
		}
		debug.SetGCPercent(tightPercent)
		// It takes two collections to empty the pools of reusable buffers.
		runtime.GC()
		debug.FreeOSMemory()
		for <-collected; !isBusyUntil(collected); {
		}
	}
}

// isBusyUntil waits for an event, and reports whether the process was busy meanwhile.
func isBusyUntil[T any](event <-chan T) bool {
	since, before := time.Now(), allocated()
	<-event
	return float64(allocated()-before) > busyRate*time.Since(since).Seconds()
}

// afterEachCollection signals on a channel, so that an idle process needs no timer to notice that it has become busy.
func afterEachCollection(collected chan<- struct{}) {
	runtime.AddCleanup(new(*int), func(collected chan<- struct{}) {
		select {
		case collected <- struct{}{}:
		default:
		}
		afterEachCollection(collected)
	}, collected)
}

func allocated() uint64 {
	sample := []metrics.Sample{{Name: "/gc/heap/allocs:bytes"}}
	metrics.Read(sample)
	return sample[0].Value.Uint64()
}
