//go:build linux

package cluster

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"sync/atomic"
	"time"

	"github.com/dustin/go-humanize"
	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/appliance/config"
	"github.com/berth/berth/appliance/internal/records"
	"github.com/berth/berth/components/kine"
	"github.com/berth/berth/components/kube"
	"github.com/berth/berth/components/postgres"
	"github.com/berth/berth/components/process"
)

const (
	// checkInterval is how often a member that is starting is asked whether it is ready.
	checkInterval = 25 * time.Millisecond
	vaultPatience = 3 * time.Second
)

// A start brings a plane up, from whatever part of it runs already. It runs beside the passes.
type start struct {
	*Reconciler
	in *instance
	// plane is the instance's, or in a roll the one that is to follow it.
	plane   *plane
	cluster *api.Cluster
	cfg     *config.Config
	denied  bool
	// lowMemory is set if the members are to take only deletions.
	lowMemory *lowMemory
	// failedBefore is true if the previous start did not succeed.
	failedBefore bool
	// waking is true if the cluster was whole when it fell asleep, so that its apiserver is all that a request must wait for.
	waking bool

	// step says what it is doing. working is false while it waits for a download or for its turn.
	step    atomic.Pointer[string]
	working atomic.Bool
	// queued is true while it waits at the gate for more than a turn, and tooLarge once it has had to let others pass.
	queued, tooLarge atomic.Bool

	cancel context.CancelFunc
	done   chan struct{}
	err    error
}

func (p *pass) launchStart(waking bool) {
	p.in.plane.checked = false
	p.in.start = p.aside(&p.in.plane, "preparing the store", func(s *start, ctx context.Context) error {
		s.waking = waking
		s.gate.starts.Add(1)
		defer s.gate.starts.Add(-1)
		return s.run(ctx)
	})
}

// aside runs work on a plane beside the passes, and asks for one when it ends.
func (p *pass) aside(on *plane, step string, work func(*start, context.Context) error) *start {
	ctx, cancel := context.WithCancel(context.Background())
	s := &start{Reconciler: p.Reconciler, in: p.in, plane: on, cluster: p.cluster.DeepCopy(), cfg: p.Config(), denied: p.denied, cancel: cancel, done: make(chan struct{})}
	s.lowMemory = p.in.health.lowMemory
	s.failedBefore = p.in.attempts.cause != nil && p.in.attempts.count > 0
	s.step.Store(&step)
	go func() {
		defer s.Poke(s.in.key)
		defer close(s.done)
		defer cancel()
		s.err = work(s, ctx)
	}()
	return s
}

func (s *start) ended() bool {
	select {
	case <-s.done:
		return true
	default:
		return false
	}
}

func (s *start) abandon() {
	s.cancel()
	<-s.done
}

func (in *instance) cancelStart() {
	if in.start != nil {
		in.start.abandon()
		in.start = nil
	}
}

func (s *start) announce(step string) {
	s.step.Store(&step)
	s.Poke(s.in.key)
}

// within runs a step, which gets a third of the time to start.
func (s *start) within(ctx context.Context, step func(context.Context) error) error {
	limit := time.Duration(s.cfg.Limits.StartTime) / 3
	ctx, cancel := context.WithTimeoutCause(ctx, limit, fmt.Errorf("not done within %s", limit))
	defer cancel()
	return step(ctx)
}

