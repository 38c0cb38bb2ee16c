//go:build linux

// Package hub is the daemon's end of the nodes' links.
//
// It knows a node by its link key alone. It tells the node what it should have, passes its connections on to its own
// cluster's front, and carries the apiserver's connections back to it.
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
)

// Options are what a hub depends on.
type Options struct {
	// Link returns the appliance's node, and opens it at the first call.
	Link      func(context.Context) (*link.Node, error)
	Downloads *downloads.Downloads
	// Join gives the holder of a key its place. Its error may be a Refusal.
	Join func(context.Context, link.Key, wire.Join) (wire.Place, error)
	// Joined reports whether a key has a place in any cluster, serving or not.
	Joined func(context.Context, link.Key) (bool, error)
	// Lifetime returns the most that a certificate may last.
	Lifetime func() time.Duration
	Log      *slog.Logger
}

// Cluster is what the nodes of one cluster are linked to.
type Cluster struct {
	Identity *kube.Identity
	// Adopt hands the front a connection of a node.
	Adopt  func(conn net.Conn, node string)
	Images *images.Store
	// Changed is called when a node's report or link has changed. It must not block.
	Changed func()
}

// Member is a node that has joined.
type Member struct {
	Name  string
	Key   link.Key
	Range netip.Prefix
	// State lacks its Digest.
	State wire.State
}

// A seat is a member with what was heard from it. The hub's mutex guards it.
type seat struct {
	Member
	cluster Cluster
	// changed is closed and replaced when the state changes or the seat goes.
	changed chan struct{}
	report  wire.Report
	up      bool
	// silence ends up unless a sync comes first, and syncs counts those.
	silence *time.Timer
	syncs   int
	// visitors guards itself.
	visitors visitors
}

// Hub serves the nodes of all clusters. It is safe for concurrent use.
type Hub struct {
	options Options
	// strangers limits what keys without a seat can make the daemon look up.
	strangers *rate.Limiter

	opening sync.Mutex
	server  *http.Server

	mu       sync.Mutex
	node     *link.Node
	seats    map[link.Key]*seat
	clusters map[string]map[string]*seat
}

// New returns a hub that listens once Open is called.
func New(options Options) *Hub {
	return &Hub{options: options, strangers: rate.NewLimiter(100, 200), seats: map[link.Key]*seat{}, clusters: map[string]map[string]*seat{}}
}

// Open listens on the appliance's link, unless the hub does so already, and returns that link.
func (h *Hub) Open(ctx context.Context) (*link.Node, error) {
	h.opening.Lock()
	defer h.opening.Unlock()
	node, err := h.options.Link(ctx)
	if err != nil || h.server != nil {
		return node, err
	}
	control, errControl := node.Listen(wire.ControlService)
	apiserver, errAPIServer := node.Listen(wire.APIServerService)
	if err := errors.Join(errControl, errAPIServer); err != nil {
		return nil, err
	}
	h.mu.Lock()
	h.node = node
	h.mu.Unlock()
	h.server = h.newServer()
	// Both end with the link.
	go func() {
		_ = h.server.Serve(&doorman{Listener: control, hub: h, places: make(chan struct{}, maxStrangers)})
	}()
	go h.passToFronts(apiserver)
	return node, nil
}

func (h *Hub) passToFronts(streams net.Listener) {
	for {
		conn, err := streams.Accept()
		if err != nil {
			return
		}
		if member, cluster, ok := h.find(conn.(*link.Conn).Peer()); ok {
			go cluster.Adopt(conn, member.Name)
		} else {
			_ = conn.(*link.Conn).Reset()
		}
	}
}

func (h *Hub) find(key link.Key) (Member, Cluster, bool) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if s := h.seats[key]; s != nil {
		return s.Member, s.cluster, true
	}
	return Member{}, Cluster{}, false
}

// Seat replaces the members of the cluster with an instance id. One that is no longer among them is cut off at once.
// The hub must be open if there are any.
func (h *Hub) Seat(instance string, cluster Cluster, members []Member) {
	h.mu.Lock()
	defer h.mu.Unlock()
	before, now := h.clusters[instance], map[string]*seat{}
	for _, member := range members {
		text, _ := json.Marshal(member.State) // nothing in it can fail
		sum := sha256.Sum256(text)
		member.State.Digest = hex.EncodeToString(sum[:16])
		s := before[member.Name]
		if s == nil || s.Key != member.Key {
			s = &seat{changed: make(chan struct{}), silence: time.NewTimer(0)}
		} else if s.State.Digest != member.State.Digest {
			close(s.changed)
			s.changed = make(chan struct{})
		}
		s.Member, s.cluster = member, cluster
		now[member.Name], h.seats[member.Key] = s, s
	}
	for name, s := range before {
		if now[name] != s {
			h.unseat(s)
		}
	}
	if h.clusters[instance] = now; len(now) == 0 {
		delete(h.clusters, instance)
	}
}

// Retain cuts off the members of a cluster that are not to be kept, and leaves the others as they are.
func (h *Hub) Retain(instance string, keep func(name string) bool) {
	h.mu.Lock()
	defer h.mu.Unlock()
	for name, s := range h.clusters[instance] {
		if !keep(name) {
			delete(h.clusters[instance], name)
			h.unseat(s)
		}
	}
}

func (h *Hub) unseat(s *seat) {
	if h.seats[s.Key] == s {
		delete(h.seats, s.Key)
	}
	s.silence.Stop()
	close(s.changed)
	go h.node.Hangup(s.Key)
}

// Heard returns a node's last report, and whether its link is up.
func (h *Hub) Heard(instance, name string) (report wire.Report, up bool) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if s := h.clusters[instance][name]; s != nil {
		return s.report, s.up
	}
	return report, false
}

// sync takes a report, and returns the node's state once that is news to it, or after a while.
func (h *Hub) sync(ctx context.Context, key link.Key, report wire.Report) (wire.State, bool) {
	seen := report.Seen
	report.Seen = ""
	h.mu.Lock()
	defer h.mu.Unlock()
	s := h.seats[key]
	if s == nil {
		return wire.State{}, false
	}
	if !s.up || !reflect.DeepEqual(report, s.report) {
		s.cluster.Changed()
	}
	s.report, s.up = report, true
	h.node.Keep(key)
	s.syncs++
	h.expect(s, wire.LinkTimeout)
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
			h.expect(s, wire.LinkTimeout/4)
		}
	}
	return s.State, h.seats[key] == s
}

// expect calls a link down unless the next sync comes in time.
func (h *Hub) expect(s *seat, within time.Duration) {
	count := s.syncs
	s.silence.Stop()
	s.silence = time.AfterFunc(within, func() {
		h.mu.Lock()
		defer h.mu.Unlock()
		if count == s.syncs && h.seats[s.Key] == s {
			s.up = false
			s.cluster.Changed()
			// Commands that wait on a dead connection fail now, and a node that lives dials again.
			go h.node.Hangup(s.Key)
		}
	})
}
