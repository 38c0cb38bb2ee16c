//go:build linux

package controlplane

import (
	"context"
	"errors"
	"fmt"
	"sync/atomic"
	"time"

	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"

	"github.com/berth/berth/appliance/internal/controlplane/capacity"
	"github.com/berth/berth/appliance/internal/records"
	"github.com/berth/berth/components/kine"
	"github.com/berth/berth/components/kube"
	"github.com/berth/berth/components/postgres"
)

const vaultTimeout = 3 * time.Second

// ErrDiskFull is what a tenant is told while the stores' disk is full.
var ErrDiskFull = errors.New("the host's disk is full: delete some objects, or ask its operator to make room")

// StartOptions say what came before a start.
type StartOptions struct {
	// Waking is true if the cluster was asleep, and AfterFailure if the previous start did not succeed.
	Waking, AfterFailure bool
}

// Progress describes a start that has not been collected yet.
type Progress struct {
	Step string
	// Working is false while it waits for a download or for its turn. Queued and Starved are as in capacity.Ticket.
	Working, Queued, Starved bool
}

// A start brings an instance up, from whatever part of it runs already.
type start struct {
	launcher
	ticket       *capacity.Ticket
	afterFailure bool
	working      atomic.Bool
}

// Start begins a start in the background. The instance must be provisioned, and not be starting.
func (in *Instance) Start(spec Spec, options StartOptions) {
	in.active.checked = false
	in.Health.judgeControllers()
	s := &start{
		launcher: launcher{in: in, slot: in.active, spec: spec, cfg: in.Configured(), lowMemory: in.Health.lowMemory, waking: options.Waking},
		ticket:   in.host.Queue.Join(), afterFailure: options.AfterFailure,
	}
	// Otherwise a controller that has ended the apiserver's process would do so again.
	s.mayHost = !options.AfterFailure && !in.Health.Crashes.EndedLately(time.Now())
	in.start = s
	s.run("preparing the store", in.changed, s.bringUp)
}

// CollectStart reports, once, that a start has ended and how.
func (in *Instance) CollectStart() (ended bool, err error) {
	if in.start == nil || !in.start.ended() {
		return false, nil
	}
	err, in.start = in.start.err, nil
	in.Health.noteFailedStart(err)
	return true, err
}

// CancelStart ends a start in progress, and leaves running what that has started.
func (in *Instance) CancelStart() {
	if in.start != nil {
		in.start.cancelAndWait()
		in.start = nil
	}
}

func (s *start) bringUp(ctx context.Context) error {
	defer s.ticket.Leave()
	began, in := time.Now(), s.in
	on := in.host.Runtime.Slot(in.ID, s.spec.Slot, in.Number, in.Identity)
	if err := s.checkIdentity(ctx, on); err != nil {
		return err
	}
	var opening errgroup.Group
	opening.Go(func() error { return s.timed(ctx, s.openStore) })
	if err := errors.Join(s.joinNetwork(on), opening.Wait()); err != nil {
		return err
	}
	// Adopted processes cost nothing to start, so they need no turn.
	if len(s.slot.running()) < len(kube.Members()) {
		if err := s.waitForTurn(ctx, s.ticket, in.store); err != nil {
			return err
		}
	}
	s.working.Store(true)
	s.announce("starting kube-apiserver")
	if err := s.prepareAPIServer(ctx); err != nil {
		return err
	}
	if err := s.timed(ctx, s.startAPIServer); err != nil {
		return err
	}
	if !s.waking {
		s.announce("starting kube-controller-manager and kube-scheduler")
	}
	rest, ctx := errgroup.WithContext(ctx)
	rest.Go(func() error { return s.timed(ctx, s.startControllers) })
	rest.Go(func() error { return s.timed(ctx, s.bootstrapOnce) })
	if err := rest.Wait(); err != nil {
		return err
	}
	s.slot.checked, s.slot.collectAt = true, time.Now().Add(probeValidity)
	s.slot.probe.passed()
	in.host.Metrics.Starts.Observe(time.Since(began).Seconds())
	return nil
}

// checkIdentity compares the vault's keys with their record, and the files with the keys. A vault that cannot be asked
// stops no cluster whose keys are in memory.
func (s *start) checkIdentity(ctx context.Context, on Slot) error {
	ctx, cancel := context.WithTimeout(ctx, vaultTimeout)
	defer cancel()
	if _, err := s.in.host.Identity(ctx, &s.in.record); errors.Is(err, kube.ErrMismatch) {
		return err
	}
	return on.Verify(s.in.Identity)
}

