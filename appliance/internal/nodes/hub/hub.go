//go:build linux

// Package hub is the daemon's end of the nodes' links.
//
// It knows a node by its link key alone. It tells the node what it should have, passes its connections on to its own
// cluster's API proxy and volumes, and carries the apiserver's connections back to it.
package hub

import (
	"context"
	"crypto/sha256"
	"encoding/hex"
	"encoding/json"
	"errors"
	"log/slog"
	"net"
	"net/http"
	"net/netip"
	"reflect"
	"sync"
	"time"

	"golang.org/x/time/rate"

	"github.com/berth/berth/appliance/internal/nodes/downloads"
	"github.com/berth/berth/appliance/internal/nodes/images"
	"github.com/berth/berth/appliance/internal/nodes/wire"
	"github.com/berth/berth/components/kube"
	"github.com/berth/berth/components/link"
	"github.com/berth/berth/internal/accept"
)

// Options are what a hub depends on.
type Options struct {
	// Link returns the appliance's node, and opens it at the first call.
	Link      func(context.Context) (*link.Node, error)
	Downloads *downloads.Downloads
	Joins     Joins
	// Lifetime returns the most that a certificate may last.
	Lifetime func() time.Duration
	Log      *slog.Logger
}

// Joins decides which keys belong to nodes.
type Joins interface {
	// Join ties a key to a node. Its error may be a refusal.
	Join(context.Context, link.Key, wire.Join) (wire.Place, error)
	// Joined reports whether a key is that of a node in any cluster, serving or not.
	Joined(context.Context, link.Key) (bool, error)
}

// Proxy is a cluster's API proxy.
type Proxy interface {
	// ReceiveFromNode serves a connection that came over a node's link.
	ReceiveFromNode(conn net.Conn, node string)
}

// Cluster is what the nodes of one cluster are linked to.
type Cluster struct {
	Identity *kube.Identity
	Proxy    Proxy
	Images   *images.Store
	Volumes  Volumes
	// Changed is called when a node's report or link has changed. It must not block.
	Changed func()
}

// Node is one that has joined, and is allowed to use the link.
type Node struct {
	Name  string
	Key   link.Key
	Range netip.Prefix
	// State lacks its Digest.
	State wire.State
}

// A session is an allowed node with its last report. The hub's mutex guards it.
type session struct {
	Node
	cluster Cluster
	// changed is closed and replaced when the state changes or the node is removed.
	changed chan struct{}
	report  wire.Report
	up      bool
	// silence sets up to false unless a sync comes first. syncs counts them.
	silence *time.Timer
	syncs   int
	// pods has its own mutex.
	pods podStreams
}

// Hub serves the nodes of all clusters. It is safe for concurrent use.
type Hub struct {
	options Options
	// lookups limits what unknown keys can make the daemon look up.
	lookups *rate.Limiter

	opening sync.Mutex
	server  *http.Server

	mu       sync.Mutex
	node     *link.Node
	sessions map[link.Key]*session
	clusters map[string]map[string]*session
}

// New returns a hub that listens once Ticket is called.
func New(options Options) *Hub {
	return &Hub{options: options, lookups: rate.NewLimiter(100, 200), sessions: map[link.Key]*session{}, clusters: map[string]map[string]*session{}}
}

// Ticket opens the hub, and returns how nodes dial it.
func (h *Hub) Ticket(ctx context.Context) (link.Ticket, error) {
	node, err := h.open(ctx)
	if err != nil {
		return link.Ticket{}, err
	}
	return node.Ticket(), nil
}

// RelayError says why nodes cannot reach the hub through its relay. The hub must be open.
func (h *Hub) RelayError() error { return h.node.RelayError() }

// open listens on the appliance's link, unless the hub does so already, and returns that link.
func (h *Hub) open(ctx context.Context) (*link.Node, error) {
	h.opening.Lock()
	defer h.opening.Unlock()
	node, err := h.options.Link(ctx)
	if err != nil || h.server != nil {
		return node, err
	}
	control, errControl := node.Listen(wire.ControlService)
	apiserver, errAPIServer := node.Listen(wire.APIServerService)
	volumes, errVolumes := node.Listen(wire.VolumeService)
	if err := errors.Join(errControl, errAPIServer, errVolumes); err != nil {
		return nil, err
	}
	h.mu.Lock()
	h.node = node
	h.mu.Unlock()
	h.server = h.newServer()
	// All end with the link.
	go func() {
		_ = h.server.Serve(&limitedListener{Listener: control, hub: h, inUse: make(chan struct{}, maxUnknownStreams)})
	}()
	go accept.Each(apiserver, h.forwardToProxy)
	go accept.Each(volumes, h.forwardToVolumes)
	return node, nil
}

