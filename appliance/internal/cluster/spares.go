//go:build linux

package cluster

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"k8s.io/apimachinery/pkg/types"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/appliance/config"
	"github.com/berth/berth/appliance/internal/records"
)

// This file keeps the spares: instances that run before any cluster has them. The pass with the empty key tends them.

const (
	// A spare is started while this much memory is left over, and given up below half of it.
	spareHeadroom = 2 << 30
	// spareDelay leaves the processors to the first requests of a cluster that has just taken a spare.
	spareDelay = 2 * time.Second
	// spareRetry is the pause after a spare has failed, or has had to give way.
	spareRetry = time.Minute
)

type spare struct {
	*instance
	version string
	// limits are those that its members were started under, if this daemon made it.
	limits *config.Limits
}

type spares struct {
	mu        sync.Mutex
	idle      []spare
	notBefore time.Time
	// inTheWay is set by a cluster that lacks memory or a lease.
	inTheWay     atomic.Bool
	kept, usable atomic.Int32
}

// Spares returns how many there are, and how many of those have started.
func (r *Reconciler) Spares() (kept, started int) {
	return int(r.spares.kept.Load()), int(r.spares.usable.Load())
}

// count comes before mu is released.
func (s *spares) count() {
	usable := 0
	for _, idle := range s.idle {
		if idle.usable() {
			usable++
		}
	}
	s.kept.Store(int32(len(s.idle)))
	s.usable.Store(int32(usable))
}

func (s spare) usable() bool { return s.start == nil && s.plane.down() == nil }

func (r *Reconciler) pokeSpares() { r.Poke(types.NamespacedName{}) }

// evictSpares frees what they hold for a cluster that needs it.
func (r *Reconciler) evictSpares() {
	if r.spares.kept.Load() > 0 {
		r.spares.inTheWay.Store(true)
		r.pokeSpares()
	}
}

// claimSpare returns the best spare for a new cluster, or nil. One that is still starting saves time too.
// Its record goes before a status can name it, so that no crash lets it be claimed again.
func (r *Reconciler) claimSpare(ctx context.Context, cluster *api.Cluster, version string) (*instance, error) {
	spec := cluster.Spec
	if !cluster.IsRunning() || cluster.DeletionTimestamp != nil || spec.ServiceAccountIssuer != "" || len(spec.APIAudiences) > 0 {
		return nil, nil
	}
	s := &r.spares
	s.mu.Lock()
	defer s.mu.Unlock()
	// A spare does not listen on its port, so another program may have taken that.
	fits := func(s spare) bool { return s.version == version && (s.port == 0 || r.portFree(s.port)) }
	at := slices.IndexFunc(s.idle, func(s spare) bool { return s.usable() && fits(s) })
	if at < 0 {
		at = slices.IndexFunc(s.idle, fits)
	}
	if at < 0 {
		return nil, nil
	}
	claimed := s.idle[at].instance
	s.idle, s.notBefore = slices.Delete(s.idle, at, at+1), time.Now().Add(spareDelay)
	s.count()
	defer r.pokeSpares()
	claimed.cancelStart()
	if err := r.Records.DropSpare(ctx, claimed.id); err != nil {
		return nil, errors.Join(err, claimed.release())
	}
	return claimed, nil
}

// inherit gives a new instance what runs of its spare. Its first start then finds little left to do.
func (r *Reconciler) inherit(in, from *instance) {
	in.lease, in.port, in.number, in.identity, in.plane = from.lease, from.port, from.number, from.identity, from.plane
	in.plane.checked = false
	for member, running := range in.plane.members {
		r.keep(in, &in.plane, member, running)
	}
	in.log.Info("the cluster takes a spare", "instance", in.id)
}

// discard destroys a spare that is no longer idle. What a failure leaves is taken up again, or else swept as an orphan.
func (r *Reconciler) discard(ctx context.Context, in *instance) {
	err := cmp.Or(in.release(), r.Records.DropSpare(ctx, in.id))
	if err == nil {
		err = r.destroy(ctx, in.id)
	}
	if err != nil {
		in.log.Warn("a spare will be removed later", "err", err)
	}
}

