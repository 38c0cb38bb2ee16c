//go:build linux

package gateway

import (
	"cmp"
	"context"
	"sync"
	"time"

	"k8s.io/utils/lru"
)

const (
	maxHandles       = 8192
	maxHandleLookups = 4
	handleLife       = 10 * time.Minute
	handleTimeout    = 10 * time.Second
)

// Handles names accounts for people to read. No caller waits for a lookup, since an account's own server answers those.
type Handles struct {
	servers *Servers
	known   *lru.Cache

	mu      sync.Mutex
	looking map[string]bool
}

type knownHandle struct {
	handle string
	at     time.Time
}

// NewHandles looks accounts up on the networks of the gateways that are open.
func NewHandles(servers *Servers) *Handles {
	return &Handles{servers: servers, known: lru.New(maxHandles), looking: map[string]bool{}}
}

// Of returns an account's handle, or its DID while none is known.
func (h *Handles) Of(did string) string {
	entry, _ := h.known.Get(did)
	known, _ := entry.(knownHandle)
	h.mu.Lock()
	defer h.mu.Unlock()
	if did != "" && time.Since(known.at) > handleLife && !h.looking[did] && len(h.looking) < maxHandleLookups {
		h.looking[did] = true
		go h.lookUp(did)
	}
	return cmp.Or(known.handle, did)
}

func (h *Handles) lookUp(did string) {
	ctx, cancel := context.WithTimeout(context.Background(), handleTimeout)
	defer cancel()
	var handle string
	for _, open := range h.servers.List() {
		if handle = open.network.HandleOf(ctx, did); handle != "" {
			break
		}
	}
	h.known.Add(did, knownHandle{handle, time.Now()})
	h.mu.Lock()
	defer h.mu.Unlock()
	delete(h.looking, did)
}
