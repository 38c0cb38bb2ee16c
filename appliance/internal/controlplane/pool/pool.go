//go:build linux

// Package pool keeps spares: instances that run before any cluster has them, so that a new cluster is Ready at once.
package pool

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"sync"
	"time"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/appliance/config"
	"github.com/berth/berth/appliance/internal/controlplane"
	"github.com/berth/berth/appliance/internal/records"
	"github.com/berth/berth/components/kube"
	"github.com/berth/berth/internal/channel"
)

// reconcileTimeout bounds a wait for a database that is away.
const reconcileTimeout = time.Minute

// Records is what the pool needs of package records.
type Records interface {
	AddSpare(context.Context, records.Spare) error
	Spares(context.Context) ([]records.Spare, error)
	DropSpare(ctx context.Context, id string) error
}

// Options are what a Pool works with.
type Options struct {
	Host    *controlplane.Host
	Records Records
	// Wanted returns how many spares to keep while memory allows, and Clusters how many clusters the host has.
	Wanted, Clusters func() int
	// Ingresses is true if the appliance serves them.
	Ingresses bool
	Log       *slog.Logger
}

// Pool owns the spares. It is safe for concurrent use.
type Pool struct {
	Options
	wake chan struct{}

	mu        sync.Mutex
	spares    []spare
	notBefore time.Time
}

type spare struct {
	*controlplane.Instance
	version string
	// limits are those that its processes were started under, if this daemon made it.
	limits *config.Limits
}

func (s spare) ready() bool { return s.State().Down == nil }

// New returns a pool that does nothing until Start.
func New(options Options) *Pool { return &Pool{Options: options, wake: make(chan struct{}, 1)} }

// Start keeps the wanted number of spares until ctx ends.
func (p *Pool) Start(ctx context.Context) error {
	for shortage := false; ; {
		again, err := p.reconcile(ctx, shortage)
		if err != nil && ctx.Err() == nil {
			again = checkInterval
			p.Log.Warn("cannot reconcile the spares", "err", err)
		}
		var due <-chan time.Time
		if again > 0 {
			due = time.After(again)
		}
		shortage = false
		select {
		case <-ctx.Done():
			return nil
		case <-p.Host.Meter.Shortages():
			shortage = true
		case <-p.wake:
		case <-due:
		}
	}
}

// Enqueue asks for a reconcile, as after a change of the configuration.
func (p *Pool) Enqueue() { channel.Notify(p.wake) }

// reconcile returns when it should be called again, or zero if the pool is empty and is to stay so.
func (p *Pool) reconcile(ctx context.Context, shortage bool) (again time.Duration, err error) {
	ctx, cancel := context.WithTimeout(ctx, reconcileTimeout)
	defer cancel()
	p.mu.Lock()
	defer p.mu.Unlock()
	defer p.count()
	if err := p.load(ctx); err != nil {
		return 0, err
	}
	configured := p.Wanted()
	left, err := p.Host.Meter.MemoryLeft()
	if err != nil || configured == 0 && len(p.spares) == 0 {
		return 0, err
	}
	wanted, evicting := target(configured, left, shortage)
	if evicting {
		p.notBefore = time.Now().Add(retryDelay)
	}
	p.prune(ctx, wanted)

	f, stopped := facts{wanted: wanted, memoryLeft: left, delay: time.Until(p.notBefore), hostBusy: p.Host.Queue.Busy()}, spare{}
	for _, s := range p.spares {
		switch {
		case s.ready():
			f.ready++
		case s.State().Starting != nil:
			f.starting++
		default:
			f.stopped, stopped = f.stopped+1, s
		}
	}
	next, again := decide(f)
	switch next {
	case startStopped:
		stopped.Start(p.spec(stopped), controlplane.StartOptions{})
	case add:
		if err := p.add(ctx); err != nil {
			p.Log.Warn("cannot make a spare", "err", err)
			p.notBefore = time.Now().Add(retryDelay)
		}
	}
	return again, nil
}

// count refreshes the meter's counters. The caller must hold mu.
func (p *Pool) count() {
	ready := 0
	for _, s := range p.spares {
		if s.ready() {
			ready++
		}
	}
	p.Host.Meter.SetSpares(len(p.spares), ready)
}

// load finds the spares of the previous daemon, whose processes may still run, and any whose record could not be dropped.
func (p *Pool) load(ctx context.Context) error {
	all, err := p.Records.Spares(ctx)
	for _, record := range all {
		if !slices.ContainsFunc(p.spares, func(known spare) bool { return known.ID == record.Instance }) {
			p.spares = append(p.spares, p.newSpare(record))
		}
	}
	// The clusters of a daemon that has just started come first.
	p.notBefore = cmp.Or(p.notBefore, time.Now().Add(startDelay))
	return err
}

