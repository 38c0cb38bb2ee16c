//go:build linux

package ingress

import (
	"errors"
	"maps"
	"sync"
	"time"
)

// growthTime is how long a cluster that was woken may still be taking its memory.
const growthTime = time.Minute

// wakes keeps visitors from waking more clusters than the host has memory for. It is safe for concurrent use.
type wakes struct {
	// room returns nil if the host has that much for clusters that start.
	room func(clusters int, moreBytes int64) error

	mu     sync.Mutex
	recent map[string]reservation
}

type reservation struct {
	bytes int64
	at    time.Time
}

var errNoRoom = errors.New("the host lacks the memory to wake the cluster")

// reserve sets aside what an instance needs for its control plane, and bytes for its nodes. It can be repeated.
func (w *wakes) reserve(instance string, bytes int64) error {
	w.mu.Lock()
	defer w.mu.Unlock()
	maps.DeleteFunc(w.recent, func(_ string, r reservation) bool { return time.Since(r.at) > growthTime })
	if _, reserved := w.recent[instance]; reserved {
		return nil
	}
	total := bytes
	for _, r := range w.recent {
		total += r.bytes
	}
	if w.room(len(w.recent)+1, total) != nil {
		return errNoRoom
	}
	w.recent[instance] = reservation{bytes, time.Now()}
	return nil
}
