//go:build linux

package controlplanetest

import (
	"context"
	"errors"
	"io"
	"net/http"
	"net/url"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/berth/berth/appliance/internal/controlplane"
	"github.com/berth/berth/components/kube"
)

// A slot implements controlplane.Slot, and controlplane.API for its own processes.
type slot struct {
	handle
	plane    kube.Plane
	issuedAt time.Time
}

func (s *slot) Config() *kube.Plane { return &s.plane }

func (s *slot) Other() controlplane.Slot { return &slot{handle: s.handle, plane: s.plane.Idle()} }

func (s *slot) Verify(*kube.Identity) error {
	if s.m.Get(s.id).Tampered {
		return kube.ErrMismatch
	}
	return nil
}

func (s *slot) Restore(*kube.Identity) error {
	return s.m.Step(s.id, func(in *Instance) { in.Tampered = false })
}

func (s *slot) WriteSlot(time.Duration) error {
	s.issuedAt = time.Now()
	return nil
}

func (s *slot) Due(lifetime time.Duration) bool    { return time.Since(s.issuedAt) > lifetime/2 }
func (s *slot) Left() time.Duration                { return time.Hour }
func (s *slot) AttachNetwork() error               { return nil }
func (s *slot) AdoptNetwork(int) error             { return nil }
func (s *slot) DetachNetwork() error               { return nil }
func (s *slot) Connect() (controlplane.API, error) { return s, nil }

func (s *slot) Start(member kube.Member, launch kube.Launch) (controlplane.Process, error) {
	p := &Process{Member: member, Slot: s.plane.Slot, Launch: launch, startedAt: time.Now(), machine: s.m}
	p.exited, p.exit = context.WithCancel(context.Background())
	return p, s.m.Step(s.id, func(in *Instance) {
		for _, other := range in.Processes {
			if other.Member == member && (member != kube.APIServer || other.Slot == p.Slot) {
				s.m.t.Errorf("a second %s is started in slot %s", member, p.Slot)
			}
		}
		s.m.lastPID++
		p.pid, in.Processes = s.m.lastPID, append(in.Processes, p)
		if member == kube.APIServer && launch.Programs == in.FailsToStart {
			p.Kill()
		}
	})
}

func (s *slot) Adopt(member kube.Member) (controlplane.Process, error) {
	if p, running := s.find(member); running {
		return p.self, nil
	}
	return nil, nil
}

type snapshot struct {
	Process
	self *Process
}

func (s *slot) find(member kube.Member) (found snapshot, running bool) {
	s.m.With(s.id, func(in *Instance) {
		if p := in.Find(s.plane.Slot, member); p != nil {
			found, running = snapshot{*p, p}, true
		}
	})
	return found, running
}

func (s *slot) Probe(ctx context.Context, member kube.Member) error {
	switch p, running := s.find(member); {
	case p.Hangs:
		<-ctx.Done()
		return &url.Error{Op: "Get", Err: ctx.Err()}
	case !running:
		return &url.Error{Op: "Get", Err: unix.ECONNREFUSED}
	case p.Unready || time.Since(p.startedAt) < StartTime:
		return errors.New("a check fails")
	}
	return nil
}

func (s *slot) Transports() *kube.Access {
	return &kube.Access{Address: s.plane.Slot, Trusted: s, Plain: s}
}

// RoundTrip answers every request with the apiserver's version.
func (s *slot) RoundTrip(*http.Request) (*http.Response, error) {
	p, running := s.find(kube.APIServer)
	if !running {
		return nil, unix.ECONNREFUSED
	}
	return &http.Response{StatusCode: http.StatusOK, Header: http.Header{}, Body: io.NopCloser(strings.NewReader(p.Launch.Programs))}, nil
}

func (s *slot) Bootstrap(_ context.Context, tenant kube.Tenant) error {
	return s.m.Step(s.id, func(in *Instance) { in.Tenant = tenant })
}

func (s *slot) Serves(ctx context.Context) error { return s.Probe(ctx, kube.APIServer) }
func (s *slot) Work(context.Context, time.Time, bool) (kube.Work, error) {
	return s.m.Get(s.id).Work, nil
}
func (s *slot) RunningPod(context.Context) (string, error)              { return s.m.Get(s.id).RunningPod, nil }
func (s *slot) CollectGarbage(context.Context) error                    { return nil }
func (s *slot) EmptyDeleted(context.Context, int64) error               { return nil }
func (s *slot) StrayEndpoint(context.Context) (string, error)           { return "", nil }
func (s *slot) EachKubelet(context.Context, func(string, string)) error { return nil }
func (s *slot) CheckVersion(context.Context, string) error              { return nil }
func (s *slot) Warm(context.Context)                                    {}
func (s *slot) Close()                                                  {}

// StartHosted stands for upstream's programs, which host nothing.
func (s *slot) StartHosted(kube.Member, controlplane.Process, kube.Launch) (controlplane.Process, error) {
	return nil, nil
}

// AdoptHosted is like StartHosted.
func (s *slot) AdoptHosted(kube.Member, controlplane.Process) (controlplane.Process, error) {
	return nil, nil
}
