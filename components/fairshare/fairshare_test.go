package fairshare_test

import (
	"context"
	"math"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/berth/berth/components/fairshare"
)

// The tests run on synctest's clock, so their times are exact. At this much work, a share of one processor has 1,000 requests a second.
const work = time.Second / 3000

func newHost(processors int, limit float64) *fairshare.Host {
	return fairshare.NewHost(fairshare.Options{Processors: processors, Limit: func() float64 { return limit }, Waited: func(time.Duration) {}})
}

// A load is one cluster's clients, each of which takes a while for an answer and then asks again.
type load struct {
	clients int
	answer  time.Duration

	requests, waits atomic.Int64
}

func greedy(clients int) *load { return &load{clients: clients, answer: time.Millisecond} }

func calm() *load { return &load{clients: 1, answer: 100 * time.Millisecond} }

const runTime = 20 * time.Second

func run(t *testing.T, host *fairshare.Host, loads ...*load) {
	var all sync.WaitGroup
	end := time.Now().Add(runTime)
	for _, l := range loads {
		account := host.NewAccount()
		for range l.clients {
			all.Go(func() {
				for ; time.Now().Before(end); time.Sleep(l.answer) {
					if l.requests.Add(1); timed(func() { account.Admit(t.Context(), work) }) > 0 {
						l.waits.Add(1)
					}
				}
			})
		}
	}
	all.Wait()
}

func timed(do func()) time.Duration {
	began := time.Now()
	do()
	return time.Since(began)
}

func (l *load) checkRate(t *testing.T, want float64) {
	t.Helper()
	if got := float64(l.requests.Load()) / runTime.Seconds(); math.Abs(got-want) > want/20 {
		t.Errorf("%d clients have %.0f requests a second, want %.0f", l.clients, got, want)
	}
}

func (l *load) checkNeverWaited(t *testing.T) {
	t.Helper()
	if l.waits.Load() > 0 {
		t.Errorf("%d of %d requests waited, want none", l.waits.Load(), l.requests.Load())
	}
}

func TestALoneClusterNeverWaits(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		alone := greedy(4)
		run(t, newHost(2, 0.1), alone)
		alone.checkNeverWaited(t)
	})
}

func TestAGreedyClusterKeepsToItsShareBesideACalmOne(t *testing.T) {
	for name, c := range map[string]struct {
		processors  int
		limit, want float64
	}{"its limit": {8, 0.5, 500}, "half of the host": {2, 2, 1000}} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				busy, neighbour := greedy(16), calm()
				run(t, newHost(c.processors, c.limit), busy, neighbour)
				busy.checkRate(t, c.want)
				neighbour.checkNeverWaited(t)
			})
		})
	}
}

func TestBusyClustersGetEqualSharesHoweverManyClientsTheyHave(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		loads := []*load{greedy(2), greedy(16), greedy(128), calm()}
		run(t, newHost(2, 2), loads...)
		for _, busy := range loads[:3] {
			busy.checkRate(t, 500)
		}
		loads[3].checkNeverWaited(t)
	})
}

// inDebt returns an account with that much debt, beside one that has just asked.
func inDebt(t *testing.T, debt time.Duration) *fairshare.Account {
	host := newHost(2, 1)
	account := host.NewAccount()
	host.NewAccount().Admit(t.Context(), 0)
	account.Admit(t.Context(), (debt+100*time.Millisecond)/3)
	return account
}

func TestWaitsAreBounded(t *testing.T) {
	for name, c := range map[string]struct {
		wait func(*testing.T) func()
		want time.Duration
	}{
		"by the debt": {func(t *testing.T) func() {
			account := inDebt(t, 200*time.Millisecond)
			return func() { account.Admit(t.Context(), work) }
		}, 200 * time.Millisecond},
		"whatever the debt": {func(t *testing.T) func() {
			account := inDebt(t, time.Hour)
			return func() { account.Admit(t.Context(), work) }
		}, 5 * time.Second},
		"by the caller's patience": {func(t *testing.T) func() {
			account := inDebt(t, time.Hour)
			return func() { account.Wait(t.Context(), work, time.Millisecond) }
		}, time.Millisecond},
		"by the caller's leaving": {func(t *testing.T) func() {
			account := inDebt(t, time.Hour)
			ctx, cancel := context.WithCancel(t.Context())
			time.AfterFunc(time.Millisecond, cancel)
			return func() { account.Admit(ctx, work) }
		}, time.Millisecond},
		"after work that could not wait": {func(t *testing.T) func() {
			account := inDebt(t, 0)
			account.Charge(time.Hour)
			return func() { account.Admit(t.Context(), work) }
		}, time.Second},
		"after work that waited little": {func(t *testing.T) func() {
			account := inDebt(t, 0)
			account.Wait(t.Context(), time.Hour, time.Millisecond)
			return func() { account.Admit(t.Context(), work) }
		}, time.Second},
		"once the others have left": {func(t *testing.T) func() {
			account := inDebt(t, time.Hour)
			time.Sleep(time.Second + 1)
			return func() { account.Admit(t.Context(), work) }
		}, 0},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				if got := timed(c.wait(t)).Round(time.Microsecond); got != c.want {
					t.Errorf("it waits for %s, want %s", got, c.want)
				}
			})
		})
	}
}

func TestAnIdleClustersOwnWritesHoldNobodyBack(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		host := newHost(2, 0.1)
		busy, idle := host.NewAccount(), host.NewAccount()
		took := timed(func() {
			for range 1000 {
				idle.Charge(work)
				busy.Admit(t.Context(), work)
			}
		})
		if took > 0 {
			t.Errorf("the requests waited for %s, want no wait", took)
		}
	})
}
