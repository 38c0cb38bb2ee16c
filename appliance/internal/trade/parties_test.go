//go:build linux

package trade_test

import (
	"context"
	"crypto/ecdsa"
	"net/http"
	"sync/atomic"
	"testing"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/appliance/internal/trade/bidder"
	"github.com/berth/berth/appliance/internal/trade/requester"
	"github.com/berth/berth/components/atproto/market"
	"github.com/berth/berth/components/localmarket"
	"github.com/berth/berth/components/qemu"
	"github.com/berth/berth/internal/sleep"
)

const bundle = `[{"path":"/etc/token","value":"hush"}]`

// serve answers as a front does for an app that is away, from the moment at which the fuse blows.
func (p *party) serve(handler http.Handler) {
	p.site.Serve(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if p.fuse.blown.Load() {
			w.WriteHeader(http.StatusServiceUnavailable)
			return
		}
		// A process that dies ends its requests. Otherwise the caller would wait for the handler's own timeout.
		ctx, cancel := context.WithCancel(r.Context())
		defer cancel()
		go func() {
			for !p.fuse.blown.Load() && sleep.For(ctx, 10*time.Millisecond) {
			}
			cancel()
		}()
		handler.ServeHTTP(w, r.WithContext(ctx))
	}))
}

type seller struct {
	*party
	sale     api.Sale
	guests   *quickGuests
	workload *ecdsa.PrivateKey
	running  *bidder.Bidder
}

func (w *world) seller(t testing.TB, comms api.Comms, sale api.Sale) *seller {
	s := &seller{party: w.party(t, localmarket.Bob, comms), sale: sale, workload: workloadKey()}
	s.guests = &quickGuests{fuse: &s.fuse, guests: map[string]qemu.Status{}}
	s.restart()
	t.Cleanup(func() { s.running.Close() })
	return s
}

func (s *seller) restart() {
	if s.running != nil {
		s.running.Close()
	}
	s.running = must(bidder.Start(context.Background(), bidder.Options{
		Options: s.options(), Sale: s.sale, Machine: bidder.NewMachine(s.guests, api.Capacity{CPUs: 9, MemoryMiB: 16 << 10}),
		WorkloadKey: s.workload, Sponsor: func(time.Time) ([]qemu.File, error) { return nil, nil },
	}))
	s.serve(s.running.Handler)
}

func (s *seller) status() (status api.MarketBidderStatus) {
	s.running.Describe(&status)
	return status
}

func (s *seller) idle() bool {
	status := s.status()
	return len(s.guests.List()) == 0 && *status.Free == status.Capacity && s.count(market.TerminatedNSID) == s.count(market.ReceiptNSID)
}

// A buyer is a requester with one contract, which it keeps as the control API would.
type buyer struct {
	*party
	contract *api.ComputeContract
	running  *requester.Requester
	woken    atomic.Bool
	due      time.Time
	// saved is called after each write of the status.
	saved func()
}

func (w *world) buyer(t testing.TB, comms api.Comms, sellers ...*seller) *buyer {
	b := &buyer{party: w.party(t, localmarket.Alice, comms), saved: func() {}}
	b.want(api.ComputeContractSpec{})
	for _, s := range sellers {
		b.vouch(s.party)
		s.vouch(b.party)
	}
	b.restart()
	t.Cleanup(func() { b.running.Close() })
	return b
}

func (b *buyer) want(spec api.ComputeContractSpec) {
	spec.CPUs, spec.Memory, spec.Disk, spec.BidTimeoutSec, spec.VMReadyTimeoutSec = 1, "1G", "10G", 1800, 120
	b.contract = &api.ComputeContract{ObjectMeta: metav1.ObjectMeta{Name: "web"}, Spec: spec}
}

func (b *buyer) restart() {
	if b.running != nil {
		b.running.Close()
	}
	b.running = must(requester.Start(context.Background(), requester.Options{
		Options: b.options(), Name: "default/requester", Contracts: []api.ComputeContract{*b.contract}, Wake: func(string) { b.woken.Store(true) },
		Bundle: func(context.Context, string) ([]byte, error) { return []byte(bundle), nil },
	}))
	b.serve(b.running.Handler)
	b.woken.Store(true)
}

// step advances the contract if that is asked for or due, as the reconciler does.
func (b *buyer) step() api.ComputeContractStatus {
	if b.woken.Swap(false) || b.now().After(b.due) {
		c := b.contract.DeepCopy()
		rest, _ := b.running.Advance(context.Background(), c, func(context.Context) error {
			return b.fuse.pass(func() error {
				b.contract.Status = *c.Status.DeepCopy()
				b.saved()
				c.Spec.Release = b.contract.Spec.Release
				return nil
			})
		})
		b.due = b.now().Add(rest)
	}
	return b.contract.Status
}

func (b *buyer) release() {
	b.contract.Spec.Release = true
	b.woken.Store(true)
}

// until steps the contract to a phase. meanwhile is called between steps.
func (b *buyer) until(phase api.ContractPhase, meanwhile ...func()) api.ComputeContractStatus {
	b.t.Helper()
	for deadline := time.Now().Add(patience); b.step().Phase != phase; time.Sleep(time.Millisecond) {
		if status := b.contract.Status; status.Phase.Finished() || time.Now().After(deadline) {
			b.t.Fatalf("the contract is %s (%s), want %s", status.Phase, status.Message, phase)
		}
		for _, do := range meanwhile {
			do()
		}
	}
	return b.contract.Status
}
