//go:build linux

package trade_test

import (
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/appliance/internal/trade/bidder"
	"github.com/berth/berth/components/atproto/market"
	"github.com/berth/berth/components/qemu"
)

// stoppedDeal returns a held contract whose bidder and guest are stopped, as between two runs of a daemon.
func (w *world) stoppedDeal(t *testing.T) (s *seller, b *buyer, id string) {
	s = w.seller(t, api.CommsXRPC, api.Sale{})
	b = w.buyer(t, api.CommsXRPC, s)
	b.until(api.ContractHeld)
	id = s.status().Guests[0].ID
	s.running.Close()
	s.fuse.blown.Store(true)
	s.guests.change(id, func(guest *qemu.Status) { guest.State = qemu.Stopped })
	return s, b, id
}

func TestAContractOutlivesItsBiddersRestart(t *testing.T) {
	t.Parallel()
	s, b, _ := newWorld(t).stoppedDeal(t)
	b.ahead.Store(int64(3 * time.Hour))
	if status := b.step(); status.Phase != api.ContractHeld {
		t.Fatalf("while the bidder is away, the contract is %s: %s", status.Phase, status.Message)
	}
	s.restart()
	eventually(t, "the guest runs again", func() bool { return s.status().Guests[0].State == string(qemu.Running) })
	if status := s.status(); *status.Free == status.Capacity || s.count(market.TerminatedNSID) > 0 || len(s.guests.starts()) != 1 {
		t.Errorf("the guest's capacity is free, it was reported as ended, or it was made anew: %+v", status)
	}
}

func TestNoGuestIsStartedAgainAfterItsContract(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	for reason, meanwhile := range map[string]func(*seller, *buyer){
		market.ReasonExpired: func(s *seller, _ *buyer) { s.ahead.Store(int64(market.Lifetime + market.Grace + time.Second)) },
		market.ReasonDeleted: func(_ *seller, b *buyer) {
			b.release()
			eventually(t, "the release is published", func() bool { return strings.Contains(b.step().Message, "vm.delete is published") })
		},
	} {
		s, b, _ := w.stoppedDeal(t)
		meanwhile(s, b)
		s.restart()
		eventually(t, "the bidder is idle", s.idle)
		if end := b.until(api.ContractReleased).Contract.Termination; end.Reason != reason || s.guests.revived > 0 {
			t.Errorf("got %s after %d more starts, want %s and none", end.Reason, s.guests.revived, reason)
		}
	}
}

func TestGuestsRunAgainThoughTheirBidderDoesNot(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	s, _, _ := w.stoppedDeal(t)
	for want, later := range []time.Duration{2 * market.Lifetime, time.Hour} {
		err := bidder.ReviveAll(t.Context(), w.ledgers.Of(s.DID), bidder.NewMachine(s.guests, api.Capacity{}), time.Now().Add(later))
		if err != nil || s.guests.revived != want {
			t.Errorf("%s later, %d guests were started (%v), want %d", later, s.guests.revived, err, want)
		}
	}
}

func TestStatusFollowsTheGuestsOfABidderThatDoesNotRun(t *testing.T) {
	t.Parallel()
	guests := &quickGuests{guests: map[string]qemu.Status{
		"stopped": {State: qemu.Stopped}, "started": {State: qemu.Running}, "ended": {End: &qemu.End{Reason: qemu.PoweredOff}},
	}}
	last := []api.SoldGuest{
		{ID: "stopped", State: "Running"}, {ID: "started"}, {ID: "ended", State: "Running"}, {ID: "removed", State: "Running"}, {ID: "waiting"},
	}
	want := []api.SoldGuest{{ID: "stopped", State: "Stopped"}, {ID: "started", State: "Running"}, {ID: "waiting"}}
	if got := bidder.NewMachine(guests, api.Capacity{}).Refresh(last); !slices.Equal(got, want) {
		t.Errorf("got %+v, want %+v", got, want)
	}
}

func TestOnlyItsOwnPoweroffCostsAnEndedGuestItsDisk(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	for reason, kept := range map[qemu.Reason]int{qemu.PoweredOff: 0, qemu.OutOfMemory: 1, qemu.HostReboot: 1} {
		s, b, id := w.stoppedDeal(t)
		expires := s.status().Guests[0].ExpiresAt
		s.guests.change(id, func(guest *qemu.Status) { guest.End = &qemu.End{Reason: reason, At: time.Now()} })
		s.restart()
		end := b.until(api.ContractReleased).Contract.Termination
		if status := s.status(); end.Reason != string(reason) || len(s.guests.List()) != kept || *status.Free != status.Capacity {
			t.Errorf("%s: the end is %s, %d disks are kept, and %+v is free", reason, end.Reason, len(s.guests.List()), *status.Free)
		}
		if kept > 0 && !s.guests.kept[0].After(expires.Time) {
			t.Errorf("%s: the disk is kept until %s, and the contract runs until %s", reason, s.guests.kept[0], expires)
		}
	}
}

func TestTimeThatTheRequesterIsAwayDoesNotCountAgainstABoot(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	s := w.seller(t, api.CommsXRPC, api.Sale{})
	s.guests.silent = true
	b := w.buyer(t, api.CommsXRPC, s)
	eventually(t, "the boot", func() bool { return strings.Contains(b.step().Message, "booting") })
	b.ahead.Store(int64(time.Hour))
	b.restart()
	if status := b.step(); !strings.Contains(status.Message, "booting") {
		t.Errorf("after an hour away, the contract is %s: %s", status.Phase, status.Message)
	}
	b.ahead.Store(int64(2 * time.Hour))
	b.until(api.ContractFailed)
}
