//go:build linux

// Package trade runs the bidders and requesters of an appliance. Both are called apps.
//
// The controllers in controller/marketapp and controller/contract decide what runs, and call this package to do it.
// Restarting an app loses nothing, because it keeps its state in its ledger, in its repo or in a contract's status.
package trade

import (
	"k8s.io/apimachinery/pkg/types"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/appliance/internal/running"
	"github.com/berth/berth/appliance/internal/trade/app"
	"github.com/berth/berth/appliance/internal/trade/bidder"
	"github.com/berth/berth/appliance/internal/trade/requester"
	"github.com/berth/berth/components/ingress"
	"github.com/berth/berth/components/qemu"
)

// Registry has the running apps. The zero value is empty, and safe for concurrent use.
type Registry = running.Set[appKey, *instance]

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

// Close also undoes a start that has failed.
func (in *instance) Close() {
	if in.site != nil {
		in.site.Close()
	}
	if in.App != nil {
		in.App.Close()
		in.Network.Close()
	}
}
