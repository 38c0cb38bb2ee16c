//go:build linux

package local

import (
	"context"
	"crypto/ed25519"
	"log/slog"
	"slices"
	"strconv"
	"sync"

	"github.com/berth/berth/appliance/internal/nodes/wire"
	"github.com/berth/berth/components/link"
	"github.com/berth/berth/components/process"
	"github.com/berth/berth/internal/channel"
)

// Node describes one that is to run.
type Node struct {
	// Number counts a cluster's local nodes from 1.
	Number int
	Key    ed25519.PrivateKey
	Place  wire.Place
	Ticket link.Ticket
	// Version is Kubernetes', and Settings the digest of the cluster's features. A change of either restarts the agent, and no pod.
	Version, Settings string
}

// Nodes are the local nodes of one instance, from when it serves until it stops. They are safe for concurrent use.
type Nodes struct {
	host    *Host
	group   *process.Group
	subnet  int
	log     *slog.Logger
	changed func()

	mu sync.Mutex
	// machines also has those that are still stopping.
	machines      map[int]*machine
	begun, closed bool
}

// Keep starts the nodes that do not run, and stops all others. It waits for nothing.
func (n *Nodes) Keep(wanted []Node) {
	n.mu.Lock()
	defer n.mu.Unlock()
	if n.closed {
		return
	}
	for number, m := range n.machines {
		if !slices.ContainsFunc(wanted, func(node Node) bool { return node.Number == number && node.Place == m.node.Load().Place }) {
			m.cancel()
		}
	}
	for _, node := range wanted {
		if m := n.machines[node.Number]; m == nil {
			n.start(node)
		} else if before := m.node.Load(); before.Place == node.Place && (before.Version != node.Version || before.Settings != node.Settings) {
			m.node.Store(&node)
			channel.Notify(m.outdated)
		}
	}
	if !n.begun {
		n.begun = true
		n.removeStrays()
	}
}

// removeStrays ends the nodes that a previous daemon ran, and that are not wanted any more.
func (n *Nodes) removeStrays() {
	children, _ := n.group.Children() // Close tries again
	for _, name := range children {
		if number, _ := strconv.Atoi(name); n.machines[number] == nil {
			if err := n.group.Child(name).Remove(); err != nil {
				n.log.Warn("cannot stop a local node", "err", err)
			}
		}
	}
}

func (n *Nodes) start(node Node) {
	ctx, cancel := context.WithCancel(context.Background())
	m := &machine{
		host: n.host, group: n.group.Child(strconv.Itoa(node.Number)), subnet: n.subnet, log: n.log.With("node", node.Place.Node), changed: n.changed,
		cancel: cancel, outdated: make(chan struct{}, 1), done: make(chan struct{}),
	}
	m.node.Store(&node)
	n.machines[node.Number] = m
	go func() {
		m.keep(ctx)
		n.mu.Lock()
		delete(n.machines, node.Number)
		n.mu.Unlock()
		close(m.done)
		n.changed()
	}()
}

// State is how a node's start has gone.
type State struct {
	// Waiting is true while the host lacks the memory for it.
	Waiting bool
	// Err says why it last failed, until it has been started again.
	Err error
}

// State returns the zero value for a node that is not kept.
func (n *Nodes) State(number int) State {
	n.mu.Lock()
	defer n.mu.Unlock()
	if m := n.machines[number]; m != nil && m.state.Load() != nil {
		return *m.state.Load()
	}
	return State{}
}

// Close stops all nodes, and waits until their volumes are written.
func (n *Nodes) Close() {
	n.mu.Lock()
	n.closed = true
	var ends []chan struct{}
	for _, m := range n.machines {
		m.cancel()
		ends = append(ends, m.done)
	}
	n.mu.Unlock()
	for _, done := range ends {
		<-done
	}
}
