//go:build linux

package rig

import (
	"encoding/json"
	"errors"
	"os"
	"path/filepath"
	"syscall"

	"github.com/berth/berth/components/qemu"
)

// BreakGuest kills a guest's QEMU each time that the daemon has started it again, until the daemon gives the guest up.
func (d *Daemon) BreakGuest(id string) {
	d.T.Helper()
	Eventually(d.T, func() error {
		pids, err := d.Group().Child("guests").Child("guest-" + id).Processes()
		for _, pid := range pids {
			_ = syscall.Kill(pid, syscall.SIGKILL) // it may have gone since
		}
		var record struct{ Status qemu.Status }
		text, errRead := os.ReadFile(filepath.Join(d.State, "guests", id, "guest.json"))
		if err := errors.Join(err, errRead, json.Unmarshal(text, &record)); err != nil || record.Status.End != nil {
			return err
		}
		return errors.New("the guest is still started again")
	})
}
