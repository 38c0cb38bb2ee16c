//go:build linux

// Package registry lists the instances that clusters have on this appliance, and tells subscribers what happens to them.
//
// Nodes, vaults and Ingresses subscribe here, so the cluster controller does not call them.
package registry

import (
	"context"
	"log/slog"
	"maps"
	"slices"
	"sync"
	"sync/atomic"

	"k8s.io/apimachinery/pkg/types"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/appliance/internal/apiproxy"
	"github.com/berth/berth/appliance/internal/controlplane"
)

// Kind says what has happened to an instance.
type Kind int

// The kinds. Each may be repeated.
const (
	// Serving comes at every reconcile of a cluster that serves its tenant, and after a swap of its slots.
	Serving Kind = iota
	// Paused comes at every other reconcile.
	Paused
	// OwnerRevoked comes at every reconcile of a revoked owner's cluster, before anything that may take long.
	OwnerRevoked
	// Stopping comes before the processes are stopped, and Destroying before the data is removed.
	Stopping
	Destroying
	// Removed comes when the instance leaves the registry.
	Removed
)

// Event is news of one instance.
type Event struct {
	Kind Kind
	*Entry
	// Cluster and Revoked are set for Serving and Paused. No subscriber may change the object.
	Cluster *api.Cluster
	Revoked bool
}

// Subscriber gets an instance's events one at a time, on the goroutine of its owner, so it may read the instance.
type Subscriber interface {
	InstanceChanged(context.Context, Event) error
}

// Registry is safe for concurrent use. The zero value is ready.
type Registry struct {
	subscribers []Subscriber

	mu      sync.Mutex
	entries map[string]*Entry
}

// Subscribe must come before the first Add. A subscriber may rely on earlier ones: it hears of Serving after them, and of all else before.
func (r *Registry) Subscribe(s Subscriber) { r.subscribers = append(r.subscribers, s) }

// Add registers an instance.
func (r *Registry) Add(e *Entry) {
	e.registry = r
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.entries == nil {
		r.entries = map[string]*Entry{}
	}
	r.entries[e.Instance.ID] = e
}

// Remove comes after Release.
func (r *Registry) Remove(e *Entry) {
	r.mu.Lock()
	// A recovered cluster may have the same instance by now.
	current := r.entries[e.Instance.ID] == e
	if current {
		delete(r.entries, e.Instance.ID)
	}
	r.mu.Unlock()
	if current {
		e.Publish(context.Background(), Event{Kind: Removed})
	}
}

// Get returns the entry of an instance, or nil.
func (r *Registry) Get(id string) *Entry {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.entries[id]
}

// Len returns the number of instances.
func (r *Registry) Len() int {
	r.mu.Lock()
	defer r.mu.Unlock()
	return len(r.entries)
}

// All returns the entries in no order.
func (r *Registry) All() []*Entry {
	r.mu.Lock()
	defer r.mu.Unlock()
	return slices.Collect(maps.Values(r.entries))
}

// Entry is a cluster's instance with its endpoint. Its methods, and those of Instance, are for the cluster's reconcile alone.
type Entry struct {
	Key      types.NamespacedName
	Account  string
	Instance *controlplane.Instance
	Endpoint *apiproxy.Endpoint
	Log      *slog.Logger
	// Enqueue asks for a reconcile of the cluster.
	Enqueue func()
	// Wake starts the cluster if it sleeps. Any goroutine may call it, and use Visits.
	Wake   func()
	Visits Visits
	// Held reports whether this appliance still has the lease under which it runs the cluster. Any goroutine may call it.
	Held func() bool
	// ListenErr is what last kept the endpoint from listening.
	ListenErr atomic.Pointer[error]

	registry *Registry
}

// Publish tells the subscribers. No failure of theirs reaches the cluster.
func (e *Entry) Publish(ctx context.Context, event Event) {
	event.Entry = e
	subscribers := slices.Backward(e.registry.subscribers)
	if event.Kind == Serving {
		subscribers = slices.All(e.registry.subscribers)
	}
	for _, s := range subscribers {
		if err := s.InstanceChanged(ctx, event); err != nil {
			e.Log.Error("a service of the cluster has failed", "err", err)
		}
	}
}

// Stop ends the instance's processes and its subscribers' work. The endpoint goes on listening.
func (e *Entry) Stop() error {
	e.Instance.CancelStart()
	e.Instance.CancelRollout()
	e.Publish(context.Background(), Event{Kind: Stopping})
	return e.Instance.Stop()
}

// Release ends all that runs of the instance, and touches no data.
func (e *Entry) Release() error {
	e.Endpoint.Close()
	return e.Stop()
}
