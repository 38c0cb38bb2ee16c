//go:build linux

package qemu

import (
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/berth/berth/components/process"
)

const (
	watchInterval = 2 * time.Second
	// A guest whose QEMU fails maxFailures times within failureWindow cannot return.
	maxFailures   = 5
	failureWindow = 10 * time.Minute
)

// watch looks after one run of QEMU until it exits.
func (g *guest) watch(vm *vm, guard *spaceGuard) {
	for tick := time.Tick(watchInterval); vm.Alive(); {
		if err := errors.Join(process.RotateLog(g.file(consoleFile)), process.RotateLog(g.file(logFile))); err != nil {
			g.log().Error("cannot rotate a guest's log", "err", err)
		}
		select {
		case <-vm.Done():
		case <-tick:
			g.guard(vm, guard)
		}
	}
	g.changing.Lock()
	defer g.changing.Unlock()
	if g.vm == vm { // otherwise Berth has ended it
		g.failures = append(slices.DeleteFunc(g.failures, func(at time.Time) bool { return time.Since(at) > failureWindow }), time.Now())
		g.exited(vm.Wait(context.Background()))
		g.announce()
	}
}

func (g *guest) guard(vm *vm, guard *spaceGuard) {
	g.changing.Lock()
	defer g.changing.Unlock()
	if g.vm != vm {
		return
	}
	paused, err := guard.look(vm)
	if err != nil {
		g.log().Debug("a guest's QEMU does not answer", "err", err)
		return
	}
	state := Running
	if paused {
		state = Paused
	}
	if g.snapshot().Status.State != state {
		g.log().Warn("a guest was paused or resumed because of the free space on the host's disk", "state", state)
		g.setState(state)
		g.announce()
	}
}

// exited decides whether a guest whose QEMU is gone has ended, or is to be started again.
func (g *guest) exited(exit error) {
	r := g.snapshot()
	lastLine := process.LastLine(g.file(logFile))
	if r.Stopping {
		lastLine = "" // a poweroff was Berth's doing
	}
	end := explain(r.Boot != g.host.boot, g.group.OOMKills() > 0, lastLine, exit)
	switch {
	case end.Reason == PoweredOff || g.id == probeID:
		g.finish(end)
	case len(g.failures) >= maxFailures:
		end.Detail = strings.TrimSpace(fmt.Sprintf("its QEMU failed %d times within %v. %s", maxFailures, failureWindow, end.Detail))
		g.finish(end)
	default:
		if exit != nil {
			g.log().Warn("a guest's QEMU has failed", "reason", end.Reason, "detail", end.Detail)
		}
		if err := g.halt(); err != nil {
			g.log().Error("cannot clean up after a guest", "err", err)
		}
	}
}

// giveUp ends a guest that runs, and keeps its disk.
func (g *guest) giveUp(detail string) {
	g.changing.Lock()
	defer g.changing.Unlock()
	if g.vm != nil && g.snapshot().Status.End == nil {
		g.finish(End{Reason: HostReboot, Detail: detail})
		g.announce()
	}
}

// finish records why the guest ended, and then frees what it had, because that takes the evidence away.
func (g *guest) finish(end End) {
	end.At = time.Now().UTC()
	g.log().Info("a guest ended", "reason", end.Reason, "detail", end.Detail)
	g.mu.Lock()
	// The end counts even if a full disk keeps it from being stored.
	g.record.Format, g.record.Status.End = format, &end
	err := save(g.file(recordFile), g.record)
	g.mu.Unlock()
	close(g.ended)
	if err := errors.Join(err, g.cleanUp()); err != nil {
		g.log().Error("cannot clean up after a guest", "err", err)
	}
}

// explain picks the reason for an exit. lastLine is from QEMU's own log, which the guest cannot write.
func explain(rebooted, killedForMemory bool, lastLine string, exit error) End {
	switch {
	case strings.Contains(lastLine, poweroffEvent):
		return End{Reason: PoweredOff}
	case rebooted:
		return End{Reason: HostReboot}
	case killedForMemory:
		return End{Reason: OutOfMemory}
	}
	detail := "QEMU is gone"
	if exit != nil {
		detail = "QEMU: " + exit.Error()
	}
	if lastLine != "" {
		detail += "; its log ends: " + lastLine
	}
	return End{Reason: Exited, Detail: detail}
}

// halt kills QEMU and frees its network and its cgroup. It touches no file, and may be called again after a failure.
func (g *guest) halt() error {
	g.setState(Stopped)
	if g.server != nil {
		g.server.Close()
	}
	if g.vm != nil {
		if err := g.vm.Stop(unix.SIGKILL, 10*time.Second); err != nil {
			return err
		}
		g.vm = nil
	}
	if g.network != nil {
		if err := g.network.Detach(); err != nil {
			return err
		}
		g.network = nil
	}
	return g.group.Remove()
}

// cleanUp halts a guest that has ended. Its disk is removed only if it turned itself off.
func (g *guest) cleanUp() error {
	if err := g.halt(); err != nil || g.snapshot().Status.End.Reason != PoweredOff {
		return err
	}
	return errors.Join(os.RemoveAll(g.file(diskFile)), os.RemoveAll(g.file(seedDir)))
}

// remove leaves nothing of the guest.
func (g *guest) remove() error {
	// The id may be another guest's by now.
	if g.gone {
		return nil
	}
	if err := g.halt(); err != nil {
		return err
	}
	if err := os.RemoveAll(g.file("")); err != nil {
		return err
	}
	g.gone = true
	g.host.mu.Lock()
	defer g.host.mu.Unlock()
	delete(g.host.guests, g.id)
	return nil
}
