//go:build linux

package controlplane

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/dustin/go-humanize"

	"github.com/berth/berth/appliance/config"
	"github.com/berth/berth/appliance/internal/controlplane/capacity"
	"github.com/berth/berth/components/kube"
	"github.com/berth/berth/components/process"
)

// checkInterval is how often a process that is starting is asked whether it is ready.
const checkInterval = 25 * time.Millisecond

// A launcher starts the processes of one slot in the background, for a start or for a rollout.
type launcher struct {
	task
	in        *Instance
	slot      *slot
	spec      Spec
	cfg       *config.Config
	lowMemory *LowMemory
	// launch is set by getPrograms.
	launch kube.Launch
	// waking is true if the cluster was whole when it fell asleep, so that its apiserver is all that a request must wait for.
	waking bool
	// mayHost is false if the controllers must have processes of their own, and startedAPIServer is true once it has started one.
	mayHost, startedAPIServer bool
}

// waitForTurn gets the version's programs, and waits until they may be started. The restart of one process needs no
// memory that its cluster did not have.
func (l *launcher) waitForTurn(ctx context.Context, ticket *capacity.Ticket, store Store) error {
	over := l.announceIfSlow("getting Kubernetes " + l.spec.Version)
	err := l.getPrograms(ctx)
	over()
	if err != nil {
		return err
	}
	defer l.announceIfSlow("waiting for other clusters to start")()
	if len(l.slot.running()) == 0 {
		if err := ticket.WaitForMemory(ctx, store.Usage().Objects); err != nil {
			return err
		}
	}
	return ticket.WaitForTurn(ctx)
}

// getPrograms downloads the version's programs if need be. It can be repeated.
func (l *launcher) getPrograms(ctx context.Context) error {
	if l.launch.Programs != "" {
		return nil
	}
	programs, err := l.in.host.Programs(ctx, l.spec.Version)
	if err != nil {
		return err
	}
	l.launch = kube.Launch{
		Programs: programs, Limits: limitsOf(l.cfg, l.lowMemory), SaveMemory: l.cfg.Limits.SaveMemory, LowMemory: l.lowMemory != nil,
		Issuer: l.spec.Issuer, Audiences: l.spec.Audiences, Settings: l.spec.Settings,
	}
	return nil
}

// startMissing starts those of the members that do not run, and does not wait for them.
func (l *launcher) startMissing(ctx context.Context, members ...kube.Member) error {
	for _, member := range members {
		if l.slot.alive(member) {
			continue
		}
		// A start that found every process running has not got the programs yet.
		if err := l.getPrograms(ctx); err != nil {
			return err
		}
		started, err := l.startMember(member)
		if err != nil {
			return err
		}
		l.slot.watch(member, started, l.in.changed)
		if member == kube.APIServer {
			l.startedAPIServer, l.slot.settings = true, new(l.spec.Settings.Digest())
		}
	}
	return nil
}

// startMember runs a controller inside the apiserver's process where it can. A controller that fails may end that process, so
// none joins an apiserver that serves already.
func (l *launcher) startMember(member kube.Member) (Process, error) {
	if member != kube.APIServer && l.mayHost && l.startedAPIServer && l.slot.alive(kube.APIServer) {
		if hosted, err := l.slot.StartHosted(member, l.slot.processes[kube.APIServer], l.launch); hosted != nil || err != nil {
			return hosted, err
		}
	}
	return l.slot.Start(member, l.launch)
}

// timed runs a step, which gets a third of the time to start.
func (l *launcher) timed(ctx context.Context, step func(context.Context) error) error {
	limit := time.Duration(l.cfg.Limits.StartTime) / 3
	ctx, cancel := context.WithTimeoutCause(ctx, limit, fmt.Errorf("not done within %s", limit))
	defer cancel()
	return step(ctx)
}

func (l *launcher) startAPIServer(ctx context.Context) error {
	if err := l.startMissing(ctx, kube.APIServer); err != nil {
		return err
	}
	return l.waitUntilReady(ctx, kube.APIServer, l.slot.processes[kube.APIServer])
}

func (l *launcher) startControllers(ctx context.Context) error {
	// After a wake, Health.Check finds those that fail.
	if err := l.startMissing(ctx, controllers()...); err != nil || l.waking || l.slot.controllersFailing {
		return err
	}
	for _, member := range controllers() {
		if err := l.waitUntilReady(ctx, member, l.slot.processes[member]); err != nil {
			return controllerError{err, member}
		}
	}
	return nil
}

func (l *launcher) waitUntilReady(ctx context.Context, member kube.Member, running Process) error {
	ask := func(ctx context.Context) error { return l.slot.api.Probe(ctx, member) }
	if l.waking {
		ask = l.slot.api.Serves
	}
	oomKills := l.in.cgroup.OOMKills()
	var last error
	var previous time.Duration
	for {
		asked := time.Now()
		err := ask(ctx)
		if err == nil {
			return nil
		}
		if ctx.Err() == nil || last == nil {
			last = err
		}
		// On a slow machine, asking would take the processor from the process. One slow answer is no sign of that: an
		// apiserver accepts a connection long before it serves.
		took := time.Since(asked)
		pause := max(checkInterval, min(5*took, 5*previous, 3*time.Second))
		previous = took
		select {
		case <-running.Done():
			if l.in.cgroup.OOMKills() > oomKills {
				return fmt.Errorf("%s was killed, since the cluster ran out of memory: limits.memory is %s", member, humanize.IBytes(uint64(l.cfg.Limits.Memory)))
			}
			return fmt.Errorf("%s ended (%w); its log ends: %s", member, cmp.Or(running.Wait(context.WithoutCancel(ctx)), errors.New("exit status 0")),
				process.LastLine(l.slot.Config().Log(member)))
		case <-ctx.Done():
			return fmt.Errorf("%s is not ready (%w): %w", member, context.Cause(ctx), last)
		case <-time.After(pause):
		}
	}
}
