//go:build linux

package local

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"path/filepath"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/berth/berth/appliance/internal/nodes/agent"
	"github.com/berth/berth/appliance/internal/nodes/wire"
	"github.com/berth/berth/components/process"
	"github.com/berth/berth/internal/retry"
	"github.com/berth/berth/internal/sleep"
	"github.com/berth/berth/netns"
)

const (
	// stopGrace has room for the agent to write its volumes out.
	stopGrace   = wire.VolumeSyncTimeout + 5*time.Second
	logInterval = time.Minute
)

// A machine keeps one node running.
type machine struct {
	host    *Host
	group   *process.Group
	subnet  int
	log     *slog.Logger
	changed func()

	node  atomic.Pointer[Node]
	state atomic.Pointer[State]
	// outdated has a value when the agent should be started again.
	outdated, done chan struct{}
	cancel         context.CancelFunc
}

func (m *machine) dir() string { return m.host.machineDir(m.node.Load().Place.Node) }

func (m *machine) logFile() string { return filepath.Join(m.dir(), "agent.log") }

func (m *machine) report(state State) {
	m.state.Store(&state)
	m.changed()
}

func (m *machine) keep(ctx context.Context) {
	for delays := (retry.Policy{First: time.Second, Max: 30 * time.Second}).Backoff(); ctx.Err() == nil; sleep.For(ctx, delays.NextBackOff()) {
		if err := errors.Join(m.run(ctx), m.group.Remove()); err != nil && ctx.Err() == nil {
			m.log.Error("a local node does not run", "err", err)
			m.report(State{Err: err})
		}
	}
}

// run starts or adopts the node, and returns when that has ended.
func (m *machine) run(ctx context.Context) (err error) {
	first, network, err := m.adopt()
	if first == nil {
		first, network, err = m.start(ctx)
	}
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, network.Detach()) }()
	closePorts, err := m.host.openPorts(network, m.node.Load().Ticket)
	if err != nil {
		return err
	}
	defer closePorts()
	m.report(State{})
	for rotations := time.Tick(logInterval); ; {
		select {
		case <-ctx.Done():
			return first.Stop(unix.SIGTERM, stopGrace)
		case <-first.Done():
			return fmt.Errorf("it ended (%w); its log ends: %s", first.Wait(ctx), process.LastLine(m.logFile()))
		case <-m.outdated:
			first.Signal(unix.SIGHUP)
		case <-rotations:
			if err := process.RotateLog(m.logFile()); err != nil {
				m.log.Warn("a log was not rotated", "err", err)
			}
		}
	}
}

// adopt returns no process unless one has outlived the previous daemon, with its network.
func (m *machine) adopt() (*process.Process, *netns.Tenant, error) {
	first, err := process.Adopt(m.group.Child(process.InitGroup), 0, func(args []string) bool { return args[0] == initName })
	if first == nil {
		return nil, nil, err
	}
	network, err := m.host.Fabric.AdoptNode(m.subnet, m.node.Load().Number, first.PID)
	if err != nil {
		return nil, nil, err
	}
	return first, network, nil
}

func (m *machine) start(ctx context.Context) (*process.Process, *netns.Tenant, error) {
	node := *m.node.Load()
	ticket := m.host.Queue.Join()
	defer ticket.Leave()
	slow := time.AfterFunc(time.Second, func() { m.report(State{Waiting: true}) })
	err := ticket.WaitForMemory(ctx, 0)
	if slow.Stop(); err == nil {
		err = errors.Join(ticket.WaitForTurn(ctx), m.group.Remove(), m.host.prepare())
	}
	if err != nil {
		return nil, nil, err
	}
	layout, err := m.layOut(ctx, node)
	if err != nil {
		return nil, nil, err
	}
	network, err := m.host.Fabric.AttachNode(m.subnet, node.Number)
	if err != nil {
		return nil, nil, err
	}
	layout.Resolver = network.Address
	text, _ := json.Marshal(layout) // nothing in it can fail
	first, err := process.StartSystem(process.System{
		Program: "/proc/self/exe", Args: []string{initName, string(text)}, Group: m.group, Network: network.Namespace, Log: m.logFile(),
	})
	if err != nil {
		return nil, nil, errors.Join(err, network.Detach())
	}
	return first, network, nil
}

// layOut makes the node's files, and says what its root directory holds.
func (m *machine) layOut(ctx context.Context, node Node) (l layout, err error) {
	l = layout{Name: node.Place.Node, Group: m.group.Path(), Root: filepath.Join(m.dir(), "root")}
	if l.Mounts, err = m.host.mountPrograms(ctx, node); err != nil {
		return l, err
	}
	own, err := os.Executable()
	l.Mounts = append(l.Mounts, process.Mount{Source: own, Target: agentPath})
	for target, source := range map[string]string{
		"/var/lib": filepath.Join(m.dir(), "var/lib"), "/var/log": filepath.Join(m.dir(), "var/log"), agent.LocalLayersDir: m.host.layersDir(),
	} {
		l.Mounts, err = append(l.Mounts, process.Mount{Source: source, Target: target, Writable: true}), errors.Join(err, os.MkdirAll(source, 0o755))
	}
	if err = errors.Join(err, os.Chmod(m.host.Dir, 0o700), os.MkdirAll(l.Root, 0o755), agent.JoinLocal(m.dir(), node.Key, node.Ticket, node.Place)); err != nil {
		return l, fmt.Errorf("write the node's files: %w", err)
	}
	return l, nil
}