func (h *Hub) forwardToProxy(conn net.Conn) {
	if node, cluster, ok := h.find(conn.(*link.Conn).Peer()); ok {
		go cluster.Proxy.ReceiveFromNode(conn, node.Name)
	} else {
		_ = conn.(*link.Conn).Reset()
	}
}

func (h *Hub) find(key link.Key) (Node, Cluster, bool) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if s := h.sessions[key]; s != nil {
		return s.Node, s.cluster, true
	}
	return Node{}, Cluster{}, false
}

// SetNodes replaces the allowed nodes of the cluster with an instance id. One that is no longer among them is disconnected at once.
// The hub must be open if there are any.
func (h *Hub) SetNodes(instance string, cluster Cluster, nodes []Node) {
	h.mu.Lock()
	defer h.mu.Unlock()
	before, now := h.clusters[instance], map[string]*session{}
	for _, node := range nodes {
		text, _ := json.Marshal(node.State) // nothing in it can fail
		sum := sha256.Sum256(text)
		node.State.Digest = hex.EncodeToString(sum[:16])
		s := before[node.Name]
		if s == nil || s.Key != node.Key {
			s = &session{changed: make(chan struct{}), silence: time.NewTimer(0)}
		} else if s.State.Digest != node.State.Digest {
			close(s.changed)
			s.changed = make(chan struct{})
		}
		s.Node, s.cluster = node, cluster
		now[node.Name], h.sessions[node.Key] = s, s
	}
	for name, s := range before {
		if now[name] != s {
			h.disconnect(s)
		}
	}
	if h.clusters[instance] = now; len(now) == 0 {
		delete(h.clusters, instance)
	}
}

// Retain disconnects the nodes of a cluster that are not to be kept, and leaves the others as they are.
func (h *Hub) Retain(instance string, keep func(name string) bool) {
	h.mu.Lock()
	defer h.mu.Unlock()
	for name, s := range h.clusters[instance] {
		if !keep(name) {
			delete(h.clusters[instance], name)
			h.disconnect(s)
		}
	}
}

func (h *Hub) disconnect(s *session) {
	if h.sessions[s.Key] == s {
		delete(h.sessions, s.Key)
	}
	s.silence.Stop()
	close(s.changed)
	go h.node.Hangup(s.Key)
}

// Report returns a node's last report, and whether its link is up.
func (h *Hub) Report(instance, name string) (report wire.Report, up bool) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if s := h.clusters[instance][name]; s != nil {
		return s.report, s.up
	}
	return report, false
}

// sync takes a report, and returns the node's state once it differs from what the node has, or after a while.
func (h *Hub) sync(ctx context.Context, key link.Key, report wire.Report) (wire.State, bool) {
	seen := report.Seen
	report.Seen = ""
	h.mu.Lock()
	defer h.mu.Unlock()
	s := h.sessions[key]
	if s == nil {
		return wire.State{}, false
	}
	if !s.up || !reflect.DeepEqual(report, s.report) {
		s.cluster.Changed()
	}
	s.report, s.up = report, true
	h.node.Keep(key)
	s.syncs++
	h.expectSync(s, wire.LinkTimeout)
	if changed, count := s.changed, s.syncs; seen == s.State.Digest {
		h.mu.Unlock()
		select {
		case <-changed:
		case <-ctx.Done():
		case <-time.After(wire.SyncInterval):
		}
		h.mu.Lock()
		// A node that breaks a sync off to send a newer report is back at once.
		if ctx.Err() != nil && count == s.syncs {
			h.expectSync(s, wire.LinkTimeout/4)
		}
	}
	return s.State, h.sessions[key] == s
}

// expectSync marks a link as down unless the next sync comes in time.
func (h *Hub) expectSync(s *session, within time.Duration) {
	count := s.syncs
	s.silence.Stop()
	s.silence = time.AfterFunc(within, func() {
		h.mu.Lock()
		defer h.mu.Unlock()
		if count == s.syncs && h.sessions[s.Key] == s {
			s.up = false
			s.cluster.Changed()
			// Commands that wait on a dead connection fail now, and a node that lives dials again.
			go h.node.Hangup(s.Key)
		}
	})
}
