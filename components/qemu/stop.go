//go:build linux

package qemu

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/berth/berth/internal/durable"
)

// The image's PID 1 gives the daemon two minutes to stop, of which the clusters and PostgreSQL need some.
const (
	// saveTime is for saving all guests. Those that are left then have until stopTime to shut down.
	saveTime = 45 * time.Second
	stopTime = 75 * time.Second
	// savedAtOnce is small because saves share one disk: if all ran together, none might finish.
	savedAtOnce = 2
)

// Close stops the guests and keeps their disks, for Revive after the next Open. It must come before the fabric's Close.
// It saves as many as it has the time and the room for, shuts the others down, and powers off what is left.
func (h *Host) Close() error {
	h.mu.Lock()
	h.closed = true
	h.mu.Unlock()
	stopping, cancel := context.WithTimeout(context.Background(), h.stopTime)
	defer cancel()
	saving, cancel := context.WithTimeout(stopping, h.saveTime)
	defer cancel()

	guests := h.all()
	slices.SortStableFunc(guests, func(a, b *guest) int { return cmp.Compare(a.snapshot().Status.Memory, b.snapshot().Status.Memory) })
	errs := make([]error, len(guests))
	var stops sync.WaitGroup
	var saves errgroup.Group
	saves.SetLimit(savedAtOnce)
	for i, g := range guests {
		saves.Go(func() error {
			g.changing.Lock()
			g.save(saving)
			stops.Go(func() {
				defer g.changing.Unlock()
				if err := g.stop(stopping); err != nil {
					errs[i] = fmt.Errorf("stop guest %s: %w", g.id, err)
				}
			})
			return nil
		})
	}
	_ = saves.Wait() // none returns an error
	stops.Wait()
	return errors.Join(errs...)
}

// save writes the guest's memory to disk, if it can.
func (g *guest) save(ctx context.Context) {
	if g.vm == nil || !g.vm.Alive() {
		return
	}
	if err := g.memory().save(ctx, g.vm, g.snapshot()); err != nil && ctx.Err() != nil {
		g.log().Warn("there was no time to save a guest, which will boot again from its disk")
	} else if err != nil {
		g.log().Warn("a guest could not be saved, and will boot again from its disk", "err", err)
	} else {
		g.log().Info("a guest's memory was saved to disk")
	}
}

// stop ends the guest's QEMU for good, as far as this daemon goes.
func (g *guest) stop(ctx context.Context) error {
	g.gone = true
	if g.vm == nil {
		return g.halt()
	}
	if !g.vm.noMonitor && g.vm.Alive() && !g.memory().exists() {
		// Without this record, the shutdown would pass for the guest's own poweroff, which removes its disk.
		err := g.update(func(r *record) { r.Stopping = true })
		if err == nil {
			err = g.vm.shutDown(ctx)
		}
		if err != nil {
			g.log().Warn("a guest could not be shut down, and is powered off", "err", err)
		}
	}
	return errors.Join(g.vm.powerOff(), g.halt(), durable.Sync(g.file(diskFile)))
}
