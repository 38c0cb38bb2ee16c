//go:build linux

package hostload

import (
	"context"
	"testing"
	"testing/synctest"
	"time"

	"github.com/prometheus/procfs"
)

func TestBusyShare(t *testing.T) {
	before := procfs.CPUStat{User: 10, Idle: 10, Iowait: 5}
	for after, want := range map[procfs.CPUStat]float64{
		before: 0,
		{User: 11, Guest: 1, Idle: 13, Iowait: 5}: 0.25,
		{User: 12, Idle: 10, Iowait: 4}:           1, // the kernel may count iowait backwards
	} {
		if got := busyShare(before, after); got != want {
			t.Errorf("up to %+v the share is %v, want %v", after, got, want)
		}
	}
}

func TestHistoryKeepsTenMinutes(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		ctx, cancel := context.WithTimeout(t.Context(), 11*time.Minute+time.Second)
		defer cancel()
		history := History{Dir: t.TempDir()}
		history.Keep(ctx)
		samples, err := history.Samples()
		if err != nil || len(samples) != kept || time.Since(samples[0].At) != 10*time.Minute-time.Second {
			t.Fatalf("there are %d samples: %v", len(samples), err)
		}
		for _, share := range []Share{samples[0].CPU, samples[0].Memory, samples[0].Disk} {
			if share.Used < 0 || share.Used > share.Total || share.Total == 0 {
				t.Errorf("the first sample is %+v", samples[0])
			}
		}
	})
}
