//go:build linux

package controlplane

import (
	"context"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/appliance/config"
	"github.com/berth/berth/components/kube"
	"github.com/berth/berth/components/process"
)

// stopGrace is short because the processes keep nothing: every write is in PostgreSQL already.
const stopGrace = 500 * time.Millisecond

// controllers are the processes of which only one may run at a time, even in an upgrade.
func controllers() []kube.Member { return []kube.Member{kube.ControllerManager, kube.Scheduler} }

// A slot is one set of processes. Its Slot is nil until it has a network namespace.
type slot struct {
	Slot
	api       API
	processes map[kube.Member]Process
	// checked is true if every process has passed its check since it was started or adopted.
	checked bool
	// controllersMoved is true while the other slot runs the controller-manager and the scheduler.
	controllersMoved bool
	// controllersFailing is true while the slot serves whether or not they run.
	controllersFailing bool
	// apiServerID is that of the last apiserver's process.
	apiServerID int
	// settings is the digest of those that this daemon started the apiserver with, if it did.
	settings     *string
	bootstrapped bool
	probe        probe
	// collectAt is when the apiserver is next asked to collect its garbage, and collectRevision where the store stood the last time.
	collectAt       time.Time
	collectRevision int64
}

func newSlot(on Slot) *slot { return &slot{Slot: on, processes: map[kube.Member]Process{}} }

func (s *slot) alive(member kube.Member) bool {
	return s.processes[member] != nil && s.processes[member].Alive()
}

// hosted reports whether a controller runs inside the apiserver's process.
func (s *slot) hosted(member kube.Member) bool {
	return s.alive(member) && s.alive(kube.APIServer) && s.processes[member].ID() == s.processes[kube.APIServer].ID()
}

func (s *slot) down() (members []kube.Member) {
	for _, member := range kube.Members() {
		if !s.alive(member) && (member == kube.APIServer || !s.controllersMoved && !s.controllersFailing) {
			members = append(members, member)
		}
	}
	if members == nil && !s.checked {
		return kube.Members()
	}
	return members
}

func (s *slot) running() (members []api.MemberStatus) {
	for _, member := range kube.Members() {
		if s.alive(member) {
			members = append(members, api.MemberStatus{Name: string(member), PID: int32(s.processes[member].ID())})
		}
	}
	return members
}

// takeExited returns the processes that have ended by themselves since the last call. A controller that went with its
// apiserver's process does not count. It has no cause of its own, and its end may show a moment before that of the process.
func (s *slot) takeExited() (exited []kube.Member) {
	for _, member := range kube.Members() {
		if ended := s.processes[member]; ended != nil && !ended.Alive() {
			if member == kube.APIServer || ended.ID() != s.apiServerID || ended.Wait(context.Background()) != nil {
				exited = append(exited, member)
			}
			delete(s.processes, member)
		}
	}
	return exited
}

// watch adds a process, and calls exited when it ends.
func (s *slot) watch(member kube.Member, running Process, exited func()) {
	if s.processes[member] = running; member == kube.APIServer {
		s.apiServerID = running.ID()
	}
	go func() {
		<-running.Done()
		exited()
	}()
}

// renew issues the processes' certificates, and the first time makes the daemon's client.
func (s *slot) renew(cfg *config.Config) (err error) {
	if err := s.WriteSlot(time.Duration(cfg.Certificates.Lifetime)); err != nil {
		return err
	}
	if s.api == nil {
		s.api, err = s.Connect()
	}
	return err
}

// stop ends processes in parallel. Removing the cgroup deals with any that stay.
func (s *slot) stop(members ...kube.Member) {
	var stops sync.WaitGroup
	for _, member := range members {
		if running := s.processes[member]; running != nil {
			stops.Go(func() { _ = running.Stop(unix.SIGTERM, stopGrace) })
			delete(s.processes, member)
		}
	}
	stops.Wait()
}

// close ends all processes, and leaves what the slots share.
func (s *slot) close() {
	if s.api != nil {
		s.api.Close()
	}
	s.stop(controllers()...)
	s.stop(kube.APIServer)
}

// limitsOf returns the cgroup's limits. low is nil for a cluster that runs as usual.
func limitsOf(cfg *config.Config, low *LowMemory) process.Limits {
	limits := process.Limits{Memory: int64(cfg.Limits.Memory), CPUs: cfg.Limits.CPUs, Processes: cfg.Limits.Processes}
	if low != nil {
		limits.Memory = max(limits.Memory, low.granted)
	}
	return limits
}
