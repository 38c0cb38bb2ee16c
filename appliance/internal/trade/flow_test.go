//go:build linux

package trade_test

import (
	"context"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"net/url"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/appliance/internal/trade/app"
	"github.com/berth/berth/appliance/internal/trade/workload"
	"github.com/berth/berth/components/atproto/market"
)

// Each run lets one side make one more write or call than the last before it dies, until a trade needs no more.
func TestEitherSideDiesAfterEachStep(t *testing.T) {
	t.Parallel()
	for _, comms := range []api.Comms{api.CommsXRPC, api.CommsFirehose} {
		for _, victim := range []string{"bidder", "requester"} {
			t.Run(fmt.Sprint(victim, " on ", comms), func(t *testing.T) {
				t.Parallel()
				w := newWorld(t)
				steps := int64(1)
				for died := true; died && t.Run(fmt.Sprint(steps), func(t *testing.T) { died = tradeWithDeath(t, w, comms, victim, steps) }); {
					steps++
				}
				if steps < 10 {
					t.Errorf("a trade ended after %d steps", steps)
				}
			})
		}
	}
}

func tradeWithDeath(t *testing.T, w *world, comms api.Comms, victim string, steps int64) (died bool) {
	s := w.seller(t, comms, api.Sale{})
	b := w.buyer(t, comms, s)
	if comms == api.CommsFirehose {
		eventually(t, "the first cursor", func() bool { return len(must(app.Load[int64](t.Context(), w.ledgers.Of(s.DID), "cursor/"))) > 0 })
	}
	f, restart := &s.fuse, s.restart
	if victim == "requester" {
		f, restart = &b.fuse, b.restart
	}
	f.left.Store(steps)
	var hurried time.Time
	revive := func() {
		if f.blown.Load() {
			died = true
			restart()
		}
		// The requester's pauses between tries are cut short.
		if died && time.Since(hurried) > 200*time.Millisecond {
			hurried = time.Now()
			b.woken.Store(true)
		}
	}
	b.until(api.ContractHeld, revive)
	if len(s.guests.List()) != 1 {
		t.Errorf("the contract is Held, and %d guests run", len(s.guests.List()))
	}
	b.release()
	if end := b.until(api.ContractReleased, revive).Contract.Termination; end == nil || end.Reason != market.ReasonDeleted {
		t.Errorf("the termination is %+v", end)
	}
	eventually(t, "the bidder is idle", func() bool {
		revive()
		return s.idle()
	})
	if got := [...]int{b.count(market.RFPNSID), s.count(market.BidNSID), b.count(market.AcceptNSID), s.count(market.ReceiptNSID), len(s.guests.starts())}; got != [...]int{1, 1, 1, 1, 1} {
		t.Errorf("there were %v RFPs, bids, accepts, receipts and guests, want one of each", got)
	}
	return died
}

func TestReleaseAtEachStepLeavesNoGuest(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	s := w.seller(t, api.CommsBoth, api.Sale{})
	for steps, held := 1, false; !held; steps++ {
		b, left := w.buyer(t, api.CommsBoth, s), steps
		b.saved = func() {
			held = held || b.contract.Status.Phase == api.ContractHeld
			if left--; left == 0 || held {
				b.release()
			}
		}
		b.until(api.ContractReleased, func() {
			if strings.HasPrefix(b.contract.Status.Message, "withdrawing") && len(s.status().Guests) == 0 {
				b.ahead.Add(int64(10 * time.Second))
			}
		})
		eventually(t, "the bidder is idle", s.idle)
		if open := b.count(market.RFPNSID) + b.count(market.AcceptNSID); b.contract.Status.Contract.Receipt.URI == "" && open > 0 {
			t.Errorf("a release at step %d left %d records open", steps, open)
		}
	}
}

func TestASuspendedRequesterTakesItsRequestBack(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	s := w.seller(t, api.CommsBoth, api.Sale{})
	for steps, chosen := 1, false; !chosen; steps++ {
		b, left := w.buyer(t, api.CommsBoth, s), steps
		b.saved = func() {
			left, chosen = left-1, b.contract.Status.Contract.Bid.URI != ""
			b.fuse.blown.Store(left == 0 || chosen)
		}
		eventually(t, "the step is reached", func() bool { b.step(); return b.fuse.blown.Load() })
		b.saved, b.spec.Suspend = func() {}, true
		b.restart()
		b.until(api.ContractPending)
		if open := b.count(market.RFPNSID) + b.count(market.AcceptNSID); open > 0 || len(s.status().Guests) > 0 {
			t.Errorf("a suspension at step %d left %d records open, and the guests %v", steps, open, s.status().Guests)
		}
		b.spec.Suspend = false
		b.restart()
		b.until(api.ContractHeld)
		b.release()
		b.until(api.ContractReleased)
		eventually(t, "the bidder is idle", s.idle)
	}
}

