//go:build linux

// Package controlplane runs one instance of a Kubernetes control plane: its store, its network namespace, and its
// kube-apiserver, kube-controller-manager and kube-scheduler.
//
// An instance has one owner at a time, the pool of spares or a cluster's controller, and only that may call its methods.
// It knows no Cluster object. Starts and upgrades take long, so they run in the background and tell the owner when they end.
package controlplane

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"sync/atomic"
	"time"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/appliance/internal/records"
	"github.com/berth/berth/components/fairshare"
	"github.com/berth/berth/components/kine"
	"github.com/berth/berth/components/kube"
	"github.com/berth/berth/components/process"
)

// Owner is whom an instance reports to.
type Owner struct {
	Log *slog.Logger
	// Changed is called when State may have changed. It must not block.
	Changed func()
	// Turn is set in a group, where only one appliance at a time may write to the store.
	Turn *kine.Turn
}

// Spec is what an instance is to run.
type Spec struct {
	Slot, Version string
	// Issuer and Audiences go into ServiceAccount tokens.
	Issuer    string
	Audiences []string
	Settings  kube.Settings
	// Tenant gets its FrontPort from the instance.
	Tenant kube.Tenant
	// Spare is true if the instance has no tenant yet.
	Spare bool
}

// Instance is one control plane.
type Instance struct {
	ID string
	// Port, Number and Identity are set by Provision, and then never change.
	Port, Number int
	Identity     *kube.Identity
	Health       Health
	// Share is charged for what the daemon and PostgreSQL do for it.
	Share *fairshare.Account

	host   *Host
	owner  atomic.Pointer[Owner]
	cgroup Cgroup
	// own are the limits that replace the appliance's.
	own atomic.Pointer[api.ClusterLimits]

	// A start in progress has this block to itself.
	record records.Instance
	limits process.Limits
	store  Store
	active *slot

	start   *start
	rollout *Rollout
}

// SetOwner hands the instance over. Its next start checks all processes again.
func (in *Instance) SetOwner(owner Owner) {
	in.owner.Store(&owner)
	in.active.checked = false
}

func (in *Instance) log() *slog.Logger { return in.owner.Load().Log }

func (in *Instance) changed() { in.owner.Load().Changed() }

// Provision gives the instance its subnet, its port and its keys. It can be repeated.
func (in *Instance) Provision(ctx context.Context) error {
	if in.Port == 0 {
		record, err := in.host.Allocate(ctx, in.ID)
		if err != nil {
			return err
		}
		in.record, in.Port, in.Number = record, record.Port, record.Number
	}
	if in.Identity == nil {
		identity, err := in.host.Identity(ctx, &in.record)
		if err != nil {
			return err
		}
		in.Identity = identity
	}
	return nil
}

// State is an instance at one moment. While it starts, only Starting and Down are known.
type State struct {
	Starting *Progress
	// Down has the processes that are missing, or else all if they have not been checked since they started.
	Down    []kube.Member
	Running []api.MemberStatus
	// Slot is the one that serves. It is empty while the instance has no network namespace.
	Slot string
	// Store is nil while it is closed, and API until the first process is started.
	Store Store
	API   API
	// Ready and Hung are what Health.Check last found of the apiserver.
	Ready, Hung bool
	// Bootstrapped is true if the hardening was applied since the slot was started.
	Bootstrapped bool
	OwnerErased  bool
	// Settings is the digest of those that the apiserver was started with, or nil if it was adopted.
	Settings *string
}

// State has no side effects.
func (in *Instance) State() State {
	if s := in.start; s != nil {
		progress := &Progress{Step: *s.step.Load(), Working: s.working.Load(), Queued: s.ticket.Queued(), Starved: s.ticket.Starved()}
		return State{Starting: progress, Down: kube.Members()}
	}
	s := in.active
	state := State{
		Down: s.down(), Running: s.running(), Store: in.store, API: s.api, Bootstrapped: s.bootstrapped, OwnerErased: in.record.OwnerErased, Settings: s.settings,
		// Slow machines are given a longer time to start, and so a longer time to answer.
		Ready: s.probe.ready, Hung: s.probe.silentFor(time.Duration(in.Configured().Limits.StartTime) / 6),
	}
	if s.Slot != nil {
		state.Slot = s.Config().Slot
	}
	return state
}

// Config returns the files, the user and the network of the slot that serves.
func (in *Instance) Config() *kube.Plane { return in.active.Config() }

// Bootstrap applies the hardening and the owner's rights. Only a cluster's first start waits for that, so that no
// webhook of the tenant's can lock them out.
func (in *Instance) Bootstrap(ctx context.Context, spec Spec) error {
	spec.Tenant.FrontPort = int32(in.Port)
	err := in.active.api.Bootstrap(ctx, spec.Tenant)
	in.active.bootstrapped = err == nil && !spec.Spare
	return err
}

// EraseOwner removes a revoked owner's credentials. It works on the store, where no webhook can object.
func (in *Instance) EraseOwner(ctx context.Context, subject string) error {
	if err := errors.Join(in.host.Records.RevokeAll(ctx, in.ID), in.store.Erase(ctx, kube.OwnerAccountKey(subject))); err != nil {
		return fmt.Errorf("remove the revoked owner: %w", err)
	}
	return in.host.Records.Advance(ctx, &in.record, func(i *records.Instance) { i.OwnerErased = true })
}

// Repair writes the identity files from the vault again. No start may be in progress.
func (in *Instance) Repair(ctx context.Context, slot string) error {
	identity, err := in.host.Identity(ctx, &in.record)
	if err != nil {
		return err
	}
	return in.host.Runtime.Slot(in.ID, slot, in.Number, identity).Restore(identity)
}

// ApplyLimits puts the configured limits on the cgroup.
func (in *Instance) ApplyLimits() error { return in.limit(limitsOf(in.Configured(), nil)) }

func (in *Instance) limit(limits process.Limits) error {
	if limits == in.limits {
		return nil
	}
	if err := in.cgroup.Limit(limits); err != nil {
		return err
	}
	in.limits = limits
	return nil
}

// StopMembers ends the processes for the next start to replace. The store and the network namespace stay.
func (in *Instance) StopMembers() {
	in.active.stop(controllers()...)
	in.active.stop(kube.APIServer)
}

// Stop undoes a start in reverse order, and keeps the data. It also ends processes that were never adopted.
func (in *Instance) Stop() error {
	in.CancelStart()
	in.CancelRollout()
	in.Health.reset()
	in.active.close()
	err := in.cgroup.Remove()
	if in.store != nil {
		in.store.Close()
	}
	if in.active.Slot != nil {
		err = errors.Join(err, in.active.DetachNetwork())
	}
	in.limits, in.store, in.active = process.Limits{}, nil, new(slot)
	return err
}
