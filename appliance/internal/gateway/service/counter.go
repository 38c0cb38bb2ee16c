//go:build linux

package service

import (
	"context"
	"sync"
)

// OpenCounter counts what each account or address has open. The zero value is ready, and safe for concurrent use.
type OpenCounter struct {
	mu    sync.Mutex
	taken map[string]int
}

// Take counts one more for a key until ctx ends. It reports false, and counts nothing, if the key already has most.
func (c *OpenCounter) Take(ctx context.Context, key string, most int) bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.taken[key] >= most {
		return false
	}
	if c.taken == nil {
		c.taken = map[string]int{}
	}
	c.taken[key]++
	context.AfterFunc(ctx, func() {
		c.mu.Lock()
		defer c.mu.Unlock()
		if c.taken[key]--; c.taken[key] == 0 {
			delete(c.taken, key)
		}
	})
	return true
}