func (s *start) run(ctx context.Context) error {
	began, plane := time.Now(), &s.in.plane
	plane.Files, plane.Identity = s.files(s.in.id, s.cluster.Status.Slot, s.in.number), s.in.identity
	plane.StoreSocket = filepath.Join(s.Sockets, s.in.id, "kine.sock")
	if err := s.checkIdentity(ctx); err != nil {
		return err
	}
	var opening errgroup.Group
	opening.Go(func() error { return s.within(ctx, s.openStore) })
	if err := errors.Join(s.join(), opening.Wait()); err != nil {
		return err
	}
	// Adopted members cost nothing to start, so they need no turn.
	if len(plane.running()) < len(kube.Members()) {
		done, err := s.awaitTurn(ctx, s.cluster.Status.Version)
		if err != nil {
			return err
		}
		defer done()
	}
	s.working.Store(true)
	s.announce("starting kube-apiserver")
	if err := plane.limit(limitsOf(s.cfg, s.lowMemory)); err != nil {
		return err
	}
	// A spare that has just been claimed has its certificates.
	if lifetime := time.Duration(s.cfg.Certificates.Lifetime); s.in.lease.Bootstrapped || plane.Due(lifetime) {
		if err := plane.renew(lifetime); err != nil {
			return err
		}
	}
	if s.failedBefore && s.in.lease.Bootstrapped && !plane.alive(kube.APIServer) {
		if err := s.within(ctx, s.restoreDefaults); err != nil {
			return err
		}
	}
	if err := s.within(ctx, func(ctx context.Context) error { return s.bringUp(ctx, kube.APIServer) }); err != nil {
		return err
	}
	if !s.waking {
		s.announce("starting kube-controller-manager and kube-scheduler")
	}
	rest, ctx := errgroup.WithContext(ctx)
	rest.Go(func() error {
		return s.within(ctx, func(ctx context.Context) error { return s.bringUp(ctx, controllers()...) })
	})
	rest.Go(func() error { return s.within(ctx, s.bootstrapOnce) })
	if err := rest.Wait(); err != nil {
		return err
	}
	plane.checked, plane.answeredAt, plane.silentSince = true, time.Now(), time.Time{}
	plane.trimAt = time.Now().Add(upkeepInterval / 2)
	s.metrics.starts.Observe(time.Since(began).Seconds())
	return nil
}

func launchOf(cfg *config.Config, cluster *api.Cluster, low *lowMemory, programs string) kube.Launch {
	return kube.Launch{
		Programs: programs, Limits: limitsOf(cfg, low), SaveMemory: cfg.Limits.SaveMemory, LowMemory: low != nil,
		Issuer: cluster.Spec.ServiceAccountIssuer, Audiences: cluster.Spec.APIAudiences,
	}
}

// checkIdentity compares the vault's bundle with its record, and the files with the bundle. A vault that
// cannot be asked stops no cluster whose bundle is in memory.
func (s *start) checkIdentity(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, vaultPatience)
	defer cancel()
	if _, err := s.loadIdentity(ctx, s.in); errors.Is(err, kube.ErrMismatch) {
		return err
	}
	return s.in.plane.Verify(s.in.identity)
}

// restoreDefaults runs an apiserver without the tenant's admission rules until it is ready, and admits no tenant
// meanwhile. An apiserver exits if it cannot put back a default object, and a webhook can forbid that.
func (s *start) restoreDefaults(ctx context.Context) error {
	plane := &s.in.plane
	launch := plane.launch
	launch.Unguarded = true
	unguarded, err := plane.Start(kube.APIServer, launch)
	if err != nil {
		return err
	}
	return errors.Join(s.await(ctx, kube.APIServer, unguarded), unguarded.Stop(unix.SIGTERM, stopGrace))
}

// limitsOf returns the cgroup's limits. low is nil for a cluster that runs as usual.
func limitsOf(cfg *config.Config, low *lowMemory) process.Limits {
	limits := process.Limits{Memory: int64(cfg.Limits.Memory), CPUs: cfg.Limits.CPUs, Processes: cfg.Limits.Processes}
	if low != nil {
		limits.Memory = max(limits.Memory, low.granted)
	}
	return limits
}

// openStore serves the cluster's database, and takes a revoked owner out of it before any member runs.
func (s *start) openStore(ctx context.Context) (err error) {
	in, plane := s.in, &s.in.plane
	if !in.lease.Provisioned && s.diskFull() {
		return errDiskFull
	}
	if plane.store == nil {
		if err := os.MkdirAll(filepath.Dir(plane.StoreSocket), 0o755); err != nil {
			return fmt.Errorf("make the store's directory: %w", err)
		}
		plane.store, err = kine.Open(ctx, s.Postgres, kine.Options{
			Database: postgres.Database{Name: databaseName(in.id), Create: !in.lease.Provisioned, Connections: s.cfg.Postgres.ClusterConnections},
			Socket:   plane.StoreSocket, User: plane.User, Turn: in.turn(), Log: in.log,
			Watermark: filepath.Join(plane.Dir, "store.revision"), Changed: func() { s.Poke(in.key) },
		})
		if errors.Is(err, postgres.ErrNoDatabase) {
			return fmt.Errorf("%w: restore it, or delete the cluster", err)
		} else if err != nil {
			return err
		}
	}
	plane.store.Limit(nil)
	if !in.lease.Provisioned {
		if err := s.Records.Advance(ctx, &in.lease, func(i *records.Instance) { i.Provisioned = true }); err != nil {
			return err
		}
	}
	if s.denied {
		return s.eraseOwner(ctx, in, s.cluster.Subject())
	}
	return nil
}

