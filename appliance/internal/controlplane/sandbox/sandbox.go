//go:build linux

// Package sandbox runs control planes on this machine, each with a user id, a cgroup, a network namespace and a database of its own.
package sandbox

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"

	"github.com/berth/berth/appliance/internal/controlplane"
	"github.com/berth/berth/components/kine"
	"github.com/berth/berth/components/kube"
	"github.com/berth/berth/components/kube/hosting"
	"github.com/berth/berth/components/postgres"
	"github.com/berth/berth/components/process"
	"github.com/berth/berth/netns"
)

// Machine implements controlplane.Runtime.
type Machine struct {
	// Group, Dir and Sockets each get a child for every instance.
	Group        *process.Group
	Dir, Sockets string
	// FirstUser is the user id of instance number zero.
	FirstUser int
	Fabric    *netns.Fabric
	Postgres  *postgres.Server
	Volumes   interface{ Destroy(id string) error }
}

// Cgroup implements controlplane.Runtime.
func (m *Machine) Cgroup(id string) controlplane.Cgroup { return m.Group.Child(id) }

// Files returns the directory of an instance's slot.
func (m *Machine) Files(id, slot string, number int) kube.Files {
	return kube.Files{Dir: filepath.Join(m.Dir, id), Slot: slot, User: m.FirstUser + number}
}

func (m *Machine) storeSocket(id string) string { return filepath.Join(m.Sockets, id, "kine.sock") }

// Slot implements controlplane.Runtime.
func (m *Machine) Slot(id, name string, number int, identity *kube.Identity) controlplane.Slot {
	plane := &kube.Plane{Files: m.Files(id, name, number), Identity: identity, Group: m.Group.Child(id), StoreSocket: m.storeSocket(id)}
	return slot{Plane: plane, fabric: m.Fabric, number: number}
}

// OpenStore implements controlplane.Runtime.
func (m *Machine) OpenStore(ctx context.Context, id string, number int, options kine.Options) (controlplane.Store, error) {
	options.Socket, options.User, options.Watermark = m.storeSocket(id), m.FirstUser+number, filepath.Join(m.Dir, id, "store.revision")
	if err := os.MkdirAll(filepath.Dir(options.Socket), 0o755); err != nil {
		return nil, fmt.Errorf("make the store's directory: %w", err)
	}
	store, err := kine.Open(ctx, m.Postgres, options)
	if err != nil {
		return nil, err
	}
	return store, nil
}

// Destroy implements controlplane.Runtime.
func (m *Machine) Destroy(ctx context.Context, id string) error {
	if err := errors.Join(m.Postgres.Drop(ctx, controlplane.Database(id)), m.Postgres.Drop(ctx, controlplane.VaultDatabase(id))); err != nil {
		return err
	}
	if err := errors.Join(os.RemoveAll(filepath.Join(m.Dir, id)), os.RemoveAll(filepath.Join(m.Sockets, id))); err != nil {
		return fmt.Errorf("remove the cluster's files: %w", err)
	}
	return m.Volumes.Destroy(id)
}

type slot struct {
	*kube.Plane
	fabric *netns.Fabric
	number int
}

func (s slot) Config() *kube.Plane { return s.Plane }

func (s slot) Other() controlplane.Slot {
	s.Plane = new(s.Idle())
	return s
}

func (s slot) AttachNetwork() (err error) {
	s.Network, err = s.fabric.Attach(s.number)
	return err
}

func (s slot) AdoptNetwork(pid int) (err error) {
	s.Network, err = s.fabric.Adopt(s.number, pid)
	return err
}

func (s slot) DetachNetwork() error { return s.Network.Detach() }

func (s slot) Start(member kube.Member, launch kube.Launch) (controlplane.Process, error) {
	return wrap(s.Plane.Start(member, launch))
}

func (s slot) Adopt(member kube.Member) (controlplane.Process, error) {
	return wrap(s.Plane.Adopt(member))
}

func (s slot) StartHosted(member kube.Member, apiServer controlplane.Process, launch kube.Launch) (controlplane.Process, error) {
	return wrapHosted(s.Plane.StartHosted(member, apiServer.ID(), launch))
}

func (slot) AdoptHosted(member kube.Member, apiServer controlplane.Process) (controlplane.Process, error) {
	return wrapHosted(hosting.Attach(apiServer.ID(), hosting.Request{Member: string(member)}, nil))
}

func wrapHosted(m *hosting.Member, err error) (controlplane.Process, error) {
	if m == nil {
		return nil, err
	}
	return m, err
}

func (s slot) Connect() (controlplane.API, error) {
	connected, err := s.Plane.Connect()
	if err != nil {
		return nil, err
	}
	return access{connected}, nil
}

type access struct{ *kube.Access }

func (a access) Transports() *kube.Access { return a.Access }

type running struct{ *process.Process }

func (r running) ID() int { return r.PID }

func wrap(p *process.Process, err error) (controlplane.Process, error) {
	if p == nil {
		return nil, err
	}
	return running{p}, err
}