func (p *Pool) newSpare(record records.Spare) spare {
	owner := controlplane.Owner{Log: p.Log.With("spare", record.Instance), Changed: p.Enqueue}
	return spare{Instance: p.Host.Instance(record.Instance, owner), version: record.Version}
}

func (p *Pool) spec(s spare) controlplane.Spec {
	return controlplane.Spec{Slot: "a", Version: s.version, Spare: true, Tenant: kube.Tenant{Subject: api.OperatorSubject, Ingresses: p.Ingresses}}
}

// prune destroys the spares that are outdated, have failed or are too many.
func (p *Pool) prune(ctx context.Context, wanted int) {
	kept, cfg := 0, p.Host.Config()
	p.spares = slices.DeleteFunc(p.spares, func(s spare) bool {
		if kept < wanted && !outdated(s, cfg) {
			err := p.maintain(ctx, s)
			if err == nil {
				kept++
				return false
			}
			p.Log.Warn("a spare has failed, and will be replaced", "spare", s.ID, "err", err)
			p.notBefore = time.Now().Add(retryDelay)
		}
		p.Discard(ctx, s.Instance)
		return true
	})
}

// maintain returns an error if a spare is of no use.
func (p *Pool) maintain(ctx context.Context, s spare) error {
	if _, err := s.CollectStart(); err != nil {
		return err
	}
	switch state := s.State(); {
	case state.Starting != nil:
		return nil
	case state.Slot == "":
		return s.Provision(ctx)
	case state.Down != nil:
		return fmt.Errorf("it has lost %s", state.Down)
	}
	if err := s.Health.Check(ctx, p.spec(s), false); err != nil {
		return err
	}
	s.Health.RotateLogs()
	s.Health.CollectGarbage(ctx)
	return nil
}

func (p *Pool) add(ctx context.Context) error {
	if err := p.Host.Meter.RoomToCreate(p.Clusters()); err != nil {
		return nil //nolint:nilerr // a host that is full needs no spare
	}
	cfg := p.Host.Config()
	record := records.Spare{Instance: controlplane.NewID(), Version: cfg.Kubernetes.Version}
	added := p.newSpare(record)
	added.limits = &cfg.Limits
	err := added.Provision(ctx)
	if err == nil {
		err = p.Records.AddSpare(ctx, record)
	}
	if err != nil {
		p.Discard(ctx, added.Instance)
		return err
	}
	p.spares = append(p.spares, added)
	added.Start(p.spec(added), controlplane.StartOptions{})
	return nil
}

// Take hands over the best spare of a version, or returns nil. One that is still starting saves time too.
// Its record is dropped first, so that no crash lets a second cluster take it.
func (p *Pool) Take(ctx context.Context, version string) (*controlplane.Instance, error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	// A spare does not listen on its port, so another program may have taken that.
	fits := func(s spare) bool { return s.version == version && (s.Port == 0 || p.Host.Addresses.Usable(s.Port)) }
	at := slices.IndexFunc(p.spares, func(s spare) bool { return s.ready() && fits(s) })
	if at < 0 {
		at = slices.IndexFunc(p.spares, fits)
	}
	if at < 0 {
		return nil, nil
	}
	taken := p.spares[at].Instance
	p.spares, p.notBefore = slices.Delete(p.spares, at, at+1), time.Now().Add(startDelay)
	p.count()
	defer p.Enqueue()
	taken.CancelStart()
	if err := p.Records.DropSpare(ctx, taken.ID); err != nil {
		return nil, errors.Join(err, taken.Stop())
	}
	return taken, nil
}

// Discard destroys a spare that has left the pool. After a failure the pool finds it again, or else package gc does.
func (p *Pool) Discard(ctx context.Context, in *controlplane.Instance) {
	err := cmp.Or(in.Stop(), p.Records.DropSpare(ctx, in.ID))
	if err == nil {
		err = p.Host.Destroy(ctx, in.ID)
	}
	if err != nil {
		p.Log.Warn("a spare will be removed later", "spare", in.ID, "err", err)
	}
}

// Close stops the spares, and keeps their data for the next daemon. Start must have returned.
func (p *Pool) Close() {
	p.mu.Lock()
	defer p.mu.Unlock()
	for _, s := range p.spares {
		if err := s.Stop(); err != nil {
			p.Log.Warn("a spare did not stop cleanly", "spare", s.ID, "err", err)
		}
	}
}
