//go:build linux

package service

import (
	"context"
	"sync"
)

// places counts what each account has open. The zero value is ready, and safe for concurrent use.
type places struct {
	mu    sync.Mutex
	taken map[string]int
}

// take holds a place until ctx ends, and reports whether the account had fewer than most.
func (p *places) take(ctx context.Context, account string, most int) bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.taken[account] >= most {
		return false
	}
	if p.taken == nil {
		p.taken = map[string]int{}
	}
	p.taken[account]++
	context.AfterFunc(ctx, func() {
		p.mu.Lock()
		defer p.mu.Unlock()
		if p.taken[account]--; p.taken[account] == 0 {
			delete(p.taken, account)
		}
	})
	return true
}