// openStore serves the instance's database, and takes a revoked owner out of it before any process runs.
func (s *start) openStore(ctx context.Context) error {
	in := s.in
	if !in.record.Provisioned && in.host.DiskFull() {
		return ErrDiskFull
	}
	if in.store == nil {
		store, err := in.host.Runtime.OpenStore(ctx, in.ID, in.Number, kine.Options{
			Database: postgres.Database{Name: Database(in.ID), Create: !in.record.Provisioned, Connections: s.cfg.Postgres.ClusterConnections},
			Turn:     in.owner.Load().Turn, Account: in.Share, Log: in.log(), Changed: in.changed,
		})
		if errors.Is(err, postgres.ErrNoDatabase) {
			return fmt.Errorf("%w: restore it, or delete the cluster", err)
		} else if err != nil {
			return err
		}
		in.store = store
	}
	// A full cluster must still be able to start. Its controller puts the limits back before it serves.
	in.store.Limit(nil)
	if !in.record.Provisioned {
		if err := in.host.Records.Advance(ctx, &in.record, func(i *records.Instance) { i.Provisioned = true }); err != nil {
			return err
		}
	}
	if s.spec.Tenant.Revoked {
		return in.EraseOwner(ctx, s.spec.Tenant.Subject)
	}
	return nil
}

// joinNetwork adopts the processes that outlived the previous daemon, with their namespace, or else makes a new namespace.
func (s *start) joinNetwork(on Slot) error {
	if s.slot.Slot != nil {
		return nil
	}
	failing := s.slot.controllersFailing
	defer func() { s.slot.controllersFailing = failing }()
	adopted := newSlot(on)
	for _, member := range kube.Members() {
		// An interrupted rollout leaves processes in the slot that is not the recorded one.
		stray, err := on.Other().Adopt(member)
		if stray != nil {
			err = stray.Stop(unix.SIGKILL, stopGrace)
		}
		survivor, errSurvivor := on.Adopt(member)
		if survivor == nil && errSurvivor == nil && adopted.alive(kube.APIServer) {
			survivor, errSurvivor = on.AdoptHosted(member, adopted.processes[kube.APIServer])
		}
		if err := errors.Join(err, errSurvivor); err != nil {
			return err
		}
		if survivor != nil {
			adopted.watch(member, survivor, s.changed)
		}
	}
	if survivors := adopted.running(); len(survivors) > 0 {
		err := on.AdoptNetwork(int(survivors[0].PID))
		if err == nil {
			s.in.log().Info("adopted the running control-plane processes", "processes", len(survivors))
			*s.slot = *adopted
			return nil
		}
		s.in.log().Warn("restarting the control-plane processes, since their network cannot be adopted", "err", err)
	}
	if err := s.in.cgroup.Remove(); err != nil {
		return err
	}
	if err := on.AttachNetwork(); err != nil {
		return err
	}
	*s.slot = *newSlot(on)
	return nil
}

func (s *start) prepareAPIServer(ctx context.Context) error {
	if err := s.in.limit(limitsOf(s.cfg, s.lowMemory)); err != nil {
		return err
	}
	// A spare that a cluster has just taken has its certificates.
	bootstrapped := s.in.record.Bootstrapped
	if bootstrapped || s.slot.Due(time.Duration(s.cfg.Certificates.Lifetime)) {
		if err := s.slot.renew(s.cfg); err != nil {
			return err
		}
	}
	if s.afterFailure && bootstrapped && !s.slot.alive(kube.APIServer) {
		return s.timed(ctx, s.restoreDefaults)
	}
	return nil
}

// restoreDefaults runs an apiserver without the tenant's admission rules until it is ready, and admits no tenant
// meanwhile. An apiserver exits if it cannot put back a default object, and a webhook can forbid that.
func (s *start) restoreDefaults(ctx context.Context) error {
	if err := s.getPrograms(ctx); err != nil {
		return err
	}
	launch := s.launch
	launch.Unguarded = true
	unguarded, err := s.slot.Start(kube.APIServer, launch)
	if err != nil {
		return err
	}
	return errors.Join(s.waitUntilReady(ctx, kube.APIServer, unguarded), unguarded.Stop(unix.SIGTERM, stopGrace))
}

// bootstrapOnce hardens a new cluster before it serves.
func (s *start) bootstrapOnce(ctx context.Context) error {
	in, spec := s.in, s.spec
	if in.record.Bootstrapped {
		return nil
	}
	// A spare gets all but an owner. Its cluster's first start does this again, on an apiserver that is warm by then.
	spec.Tenant.Revoked = spec.Tenant.Revoked || spec.Spare
	if err := in.Bootstrap(ctx, spec); err != nil || spec.Spare {
		return err
	}
	return in.host.Records.Advance(ctx, &in.record, func(i *records.Instance) { i.Bootstrapped = true })
}