func TestTwentyRequestersRace(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	s := w.seller(t, api.CommsBoth, api.Sale{CPUs: 2, CPUOvercommitPercent: 250})
	var buyers []*buyer
	for range 20 {
		buyers = append(buyers, w.buyer(t, api.CommsBoth, s))
	}
	var racing sync.WaitGroup
	for _, b := range buyers {
		racing.Go(func() {
			for deadline := time.Now().Add(patience); time.Now().Before(deadline); time.Sleep(5 * time.Millisecond) {
				if status := b.step(); status.Phase == api.ContractHeld || strings.Contains(status.Message, "capacity: 0 CPUs") {
					return
				}
			}
			t.Errorf("a requester is left with %s", b.contract.Status.Message)
		})
	}
	racing.Wait()
	winners := slices.DeleteFunc(slices.Clone(buyers), func(b *buyer) bool { return b.contract.Status.Phase != api.ContractHeld })
	if len(winners) != 5 || len(s.guests.starts()) != 5 || s.count(market.ReceiptNSID) != 5 {
		t.Fatalf("%d are Held, with %d guests and %d receipts; want 5", len(winners), len(s.guests.starts()), s.count(market.ReceiptNSID))
	}

	// What is given back is sold again, and not to an accept that was refused before.
	winners[0].release()
	winners[0].until(api.ContractReleased)
	s.restart()
	late := buyers[slices.IndexFunc(buyers, func(b *buyer) bool { return !slices.Contains(winners, b) })]
	late.ahead.Store(int64(2 * time.Minute))
	late.until(api.ContractHeld)
	if starts := len(s.guests.starts()); starts != 6 || s.guests.most != 5 {
		t.Errorf("%d guests were started, and %d ran at once", starts, s.guests.most)
	}
}

func TestQEMUsOwnMemoryIsNotSold(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	s := w.seller(t, api.CommsXRPC, api.Sale{MemoryMiB: 16 << 10})
	large, small := w.buyer(t, api.CommsXRPC, s), w.buyer(t, api.CommsXRPC, s)
	large.contract.Spec.Memory, small.contract.Spec.Memory = "14G", "1G"
	large.until(api.ContractHeld)
	eventually(t, "the decline", func() bool { return strings.Contains(small.step().Message, "each guest's QEMU, 768 MiB are left") })
}

func TestEnds(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	for reason, cause := range map[string]func(*seller, string){
		market.ReasonExpired:    func(s *seller, _ string) { s.ahead.Store(int64(market.Lifetime + market.Grace + time.Second)) },
		market.ReasonHostReboot: func(s *seller, id string) { _ = s.guests.Destroy(id) },
		market.ReasonVMMExited:  func(s *seller, _ string) { must(s.running.Retire(context.Background())) },
	} {
		s := w.seller(t, api.CommsXRPC, api.Sale{})
		b := w.buyer(t, api.CommsXRPC, s)
		b.until(api.ContractHeld)
		id := s.status().Guests[0].ID
		cause(s, id)
		s.running.Wake(id)
		if end := b.until(api.ContractReleased).Contract.Termination; end.Reason != reason {
			t.Errorf("got %s, want %s", end.Reason, reason)
		}
		eventually(t, "the bidder is idle", s.idle)
		if hours := s.status().Usage[0].VMSeconds / 3600; (hours == 24) != (reason == market.ReasonExpired) {
			t.Errorf("%s: %d VM-hours are counted", reason, hours)
		}
	}
}

func TestAContractExpiresWhenItsBidderHasVanished(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	s := w.seller(t, api.CommsXRPC, api.Sale{})
	b := w.buyer(t, api.CommsXRPC, s)
	b.until(api.ContractHeld)
	s.fuse.blown.Store(true)
	b.ahead.Store(int64(market.Lifetime + market.Grace))
	if status := b.step(); status.Phase != api.ContractHeld {
		t.Fatalf("the contract is %s while its guest may still run: %s", status.Phase, status.Message)
	}
	b.ahead.Store(int64(market.Lifetime + 2*market.Grace + time.Hour))
	if status := b.until(api.ContractFailed); !strings.Contains(status.Message, "has expired") {
		t.Errorf("the contract says %q", status.Message)
	}
}

