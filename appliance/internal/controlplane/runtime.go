//go:build linux

package controlplane

import (
	"context"
	"time"

	"golang.org/x/sys/unix"

	"github.com/berth/berth/components/kine"
	"github.com/berth/berth/components/kube"
	"github.com/berth/berth/components/process"
)

// Runtime is what instances run on. Package sandbox implements it with this machine's cgroups, namespaces and PostgreSQL.
type Runtime interface {
	// Cgroup names an instance's, and makes nothing.
	Cgroup(id string) Cgroup
	// Slot names one of an instance's two sets of processes, and makes nothing. The number picks its user id and its subnet.
	Slot(id, name string, number int, identity *kube.Identity) Slot
	// OpenStore fills in the options' socket, user and files.
	OpenStore(ctx context.Context, id string, number int, options kine.Options) (Store, error)
	// Destroy removes an instance's databases and files. It can be repeated.
	Destroy(ctx context.Context, id string) error
}

// Cgroup is as process.Group.
type Cgroup interface {
	Limit(process.Limits) error
	OOMKills() int
	Remove() error
}

// Slot is as kube.Plane, with the network namespace that both slots share.
type Slot interface {
	Config() *kube.Plane
	Other() Slot
	Verify(*kube.Identity) error
	Restore(*kube.Identity) error
	WriteSlot(lifetime time.Duration) error
	Due(lifetime time.Duration) bool
	Left() time.Duration
	// AttachNetwork makes a new namespace, and AdoptNetwork takes over that of a running process.
	AttachNetwork() error
	AdoptNetwork(pid int) error
	DetachNetwork() error
	Start(kube.Member, kube.Launch) (Process, error)
	Adopt(kube.Member) (Process, error)
	// StartHosted and AdoptHosted are for a member inside the apiserver's process. They return nil if it does not run there.
	StartHosted(member kube.Member, apiServer Process, launch kube.Launch) (Process, error)
	AdoptHosted(member kube.Member, apiServer Process) (Process, error)
	Connect() (API, error)
}

// Process is as process.Process.
type Process interface {
	ID() int
	Done() <-chan struct{}
	Alive() bool
	Wait(context.Context) error
	Stop(signal unix.Signal, grace time.Duration) error
}

// API is as kube.Access: what the daemon asks of a slot's processes.
type API interface {
	Transports() *kube.Access
	Probe(context.Context, kube.Member) error
	Serves(context.Context) error
	Bootstrap(context.Context, kube.Tenant) error
	Work(ctx context.Context, now time.Time, workloads bool) (kube.Work, error)
	CollectGarbage(context.Context) error
	EmptyDeleted(ctx context.Context, pageSize int64) error
	StrayEndpoint(context.Context) (string, error)
	EachKubelet(ctx context.Context, visit func(node, version string)) error
	RunningPod(context.Context) (string, error)
	Warm(context.Context)
	CheckVersion(ctx context.Context, want string) error
	Close()
}

// Store is as kine.Store.
type Store interface {
	Limit(func() kine.Limits)
	Usage() kine.Usage
	Health() kine.Health
	Revision() int64
	Full() bool
	Overdrawn() bool
	Erase(ctx context.Context, key string) error
	Close()
}
