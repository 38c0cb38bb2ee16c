//go:build linux

package qemu

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"

	"github.com/berth/berth/components/process"
	"github.com/berth/berth/netns"
)

// adopt takes up a guest where the last daemon left it.
func (g *guest) adopt() error {
	g.changing.Lock()
	defer g.changing.Unlock()
	found := g.snapshot()
	if found.Format == 0 || g.id == probeID {
		return g.remove()
	}
	if found.Status.End != nil {
		return g.cleanUp()
	}
	var args []string
	qemu, err := process.Adopt(g.group, g.user(), func(candidate []string) bool {
		args = candidate
		return filepath.Base(args[0]) == emulator
	})
	switch {
	case err != nil:
		return err
	case qemu == nil && found.Status.StartedAt.IsZero():
		// Start never returned, so its caller will try again.
		return g.remove()
	case qemu == nil:
		g.exited(nil)
		return nil
	}
	g.vm = &vm{Process: qemu, noMonitor: !slices.Contains(args, "-mon")}
	if g.memory().exists() {
		// The last daemon died just after a save or during a load, so the file still is the guest's newest state.
		return g.halt()
	}
	if g.vm.noMonitor {
		g.migrateRecord(args)
		_ = g.vm.freeze(false) // the last daemon may have paused it, and the guard does so again if need be
	}
	if g.network, err = g.host.options.Fabric.AdoptGuest(found.Subnet, qemu.PID); err != nil {
		g.log().Warn("a guest has lost its network, and will boot again from its disk", "err", err)
		return errors.Join(g.vm.powerOff(), g.halt())
	}
	g.vm.namespace = g.network.Namespace()
	if err := g.memory().discard(); err != nil {
		g.log().Warn("cannot remove a guest's partly saved memory", "err", err)
	}
	return g.attend()
}

// migrateRecord fills in what a record of format 1 lacks. The files that its QEMU has mounted are the right ones, even if an update has replaced them since.
func (g *guest) migrateRecord(args []string) {
	if g.snapshot().Image != "" {
		return
	}
	root := fmt.Sprintf("/proc/%d/root", g.vm.PID)
	image, errImage := g.host.bases.keep(context.Background(), root+insideImage)
	program, errProgram := g.host.bases.keep(context.Background(), root+insideProgram)
	err := errors.Join(errImage, errProgram)
	if err == nil {
		err = g.update(func(r *record) {
			if r.Image, r.Program, r.Accelerator = image, program, TCG; slices.Contains(args, string(KVM)) {
				r.Accelerator = KVM
			}
		})
	}
	if err != nil {
		g.log().Error("cannot copy a guest's image, so the guest cannot be started again once it stops", "err", err)
	}
}

// Revive runs a stopped guest again: from its saved memory if there is any, and otherwise from its disk. It needs no Configure.
// After an error the guest is still stopped. One that can never run again gets an End. Any other guest is left as it is.
func (h *Host) Revive(ctx context.Context, id string) error {
	g := h.find(id)
	if g == nil {
		return nil
	}
	g.changing.Lock()
	defer g.changing.Unlock()
	if status, ok := g.status(); g.gone || !ok || status.State != Stopped || status.End != nil {
		return nil
	}
	if err := g.revive(ctx); err != nil {
		return fmt.Errorf("start it again: %w", errors.Join(err, g.halt()))
	}
	g.announce()
	return nil
}

func (g *guest) revive(ctx context.Context) (err error) {
	r := g.snapshot()
	m := machine{image: g.host.bases.path(r.Image), program: g.host.bases.path(r.Program), accelerator: r.Accelerator}
	for _, path := range []string{g.file(diskFile), g.file(seedDir), m.image, m.program} {
		if _, err := os.Stat(path); errors.Is(err, fs.ErrNotExist) {
			end := explain(r.Boot != g.host.boot, false, "", nil)
			if end.Detail = path + " is missing"; r.Image == "" {
				end.Detail = "an older Berth ran it, and did not keep what it needs to start again"
			}
			g.finish(end)
			return nil
		}
	}
	if m.bin, err = findQEMU(); err != nil {
		return err
	}
	if openKVM() != nil {
		m.accelerator = TCG
	}
	// A QEMU that could not be killed earlier must not share the disk with a new one.
	if err := errors.Join(g.halt(), g.host.moveIntoRange(g)); err != nil {
		return err
	}
	if g.memory().exists() {
		loaded, err := g.restore(ctx, m)
		if loaded || err != nil {
			return err
		}
	}
	if err := errors.Join(g.memory().discard(), g.update(func(r *record) { r.Rebooted = true })); err != nil {
		return err
	}
	if err := g.launch(m); err != nil {
		return err
	}
	g.log().Info("a guest boots again from its disk")
	return g.attend()
}

// restore continues the guest from its saved memory. It returns false and no error if that memory is of no use.
func (g *guest) restore(ctx context.Context, m machine) (loaded bool, err error) {
	if m.savedModel, err = g.memory().model(m.accelerator); err == nil {
		if err := g.launch(m); err != nil {
			return false, err
		}
		err = g.memory().load(ctx, g.vm)
	}
	if ctx.Err() != nil {
		return false, context.Cause(ctx)
	} else if err != nil {
		g.log().Warn("a guest's saved memory cannot be loaded", "err", err, "qemu", process.LastLine(g.file(logFile)))
		return false, g.halt()
	}
	if err := g.memory().discard(); err != nil {
		return false, err
	}
	// The memory is now in QEMU alone, which must therefore not be ended. The guard resumes the guest if this fails.
	if err := g.vm.resume(); err != nil {
		g.log().Warn("a restored guest is still paused", "err", err)
	}
	g.log().Info("a guest was resumed from its saved memory")
	return true, g.attend()
}

// moveIntoRange gives a stopped guest another subnet if network.range has changed, and its own is no longer one of the guests'.
func (h *Host) moveIntoRange(g *guest) error {
	h.mu.Lock()
	defer h.mu.Unlock()
	first, count := netns.GuestSubnets(h.options.Range)
	if own := g.snapshot().Subnet; own >= first && own < first+count {
		return nil
	}
	subnet, err := h.freeSubnet()
	if err != nil {
		return err
	}
	return g.update(func(r *record) { r.Subnet = subnet })
}
