//go:build linux

package capacity

import (
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/berth/berth/appliance/config"
)

func TestStartsWaitForMemoryAndSmallOnesGoFirst(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var free atomic.Int64
		cfg := config.Default()
		cfg.Limits.KeepFree = 0
		meter := NewMeter(Options{Config: func() *config.Config { return cfg }, FreeMemory: func() (int64, error) { return free.Load(), nil }})
		meter.SetSpares(1, 1)
		queue := NewQueue(meter)
		join := func(stored int64) *Ticket {
			ticket := queue.Join()
			go func() { _ = ticket.WaitForMemory(t.Context(), stored) }()
			synctest.Wait()
			return ticket
		}
		large, small := join(100<<20), join(0)
		if !large.Starved() || !small.Starved() || !queue.Busy() || len(meter.Shortages()) != 1 {
			t.Fatal("on a full host, a start is not starved or the spares are not evicted")
		}
		free.Store(memoryToStart)
		time.Sleep(time.Second)
		if !large.Starved() || small.Queued() {
			t.Fatal("the small cluster does not go before one that does not fit")
		}
		// The small one has not taken its memory yet, so that must not be given twice.
		free.Store(2 * memoryToStart)
		time.Sleep(time.Second)
		if !large.Queued() {
			t.Fatal("reserved memory was given again")
		}
		free.Store(3 * memoryToStart)
		time.Sleep(time.Second)
		if large.Queued() {
			t.Fatal("the large cluster waits though it fits")
		}
	})
}
