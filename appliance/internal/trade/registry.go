//go:build linux

// Package trade runs the bidders and requesters of an appliance. Both are called apps.
//
// The controllers in controller/marketapp and controller/contract decide what runs, and call this package to do it.
// Restarting an app loses nothing, because it keeps its state in its ledger, in its repo or in a contract's status.
package trade

import (
	"maps"
	"slices"
	"sync"

	"k8s.io/apimachinery/pkg/types"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/appliance/internal/trade/app"
	"github.com/berth/berth/appliance/internal/trade/bidder"
	"github.com/berth/berth/appliance/internal/trade/requester"
	"github.com/berth/berth/components/ingress"
	"github.com/berth/berth/components/qemu"
)

// Registry has the running apps. The zero value is empty, and safe for concurrent use.
type Registry struct {
	mu   sync.Mutex
	apps map[appKey]*instance
}

type appKey struct {
	types.NamespacedName
	kind api.AppKind
}

// An instance is a running app, made from one generation of its object's spec.
type instance struct {
	*app.App
	key        appKey
	uid        types.UID
	generation int64
	credential string
	site       *ingress.Site
	// accelerator is a bidder's, and notice is what its status says about the accelerator.
	accelerator qemu.Accelerator
	notice      string
	// One of these is set.
	bidder    *bidder.Bidder
	requester *requester.Requester
}

func (r *Registry) add(in *instance) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.apps == nil {
		r.apps = map[appKey]*instance{}
	}
	r.apps[in.key] = in
}

// get returns nil if the app is not running.
func (r *Registry) get(key appKey) *instance {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.apps[key]
}

func (r *Registry) list() []*instance {
	r.mu.Lock()
	defer r.mu.Unlock()
	return slices.Collect(maps.Values(r.apps))
}

func (r *Registry) stop(key appKey) {
	r.mu.Lock()
	in := r.apps[key]
	delete(r.apps, key)
	r.mu.Unlock()
	if in != nil {
		in.close()
	}
}

// Close stops every app. The controllers must have stopped.
func (r *Registry) Close() {
	for _, in := range r.list() {
		r.stop(in.key)
	}
}

func (in *instance) close() {
	if in.site != nil {
		in.site.Close()
	}
	if in.App != nil {
		in.App.Close()
		in.Network.Close()
	}
}
