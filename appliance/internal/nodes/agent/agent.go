//go:build linux

// Package agent is `berth node`: it makes the machine that it runs on a cluster's node.
//
// It holds the link to the cluster's daemon, installs and supervises containerd, the kubelet and kube-proxy, and runs the
// mesh, DNS and NetworkPolicy. Whatever fails is tried again, and shows in the node's claim meanwhile. Pods outlive it.
package agent

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"sync"
	"sync/atomic"
	"time"

	"github.com/berth/berth/appliance/internal/nodes/wire"
	"github.com/berth/berth/components/kube"
	"github.com/berth/berth/components/podnet"
	"github.com/berth/berth/internal/retry"
	"github.com/berth/berth/internal/sleep"
)

// Where the agent keeps what is not under wire.DataDir.
const (
	runDir = "/run/berth-node"
	// runtimeDir is where the runtime's programs look for their libraries.
	runtimeDir = runDir + "/runtime"
	containerd = runtimeDir + "/bin/containerd"
	logDir     = "/var/log/berth-node"
)

// errReleased ends a run for good.
var errReleased = errors.New("the node was released")

type agent struct {
	*daemon
	log     *slog.Logger
	worker  kube.Worker
	report  *report
	network *podnet.Network
	// state is the daemon's last answer. Until the first, it is an empty one.
	state atomic.Pointer[received]
	// own is the set of the connections that the node's own programs have to the apiserver.
	own sync.Map
	// relinked is set when the link is back after a break.
	relinked atomic.Bool
	// goroutines counts what runs until the agent stops.
	goroutines sync.WaitGroup
}

// received is a state from the daemon. replaced is closed when the next one has arrived.
type received struct {
	wire.State
	replaced chan struct{}
}

// Run is the node's life, until ctx ends or the node is released. A rented guest joins first.
func Run(ctx context.Context, log *slog.Logger) error {
	unlock, err := takeMachine()
	if err != nil {
		return err
	}
	defer unlock()
	id, err := loadIdentity()
	if err != nil {
		return err
	}
	var d *daemon
	if id.Place == nil {
		d, err = joinAsGuest(ctx, id, log)
	} else {
		d, err = rejoin(ctx, id, log)
	}
	if err != nil {
		return err
	}
	defer d.link.Close()
	a := &agent{daemon: d, log: log, report: newReport(log), worker: kube.Worker{
		Name: id.Place.Node, ProviderID: id.Place.ProviderID, Range: id.Place.PodRange, DNS: podnet.DNSAddress,
		Run: runDir, Data: wire.DataDir, ResolvConf: resolvConf(), Local: id.Local,
	}}
	log.Info("starting the node", "node", a.worker.Name, "podRange", a.worker.Range)
	running, end := context.WithCancelCause(ctx)
	synced := make(chan struct{})
	a.state.Store(&received{replaced: synced})
	a.serveVolumes(running)
	a.goroutines.Go(func() { end(a.keepInSync(running, id)) })
	if err := a.start(running, synced); running.Err() == nil && err != nil {
		end(err)
	}
	<-running.Done()
	a.goroutines.Wait()
	switch cause := context.Cause(running); {
	case ctx.Err() != nil:
		leaveVolumes(context.WithoutCancel(ctx))
		return nil
	case errors.Is(cause, errReleased):
		log.Info("the node was released, so its pods are stopped")
		return leave(ctx, log)
	default:
		return cause
	}
}

// resolvConf skips systemd's stub, whose loopback address means nothing in a pod.
func resolvConf() string {
	for _, path := range []string{"/run/systemd/resolve/resolv.conf", "/etc/resolv.conf"} {
		if _, err := os.Stat(path); err == nil {
			return path
		}
	}
	return ""
}

