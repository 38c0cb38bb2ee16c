//go:build linux

package trade

import (
	"context"
	"errors"
	"fmt"
	"path/filepath"
	"time"

	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/appliance/internal/trade/bidder"
	"github.com/berth/berth/components/qemu"
	"github.com/berth/berth/internal/sleep"
)

// upkeepInterval is also the time that a bidder gets to log in and look for releases, before its guests are started without it.
const upkeepInterval = time.Minute

// keepGuests does for the guests what no running bidder does.
func (m *Market) keepGuests(ctx context.Context) error {
	for sleep.For(ctx, upkeepInterval) {
		if err := errors.Join(m.guests.Sweep(m.Clock.Now()), m.reviveUnattended(ctx)); err != nil && ctx.Err() == nil {
			m.Log.Warn("the upkeep of the guests failed", "err", err)
		}
	}
	return nil
}

// reviveUnattended starts the guests of the bidders that are stopped or cannot log in.
func (m *Market) reviveUnattended(ctx context.Context) error {
	var bidders api.MarketBidderList
	err := m.Objects.List(ctx, &bidders)
	for _, b := range bidders.Items {
		if b.DeletionTimestamp == nil && m.instance(appKey{client.ObjectKeyFromObject(&b), api.KindBidder}) == nil {
			err = errors.Join(err, bidder.ReviveAll(ctx, m.ledgers.Of(string(b.UID)), m.machine, m.Clock.Now()))
		}
	}
	return err
}

// EndGuests destroys every guest with its disk, and returns their number. Their bidders report that as the host's reboot.
func (m *Market) EndGuests() (count int, err error) {
	for _, guest := range m.guests.List() {
		if guest.End == nil {
			count, err = count+1, errors.Join(err, m.guests.Destroy(guest.ID))
			m.guestChanged(guest.ID)
		}
	}
	return count, err
}

// Alerts has a line for each guest that should run and does not.
func (m *Market) Alerts() (alerts []string) {
	for _, guest := range m.guests.List() {
		if alert := guestAlert(guest, filepath.Join(m.Guests.Dir, guest.ID)); alert != "" {
			alerts = append(alerts, fmt.Sprintf("guest %.8s %s", guest.ID, alert))
		}
	}
	return alerts
}

func guestAlert(guest qemu.Status, dir string) string {
	switch end := guest.End; {
	case end != nil && end.Reason == qemu.PoweredOff:
	case end != nil:
		return fmt.Sprintf("cannot run again and has ended (%s): %s. Its files stay in %s until its contract would have ended", end.Reason, end.Detail, dir)
	case guest.State == qemu.Paused:
		return "is paused because the host's disk is nearly full, and goes on when there is room"
	case guest.State == qemu.Stopped:
		return "is stopped, and waits to be started again"
	}
	return ""
}
