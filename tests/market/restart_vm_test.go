//go:build linux && vm

package market

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/tests/internal/rig"
)

// awaitInGuest waits until a command prints what is wanted. `vm ssh` accepts only the host key in the contract.
func awaitInGuest(h *rig.Host, command, want string) {
	h.T.Helper()
	rig.Eventually(h.T, func() error {
		if got := h.Run(h.Command(rig.Binary(), "vm", "ssh", "web", "--", command)); strings.TrimSpace(got.Stdout) != want {
			return fmt.Errorf("%s gives %+v, want %q", command, got, want)
		}
		return nil
	})
}

func TestVMOutlivesRestarts(t *testing.T) {
	h := rig.NewHost(t)
	d := h.Serve("")
	h.ShowGuests()
	h.Berth("market", "up", "--wait")
	rented := h.Rent("web", "--secret", "/run/token="+h.File("in memory,"), "--secret", "/etc/token="+h.File("as given,")).Contract
	h.InGuest("web", "echo -n flushed, >/root/file; echo -n changed, >/etc/token; sync; echo -n unflushed >/run/mark", "")

	t.Log("after a stop and a start, the guest continues where it was, with the right time")
	d.Stop()
	if d.Group().Populated() {
		t.Error("a process outlives the stop")
	}
	d = h.Serve("")
	awaitInGuest(h, "cat /root/file /run/mark", "flushed,unflushed")
	rig.Eventually(t, func() error {
		if now := time.Now().Unix(); h.Run(h.Command(rig.Binary(), "vm", "ssh", "web", "--", fmt.Sprintf("test $EPOCHSECONDS -ge %d", now-2))).Code != 0 {
			return errors.New("the guest's clock is behind")
		}
		return nil
	})

	t.Log("after every process was killed, it boots again from its disk, and gets the secret back that was in memory")
	h.InGuest("web", "echo -n again, >>/root/file; sync /root/file", "")
	d.Kill()
	rig.Check(t, d.Group().Remove())
	d = h.Serve("")
	awaitInGuest(h, "cat /root/file /run/token /etc/token; test -e /run/mark || echo booted", "flushed,again,in memory,changed,booted")
	now := h.AwaitVM("web", func(s api.ComputeContractStatus) bool { return s.Phase == api.ContractHeld }).Contract
	if now.Receipt != rented.Receipt || now.VMAddress != rented.VMAddress || !slices.Equal(now.HostKeys, rented.HostKeys) {
		t.Errorf("the contract is %+v, and was %+v", now, rented)
	}

	t.Log("a guest that cannot return is reported, and its disk stays")
	id := h.AwaitMarket(rig.Market.Ready).Bidders[0].Status.Guests[0].ID
	d.BreakGuest(id)
	h.AwaitVM("web", func(s api.ComputeContractStatus) bool { return s.Contract.Termination != nil })
	h.AwaitMarket(rig.Market.Idle)
	rig.Contains(t, h.Berth("status"), "guest "+id[:8]+" cannot run again")
	_, err := os.Stat(filepath.Join(h.State, "guests", id, "disk.qcow2"))
	rig.Check(t, err)
}