func TestFailuresHaveOutcomes(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	for name, test := range map[string]struct {
		prepare func(*seller, *buyer)
		// The requester's time runs out once its message has the cue.
		cue, outcome, words string
	}{
		"too many CPUs": {func(_ *seller, b *buyer) { b.contract.Spec.CPUs = 64 }, "never", api.OutcomeNoBids, "at most 8 CPUs"},
		"too much disk": {func(_ *seller, b *buyer) { b.contract.Spec.Disk = "1T" }, "never", api.OutcomeNoBids, "MiB of disk"},
		"a script":      {func(_ *seller, b *buyer) { b.contract.Spec.UserData = "#!/bin/sh" }, "never", "", "must be #cloud-config"},
		"the requester's policy": {func(_ *seller, b *buyer) { b.contract.Spec.Policy = "only-me" },
			"denied", api.OutcomeBidsDenied, "another operator"},
		"the bidder's policy": {func(s *seller, _ *buyer) { s.spec.Policy = "mutuals"; s.restart() }, "silent", api.OutcomeNoBids, "stays silent, although it vouches"},
		"a drained bidder":    {func(s *seller, _ *buyer) { s.spec.Suspend = true; s.restart() }, "no bidder", api.OutcomeNoBids, "no bidder was found"},
		"a full disk":         {func(s *seller, _ *buyer) { s.guests.full.Store(true) }, "is full", api.OutcomeNoBids, "capacity: the disk is full"},
		"a silent guest":      {func(s *seller, _ *buyer) { s.guests.silent = true }, "booting", api.OutcomeNetworkTimeout, "did not report"},
	} {
		t.Run(name, func(t *testing.T) {
			s := w.seller(t, api.CommsXRPC, api.Sale{})
			b := w.buyer(t, api.CommsXRPC, s)
			test.prepare(s, b)
			status := b.until(api.ContractFailed, func() {
				if strings.Contains(b.contract.Status.Message, test.cue) {
					b.ahead.Store(int64(time.Hour))
				}
			})
			if status.Contract.Outcome != test.outcome || !strings.Contains(status.Message, test.words) {
				t.Errorf("got %s: %s; want %s: %s", status.Contract.Outcome, status.Message, test.outcome, test.words)
			}
			eventually(t, "the bidder is idle", s.idle)
		})
	}
}

func TestAdoption(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	s := w.seller(t, api.CommsXRPC, api.Sale{})
	b := w.buyer(t, api.CommsXRPC, s)
	first := b.until(api.ContractHeld).Contract
	adopt := func(b *buyer) {
		b.want(api.ComputeContractSpec{Adopt: first.Receipt.URI})
		b.restart()
	}
	stranger := w.buyer(t, api.CommsXRPC, s)
	adopt(stranger)
	stranger.until(api.ContractFailed)

	adopt(b)
	if again := b.until(api.ContractHeld).Contract; again.VMAddress != first.VMAddress || !slices.Equal(again.HostKeys, first.HostKeys) || len(s.guests.starts()) != 1 {
		t.Errorf("the adopted contract is %+v, want %+v", again, first)
	}
	b.release()
	b.until(api.ContractReleased)
	adopt(b)
	if status := b.until(api.ContractFailed); !strings.Contains(status.Message, "has ended") {
		t.Errorf("adopting a released guest: %s", status.Message)
	}
}

func TestSecretsGoToTheGuestAlone(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	s := w.seller(t, api.CommsXRPC, api.Sale{})
	b, neighbour := w.buyer(t, api.CommsXRPC, s), w.buyer(t, api.CommsXRPC, s)
	neighbour.until(api.ContractHeld)
	b.contract.Spec.Secrets = true
	eventually(t, "the guest reports", func() bool { return b.step().Contract.ReportedAt != nil })
	grant, accept := b.contract.Status.Grant, b.contract.Status.Contract.Accept.URI
	token := func(guest int, audience string) string {
		answer := httptest.NewRecorder()
		s.running.ServeToken(s.guests.starts()[guest].ID, answer, httptest.NewRequest(http.MethodGet, "/?audience="+url.QueryEscape(audience), nil))
		return answer.Body.String()
	}
	fetch := func(contract, token string) string {
		request := must(http.NewRequest(http.MethodGet, b.Origin+"/xrpc/"+market.GetSecrets+"/"+contract, nil))
		request.Header.Set("Authorization", "Bearer "+token)
		response := must(s.HTTP.Do(request)) //nolint:bodyclose // it is, on the next line
		defer response.Body.Close()
		return string(must(io.ReadAll(response.Body)))
	}
	genuine, forger := must(workload.NewIssuer(s.Origin, s.workload)), must(workload.NewIssuer(s.Origin, workloadKey()))
	for name, bad := range map[string]string{
		"another guest's": token(0, grant.Audience), "another audience's": token(1, "api://other"), "no JWT": "x",
		"forged":             must(forger.Issue(grant.Subject, grant.Audience, accept, time.Now())),
		"expired":            must(genuine.Issue(grant.Subject, grant.Audience, accept, time.Now().Add(-time.Hour))),
		"another contract's": must(genuine.Issue(grant.Subject, grant.Audience, accept+"x", time.Now())),
	} {
		if got := fetch("web", bad); !strings.Contains(got, "InvalidToken") {
			t.Errorf("a token that is %s got %s", name, got)
		}
	}
	if got := fetch("web", "") + fetch("other", token(1, grant.Audience)); !strings.Contains(got, "AuthenticationRequired") || !strings.Contains(got, "NotFound") {
		t.Errorf("got %s", got)
	}
	if b.step().Phase == api.ContractHeld {
		t.Error("the contract is Held before the secrets are fetched")
	}
	if got := fetch("web", token(1, grant.Audience)); strings.TrimSpace(got) != bundle {
		t.Errorf("the guest got %s", got)
	}
	b.until(api.ContractHeld)
}
