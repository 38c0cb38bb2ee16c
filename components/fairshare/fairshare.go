// Package fairshare charges each cluster for the work that the daemon and PostgreSQL do for it, which no cgroup can see.
//
// That work is reckoned from requests and bytes, so it also counts on an external PostgreSQL. While other clusters have
// requests too, one that is over its share has its work spaced out evenly. A cgroup would instead let it take every
// processor for a part of each period. Nothing is ever refused, and a cluster that is alone never waits.
package fairshare

import (
	"context"
	"maps"
	"sync"
	"time"

	"github.com/berth/berth/internal/sleep"
)

const (
	// outsidePart is how much of a busy cluster's work is done outside its cgroup.
	outsidePart = 1.0 / 3
	// memory is how long a cluster counts as asking after a request, and as busy after it was over its share.
	memory = time.Second
	// burst is how much of its share a cluster may save up.
	burst = 100 * time.Millisecond
	// maxWait bounds a wait, and a cluster's debt.
	maxWait = 5 * time.Second
	// maxUnheld bounds the debt for work that waits little or not at all, so that a cluster's own controllers and watches cannot
	// shut its clients out.
	maxUnheld = time.Second
)

// Options describe the host.
type Options struct {
	// Processors is how many it has, and Limit how many one cluster may use.
	Processors int
	Limit      func() float64
	// Waited is told of each wait.
	Waited func(time.Duration)
}

// Host has the accounts of one appliance's clusters. It and they are safe for concurrent use.
type Host struct {
	options Options

	mu sync.Mutex
	// last had the newest request, at lastAt. otherAt is when any other account had its newest.
	last            *Account
	lastAt, otherAt time.Time
	// busy says when accounts were last over their share.
	busy map[*Account]time.Time
}

// NewHost returns a host on which nobody has asked yet.
func NewHost(options Options) *Host { return &Host{options: options, busy: map[*Account]time.Time{}} }

// Account is one cluster's. A nil one is charged nothing.
type Account struct {
	host *Host
	// paidAt is when its share will have covered all its work so far. The host's mutex guards it.
	paidAt time.Time
}

// NewAccount returns one without debt, which needs no closing. A nil host returns nil.
func (h *Host) NewAccount() *Account {
	if h == nil {
		return nil
	}
	return &Account{host: h}
}

// Admit is Wait for a client's request, which also has the other clusters keep to their shares for a while.
func (a *Account) Admit(ctx context.Context, work time.Duration) {
	if a == nil {
		return
	}
	h := a.host
	h.mu.Lock()
	if h.last != a {
		h.last, h.otherAt = a, h.lastAt
	}
	h.lastAt = time.Now()
	h.mu.Unlock()
	a.Wait(ctx, work, maxWait)
}

// Wait charges an amount of processor time, and returns when the work before it is paid for, after patience, or when ctx ends.
func (a *Account) Wait(ctx context.Context, work, patience time.Duration) {
	if a == nil {
		return
	}
	if pause := min(a.book(work, max(patience, maxUnheld)), patience); pause > 0 {
		a.host.options.Waited(pause)
		sleep.For(ctx, pause)
	}
}

// Charge is for work that cannot wait. What comes after it waits instead.
func (a *Account) Charge(work time.Duration) {
	if a != nil {
		a.book(work, maxUnheld)
	}
}

// book adds work to the debt, as far as maxDebt allows, and returns the debt from before.
func (a *Account) book(work, maxDebt time.Duration) time.Duration {
	h := a.host
	h.mu.Lock()
	defer h.mu.Unlock()
	now, rivalAt := time.Now(), h.lastAt
	if h.last == a {
		rivalAt = h.otherAt
	}
	if now.Sub(rivalAt) > memory {
		a.paidAt = time.Time{}
		return 0
	}
	debt := max(a.paidAt.Sub(now), -burst)
	if debt > 0 {
		h.busy[a] = now
	}
	added := time.Duration(float64(work) / (outsidePart * h.share(now)))
	a.paidAt = now.Add(max(debt, min(debt+added, maxDebt)))
	return debt
}

// share returns how many processors a cluster may use. The busy ones divide the host, and leave one part to all the calm ones.
// The caller must hold mu.
func (h *Host) share(now time.Time) float64 {
	maps.DeleteFunc(h.busy, func(_ *Account, at time.Time) bool { return now.Sub(at) > memory })
	return min(h.options.Limit(), float64(h.options.Processors)/float64(max(len(h.busy), 1)+1))
}