// start brings all parts up. The CNI configuration comes last, because the kubelet takes no pod without one:
// so no pod starts before DNS answers, Services work, policies hold and the loaded images are there.
func (a *agent) start(ctx context.Context, synced <-chan struct{}) error {
	select {
	case <-ctx.Done():
		return context.Cause(ctx)
	case <-synced:
	}
	state := a.state.Load().State
	var kubernetes string
	programs, runtime := &installer{daemon: a.daemon, log: a.log, carried: carriedDir}, program{path: containerd, args: a.worker.ContainerdArgs()}
	if a.worker.FeatureGates = state.FeatureGates; a.worker.Local {
		programs.carried, runtime.env = localProgramsDir, localContainerdEnv(a.worker.Name)
	}
	if err := a.retry(ctx, "getting its programs", func() (err error) {
		if a.worker.ProxyMode, err = programs.installRuntime(ctx); err == nil {
			kubernetes, err = programs.find(ctx, "kubernetes-"+state.Version, "kubernetes")
		}
		return err
	}); err != nil {
		return err
	}
	client, err := a.openNetwork(ctx, state)
	if err != nil {
		return err
	}
	if err := a.retry(ctx, "opening its ports", func() error { return a.serveLoadedImages(ctx) }); err != nil {
		return err
	}
	a.goroutines.Go(func() { a.keepFiles(ctx) })
	a.goroutines.Go(func() { a.restartFailedPods(ctx, client) })
	if err := dropDamagedCNIResults(); err != nil {
		a.log.Warn("pods from before a power cut may not start again", "err", err)
	}
	if err := raiseFileLimit(); err != nil {
		a.log.Warn("pods keep the machine's limit of open files", "err", err)
	}
	a.goroutines.Go(func() { a.supervise(ctx, runtime) })
	if err := a.retry(ctx, "starting containerd", func() error { return containerdAnswers(ctx) }); err != nil {
		return err
	}
	kubelet := program{path: kubernetes + "/kubelet", args: a.worker.KubeletArgs(state.Version), env: a.worker.KubeletEnv()}
	a.goroutines.Go(func() { a.supervise(ctx, kubelet) })
	a.goroutines.Go(func() { a.superviseProxy(ctx, kubernetes+"/kube-proxy") })

	var policies *podnet.Policies
	var gates sync.WaitGroup
	for step, open := range map[string]func() error{
		"starting DNS":           func() error { return podnet.StartDNS(ctx, podnet.DNSOptions{Client: client, Log: a.log}) },
		"starting NetworkPolicy": func() (err error) { policies, err = a.enforcePolicies(ctx, client); return err },
		"starting kube-proxy":    func() error { return proxyHealthy(ctx) },
		"importing images":       func() error { return a.importFirst(ctx) },
	} {
		gates.Go(func() { _ = a.retry(ctx, step, open) }) // it fails only when ctx ends
	}
	gates.Wait()
	a.goroutines.Go(func() { a.keepImages(ctx) })
	return a.admitPods(ctx, state, policies)
}

// errNotYet marks a step that only has to be waited for.
var errNotYet = errors.New("not yet")

// retry repeats a step until it works or ctx ends.
func (a *agent) retry(ctx context.Context, step string, do func() error) error {
	began := time.Now()
	a.report.doing(step, step)
	defer a.report.doing(step, "")
	delays := retry.Policy{First: 200 * time.Millisecond, Max: 15 * time.Second}.Backoff()
	for ctx.Err() == nil {
		switch err := do(); {
		case err == nil:
			a.log.Info("done", "step", step, "took", time.Since(began).Round(time.Millisecond))
			return nil
		case errors.Is(err, errNotYet):
			delays.Reset()
			sleep.For(ctx, 250*time.Millisecond)
		case ctx.Err() == nil:
			a.report.failing(step, fmt.Errorf("%s: %w", step, err))
			sleep.For(ctx, delays.NextBackOff())
		}
	}
	return context.Cause(ctx)
}

// follow calls apply with each new state, and again after a failure, until ctx ends.
func (a *agent) follow(ctx context.Context, step string, apply func(wire.State) error) {
	for ctx.Err() == nil {
		state := a.state.Load()
		if err := apply(state.State); err != nil && ctx.Err() == nil {
			a.report.failing(step, fmt.Errorf("%s: %w", step, err))
			sleep.For(ctx, 5*time.Second)
			continue
		}
		a.report.doing(step, "")
		select {
		case <-ctx.Done():
		case <-state.replaced:
		}
	}
}
