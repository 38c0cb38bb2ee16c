//go:build linux

package status

import (
	"context"
	"fmt"
	"strings"
	"time"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/appliance/internal/reserve"
	"github.com/berth/berth/appliance/internal/safeclock"
	"github.com/berth/berth/internal/fsutil"
)

// fenceAlertTime is how long the status reports that another program changed the fence.
const fenceAlertTime = time.Hour

// Host has the checks and alerts of the machine itself.
type Host struct {
	Appliance string
	// ExternalDatabase is true if clusters' writes do not depend on this machine's disk.
	ExternalDatabase bool
	Doctor           interface {
		CheckDisk() api.Check
		CheckFirewall() api.Check
	}
	Fence interface{ RepairedAt() time.Time }
	Disk  interface{ Full() bool }
	Clock interface{ Jump() time.Duration }
}

// Checks looks at the disk, the host's firewall and the fence.
func (h Host) Checks(context.Context) []api.Check {
	var err error
	if at := h.Fence.RepairedAt(); !at.IsZero() && time.Since(at) < fenceAlertTime {
		err = fmt.Errorf("another program flushed or changed the nftables table berth-%s %s ago, and Berth put it back: "+
			"have that program, such as nftables.service with `flush ruleset`, leave the table alone", h.Appliance, time.Since(at).Round(time.Second))
	}
	return []api.Check{h.Doctor.CheckDisk(), h.Doctor.CheckFirewall(), api.NewCheck("fence", "nftables table berth-"+h.Appliance, err)}
}

// Alerts reports a full disk, a jump of the clock, and what the image's init has to say.
func (h Host) Alerts() (alerts []string) {
	for line := range strings.Lines(fsutil.Attribute(api.MachineAlertsFile)) {
		alerts = append(alerts, strings.TrimSpace(line))
	}
	if h.Disk.Full() && !h.ExternalDatabase {
		alerts = append(alerts, fmt.Sprintf("the disk is full: clusters take only deletions and small changes until %d MiB are free", reserve.Enough>>20))
	}
	if jump := h.Clock.Jump(); jump > 0 {
		alerts = append(alerts, fmt.Sprintf("the clock has jumped %s ahead: expiry timers ignore the jump until it has lasted for %s", jump, safeclock.Patience))
	}
	return alerts
}