// join adopts the members that outlived the previous daemon, with their namespace, or else makes a new namespace.
func (s *start) join() (err error) {
	plane := &s.in.plane
	if plane.Network != nil {
		return nil
	}
	plane.members = map[kube.Member]*process.Process{}
	for _, member := range kube.Members() {
		// A roll that was cut short leaves members in the slot that is not the recorded one.
		stray, err := new(plane.Idle()).Adopt(member)
		if stray != nil {
			err = stray.Stop(unix.SIGKILL, stopGrace)
		}
		survivor, errSurvivor := plane.Adopt(member)
		if err := errors.Join(err, errSurvivor); err != nil {
			return err
		}
		if survivor != nil {
			s.keep(s.in, plane, member, survivor)
		}
	}
	if survivors := plane.running(); len(survivors) > 0 {
		if plane.Network, err = s.Fabric.Adopt(s.in.number, int(survivors[0].PID)); err == nil {
			s.in.log.Info("adopted the members that were running", "members", len(survivors))
			return nil
		}
		s.in.log.Warn("restarting the members, since their network cannot be adopted", "err", err)
	}
	if err := plane.Group.Remove(); err != nil {
		return err
	}
	clear(plane.members)
	plane.Network, err = s.Fabric.Attach(s.in.number)
	return err
}

// keep makes a process a member, whose end calls for a pass.
func (r *Reconciler) keep(in *instance, of *plane, member kube.Member, running *process.Process) {
	of.members[member] = running
	go func() {
		<-running.Done()
		r.Poke(in.key)
	}()
}

// bringUp starts those of the members that do not run, and waits until each passes its check.
func (s *start) bringUp(ctx context.Context, members ...kube.Member) error {
	plane := s.plane
	for _, member := range members {
		if plane.alive(member) {
			continue
		}
		started, err := plane.Start(member, plane.launch)
		if err != nil {
			return err
		}
		s.keep(s.in, plane, member, started)
	}
	for _, member := range members {
		if s.waking && member != kube.APIServer {
			continue // the passes watch over it
		}
		if err := s.await(ctx, member, plane.members[member]); err != nil {
			return err
		}
	}
	return nil
}

func (s *start) await(ctx context.Context, member kube.Member, running *process.Process) error {
	p := s.plane
	ask := func(ctx context.Context) error { return p.access.Probe(ctx, member) }
	if s.waking {
		ask = p.access.Serves
	}
	oomKills := p.Group.OOMKills()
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
		// On a slow machine, asking would take the processor from the member. One slow answer is no sign of that: an
		// apiserver accepts a connection long before it serves.
		took := time.Since(asked)
		pause := max(checkInterval, min(5*took, 5*previous, 3*time.Second))
		previous = took
		select {
		case <-running.Done():
			if p.Group.OOMKills() > oomKills {
				return fmt.Errorf("%s was killed, since the cluster ran out of memory: limits.memory is %s", member, humanize.IBytes(uint64(s.cfg.Limits.Memory)))
			}
			return fmt.Errorf("%s ended (%w); its log ends: %s", member, cmp.Or(running.Wait(context.WithoutCancel(ctx)), errors.New("exit status 0")),
				process.LastLine(p.Log(member)))
		case <-ctx.Done():
			return fmt.Errorf("%s is not ready (%w): %w", member, context.Cause(ctx), last)
		case <-time.After(pause):
		}
	}
}

// bootstrapOnce hardens a new cluster before it serves. Later starts do so afterwards, so that no webhook of the tenant's locks them out.
func (s *start) bootstrapOnce(ctx context.Context) error {
	in := s.in
	if in.lease.Bootstrapped {
		return nil
	}
	// A spare gets all but an owner. Its cluster's first start does this again, on an apiserver that is warm by then.
	if s.cluster.Name == "" {
		return in.plane.access.Bootstrap(ctx, s.tenant(in, s.cluster, true))
	}
	if err := in.plane.access.Bootstrap(ctx, s.tenant(in, s.cluster, s.denied)); err != nil {
		return err
	}
	in.plane.bootstrapped = true
	return s.Records.Advance(ctx, &in.lease, func(i *records.Instance) { i.Bootstrapped = true })
}

func (r *Reconciler) tenant(in *instance, cluster *api.Cluster, denied bool) kube.Tenant {
	return kube.Tenant{Subject: cluster.Subject(), Revoked: denied, FrontPort: int32(in.port), Ingresses: r.Ingresses != nil}
}
