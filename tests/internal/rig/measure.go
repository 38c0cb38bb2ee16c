//go:build linux

package rig

import (
	"slices"
	"testing"
	"time"

	"github.com/prometheus/procfs"
)

// AnonymousMiB returns the memory of some processes that no file backs. Those that have ended count as none.
func AnonymousMiB(t testing.TB, pids ...int) (sum float64) {
	t.Helper()
	proc, err := procfs.NewDefaultFS()
	Check(t, err)
	for _, pid := range pids {
		if process, err := proc.Proc(pid); err == nil {
			status, _ := process.NewStatus()
			sum += float64(status.RssAnon) / (1 << 20)
		}
	}
	return sum
}

// Measure returns how long work takes, and the daemon's highest anonymous memory meanwhile.
func (d *Daemon) Measure(work func()) (seconds, peakMiB float64) {
	stop, peak := make(chan struct{}), make(chan float64, 1)
	go func() {
		for most, tick := 0.0, time.Tick(10*time.Millisecond); ; {
			most = max(most, AnonymousMiB(d.T, d.Status.PID))
			select {
			case <-stop:
				peak <- most
				return
			case <-tick:
			}
		}
	}()
	func() {
		defer close(stop)
		seconds = Seconds(work)
	}()
	return seconds, <-peak
}

// Seconds returns how long work takes.
func Seconds(work func()) float64 {
	began := time.Now()
	work()
	return time.Since(began).Seconds()
}

// Median returns the middle one of some values.
func Median(values []float64) float64 { return slices.Sorted(slices.Values(values))[len(values)/2] }