// tendSpares brings them to the wanted number, and returns when it should be called again.
func (r *Reconciler) tendSpares(ctx context.Context) (again time.Duration, err error) {
	s := &r.spares
	s.mu.Lock()
	defer s.mu.Unlock()
	defer s.count()
	if err := r.loadSpares(ctx); err != nil {
		return 0, err
	}
	left, err := r.memoryLeft()
	if err != nil {
		return 0, err
	}
	wanted := r.WantedSpares()
	if wanted == 0 && len(s.idle) == 0 {
		return 0, nil
	}
	if s.inTheWay.Swap(false) || left < spareHeadroom/2 {
		wanted, s.notBefore = 0, time.Now().Add(spareRetry)
	}
	kept, cfg := 0, r.Config()
	s.idle = slices.DeleteFunc(s.idle, func(idle spare) bool {
		if kept < wanted && idle.version == cfg.Kubernetes.Version && (idle.limits == nil || *idle.limits == cfg.Limits) {
			err := r.lookAfter(ctx, idle)
			if err == nil {
				kept++
				return false
			}
			idle.log.Warn("a spare has failed, and will be replaced", "err", err)
			s.notBefore = time.Now().Add(spareRetry)
		}
		r.discard(ctx, idle.instance)
		return true
	})

	at := slices.IndexFunc(s.idle, func(s spare) bool { return !s.usable() })
	switch {
	case at < 0 && (kept == wanted || left < spareHeadroom), at >= 0 && s.idle[at].start != nil:
	case time.Until(s.notBefore) > 0 || r.gate.busy():
		return min(max(time.Until(s.notBefore), spareDelay/2), upkeepInterval), nil
	case at >= 0:
		r.passOver(s.idle[at]).launchStart(false)
	default:
		if err := r.addSpare(ctx); err != nil {
			r.Log.Warn("no spare is kept for now", "err", err)
			s.notBefore = time.Now().Add(spareRetry)
		}
	}
	return upkeepInterval, nil
}

// loadSpares takes up those of the previous daemon, whose members may still run, and any whose record could not be dropped.
func (r *Reconciler) loadSpares(ctx context.Context) error {
	s := &r.spares
	all, err := r.Records.Spares(ctx)
	for _, record := range all {
		if !slices.ContainsFunc(s.idle, func(known spare) bool { return known.id == record.Instance }) {
			s.idle = append(s.idle, r.newSpare(record))
		}
	}
	// The clusters of a daemon that has just started come first.
	if s.notBefore.IsZero() {
		s.notBefore = time.Now().Add(spareDelay)
	}
	return err
}

func (r *Reconciler) newSpare(record records.Spare) spare {
	in := &instance{id: record.Instance, nodes: r.Nodes.Instances, log: r.Log.With("spare", record.Instance)}
	in.plane.Group = r.Group.Child(in.id)
	return spare{instance: in, version: record.Version}
}

func (r *Reconciler) addSpare(ctx context.Context) error {
	if err := r.RoomToCreate(len(r.hosted())); err != nil {
		return nil //nolint:nilerr // a host that is full needs no spare
	}
	record := records.Spare{Instance: newInstanceID(), Version: r.Config().Kubernetes.Version}
	added := r.newSpare(record)
	added.limits = &r.Config().Limits
	err := r.passOver(added).provide(ctx)
	if err == nil {
		err = r.Records.AddSpare(ctx, record)
	}
	if err != nil {
		r.discard(ctx, added.instance)
		return err
	}
	r.spares.idle = append(r.spares.idle, added)
	r.passOver(added).launchStart(false)
	return nil
}

// passOver lends a spare the steps of a cluster's pass. Its Cluster has no name, and is never saved.
func (r *Reconciler) passOver(s spare) *pass {
	return &pass{Reconciler: r, in: s.instance, cluster: &api.Cluster{Status: api.ClusterStatus{Slot: "a", Version: s.version}}}
}

// lookAfter returns an error if a spare is of no use.
func (r *Reconciler) lookAfter(ctx context.Context, s spare) error {
	p := r.passOver(s)
	if s.start != nil && s.start.ended() {
		err := s.start.err
		if s.start = nil; err != nil {
			return err
		}
	}
	switch {
	case s.start != nil:
		return nil
	case s.plane.Network == nil:
		return p.provide(ctx)
	case !s.usable():
		return errors.New("it has lost " + names(s.plane.down()))
	case !p.probe(ctx):
		return s.attempts.cause
	}
	p.rotateLogs()
	p.trim(ctx)
	return nil
}

// stopSpares keeps their data for the next daemon.
func (r *Reconciler) stopSpares() {
	r.spares.mu.Lock()
	defer r.spares.mu.Unlock()
	for _, idle := range r.spares.idle {
		if err := idle.release(); err != nil {
			idle.log.Warn("the spare did not stop cleanly", "err", err)
		}
	}
}
