//go:build linux

package controlplanetest

import (
	"context"
	"errors"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/berth/berth/appliance/internal/controller/controllertest"
	"github.com/berth/berth/appliance/internal/controlplane"
	"github.com/berth/berth/components/kine"
	"github.com/berth/berth/components/kube"
	"github.com/berth/berth/components/postgres"
	"github.com/berth/berth/components/process"
)

// StartTime is how long a process takes until it is ready.
const StartTime = time.Second

// Machine implements controlplane.Runtime. It fails the test if two controller-managers or schedulers of one instance ever run at once.
type Machine struct {
	t     testing.TB
	steps *controllertest.Steps

	mu        sync.Mutex
	instances map[string]*Instance
	lastPID   int
}

// Instance is what the machine has of one instance. A test reads and changes it through Machine.With.
type Instance struct {
	Processes []*Process
	Database  bool
	Limits    process.Limits
	OOMKills  int
	// Stored is the size of its objects, and Erased has the keys that were deleted on the store.
	Stored int64
	Erased []string
	// StoreLimits are those in force, or nil.
	StoreLimits func() kine.Limits
	Unwritable  error
	// Tampered makes the identity files differ from the vault's.
	Tampered bool
	// FailsToStart is a version whose apiserver exits at once.
	FailsToStart string
	// Tenant is that of the last bootstrap.
	Tenant     kube.Tenant
	Work       kube.Work
	RunningPod string
}

// Process is one that was started. Its fields are guarded by its machine.
type Process struct {
	Member kube.Member
	Slot   string
	Launch kube.Launch
	// Hangs makes it answer nothing, and Unready makes it fail its check.
	Hangs, Unready bool

	pid       int
	startedAt time.Time
	machine   *Machine
	exited    context.Context
	exit      context.CancelFunc
}

func newMachine(t testing.TB, steps *controllertest.Steps) *Machine {
	m := &Machine{t: t, steps: steps, instances: map[string]*Instance{}}
	t.Cleanup(func() {
		for _, id := range m.IDs() {
			m.With(id, (*Instance).Kill)
		}
	})
	return m
}

// With calls use under the machine's lock.
func (m *Machine) With(id string, use func(*Instance)) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.instances[id] == nil {
		m.instances[id] = new(Instance)
	}
	in := m.instances[id]
	in.Processes = slices.DeleteFunc(in.Processes, func(p *Process) bool { return !p.Alive() })
	use(in)
}

// Get returns a copy of what the machine has of an instance.
func (m *Machine) Get(id string) (now Instance) {
	m.With(id, func(in *Instance) {
		now = *in
		now.Processes = slices.Clone(in.Processes)
	})
	return now
}

// IDs lists the instances that have a database or a process.
func (m *Machine) IDs() []string {
	m.mu.Lock()
	ids := slices.Sorted(maps.Keys(m.instances))
	m.mu.Unlock()
	return slices.DeleteFunc(ids, func(id string) bool { return !m.Get(id).Database && len(m.Get(id).Processes) == 0 })
}

// Step changes an instance as one of the controller's steps.
func (m *Machine) Step(id string, effect func(*Instance)) error {
	return m.steps.Do(func() error {
		m.With(id, effect)
		return nil
	})
}

// Find returns the running process of a slot, or nil.
func (in *Instance) Find(slot string, member kube.Member) *Process {
	for _, p := range in.Processes {
		if p.Slot == slot && p.Member == member && p.Alive() {
			return p
		}
	}
	return nil
}

// Kill ends all processes.
func (in *Instance) Kill() {
	for _, p := range in.Processes {
		p.Kill()
	}
}

// Cgroup implements controlplane.Runtime.
func (m *Machine) Cgroup(id string) controlplane.Cgroup { return handle{m: m, id: id} }

// Slot implements controlplane.Runtime.
func (m *Machine) Slot(id, name string, _ int, identity *kube.Identity) controlplane.Slot {
	return &slot{handle: handle{m: m, id: id}, plane: kube.Plane{Files: kube.Files{Dir: filepath.Join(os.DevNull, id), Slot: name}, Identity: identity}}
}

// OpenStore implements controlplane.Runtime.
func (m *Machine) OpenStore(_ context.Context, id string, _ int, options kine.Options) (controlplane.Store, error) {
	if !options.Database.Create && !m.Get(id).Database {
		return nil, postgres.ErrNoDatabase
	}
	return store{m: m, id: id}, m.Step(id, func(in *Instance) { in.Database = true })
}

// Destroy implements controlplane.Runtime.
func (m *Machine) Destroy(_ context.Context, id string) error {
	return m.Step(id, func(in *Instance) { in.Database = false })
}

// ID implements controlplane.Process.
func (p *Process) ID() int { return p.pid }

// Done implements controlplane.Process.
func (p *Process) Done() <-chan struct{} { return p.exited.Done() }

// Alive implements controlplane.Process.
func (p *Process) Alive() bool { return p.exited.Err() == nil }

// Wait implements controlplane.Process.
func (p *Process) Wait(context.Context) error {
	<-p.Done()
	return errors.New("exit status 1")
}

// Stop implements controlplane.Process.
func (p *Process) Stop(unix.Signal, time.Duration) error {
	return p.machine.steps.Do(func() error {
		p.Kill()
		return nil
	})
}

// Kill ends the process behind its daemon's back.
func (p *Process) Kill() { p.exit() }

// A handle is an instance's cgroup.
type handle struct {
	m  *Machine
	id string
}

func (h handle) Limit(limits process.Limits) error {
	return h.m.Step(h.id, func(in *Instance) { in.Limits = limits })
}

func (h handle) OOMKills() int { return h.m.Get(h.id).OOMKills }

func (h handle) Remove() error {
	return h.m.Step(h.id, func(in *Instance) {
		in.Kill()
		in.OOMKills = 0
	})
}

type store handle

func (s store) Limit(limits func() kine.Limits) {
	s.m.With(s.id, func(in *Instance) { in.StoreLimits = limits })
}
func (s store) Usage() kine.Usage   { return kine.Usage{Objects: s.m.Get(s.id).Stored} }
func (s store) Health() kine.Health { return kine.Health{Unwritable: s.m.Get(s.id).Unwritable} }
func (s store) Revision() int64     { return 1 }
func (s store) Full() bool          { return false }
func (s store) Overdrawn() bool     { return false }
func (s store) Close()              {}

func (s store) Erase(_ context.Context, key string) error {
	return s.m.Step(s.id, func(in *Instance) { in.Erased = append(in.Erased, key) })
}
