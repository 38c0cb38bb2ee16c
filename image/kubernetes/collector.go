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
	tightPercent, generousPercent = 25, 300
	// busyRate is how many bytes a second a process must allocate to count as busy.
	busyRate = 8 << 20
	// restInterval is how often a process at rest returns its free memory.
	restInterval = 20 * time.Second
)

// followLoad collects seldom while the process is busy, and keeps its heap small while it is not. It never returns.
func followLoad() {
	collected := make(chan struct{}, 1)
	afterEachCollection(collected)
	rest, busy := time.NewTimer(restInterval), true
	debug.SetGCPercent(generousPercent)
	for since, before := time.Now(), allocated(); ; since, before = time.Now(), allocated() {
		timed := false
		select {
		case <-collected:
		case <-rest.C:
			timed = true
		}
		fast := float64(allocated()-before) > busyRate*time.Since(since).Seconds()
		switch {
		case fast && !busy:
			busy = true
			debug.SetGCPercent(generousPercent)
		case timed && !fast:
			busy = false
			debug.SetGCPercent(tightPercent)
			began := time.Now()
			debug.FreeOSMemory()
			// A large heap takes long, and gets no more than a hundredth of the time.
			rest.Reset(max(restInterval, 100*time.Since(began)))
			continue
		}
		if fast {
			rest.Reset(restInterval)
		}
	}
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
