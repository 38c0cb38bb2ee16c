//go:build linux && vm

package market

import (
	"os"
	"path/filepath"
	"slices"
	"testing"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/tests/internal/rig"
)

// The same for clusters is in tests/e2e.
func TestVMOfTheFirstReleaseIsAdopted(t *testing.T) {
	h := rig.NewHost(t)
	d := h.ServeFirstRelease("")
	h.ShowGuests()
	h.Berth("market", "up", "--wait")
	rented := h.Rent("web").Contract
	h.InGuest("web", "echo -n on disk, >/root/file; echo -n in memory >/run/mark", "")
	id := h.AwaitMarket(func(m rig.Market) bool { return len(m.Bidders[0].Status.Guests) == 1 }).Bidders[0].Status.Guests[0].ID
	group := d.Group().Child("guests").Child("guest-" + id)
	before, err := group.Processes()
	rig.Check(t, err)

	t.Log("after SIGHUP the same QEMU runs the guest, under the same contract")
	d.Upgrade()
	// The first release gave a guest no state, so this status is the new daemon's.
	h.AwaitMarket(func(m rig.Market) bool {
		guests := m.Bidders[0].Status.Guests
		return m.Ready() && len(guests) == 1 && guests[0].ID == id && guests[0].State != ""
	})
	awaitInGuest(h, "cat /root/file /run/mark", "on disk,in memory")
	if now, err := group.Processes(); len(before) == 0 || !slices.Equal(now, before) {
		t.Errorf("the guest's processes were %v, and are %v (%v)", before, now, err)
	}
	now := h.AwaitVM("web", func(s api.ComputeContractStatus) bool { return s.Phase == api.ContractHeld }).Contract
	if now.Receipt != rented.Receipt || now.VMAddress != rented.VMAddress || !slices.Equal(now.HostKeys, rented.HostKeys) {
		t.Errorf("the contract is %+v, and was %+v", now, rented)
	}

	t.Log("the new daemon releases it")
	h.Berth("vm", "release", "web")
	h.AwaitMarket(rig.Market.Idle)
	if _, err := os.Stat(filepath.Join(h.State, "guests", id)); err == nil || group.Populated() {
		t.Error("the released guest has left its files or its processes")
	}
}
