//go:build linux

package cluster

import (
	"context"
	"time"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/appliance/internal/apiproxy"
	"github.com/berth/berth/appliance/internal/controlplane"
	"github.com/berth/berth/appliance/internal/ha"
	"github.com/berth/berth/appliance/internal/lifecycle"
	"github.com/berth/berth/appliance/internal/quota"
	"github.com/berth/berth/components/kube"
)

const waitingForMemory = "waiting until the host has the memory for another cluster"

// A scope is what the steps of one reconcile share.
type scope struct {
	options *Options
	hosted  *hosted
	// instance and proxy are those of hosted, and cluster is that of status.
	instance *controlplane.Instance
	proxy    *apiproxy.Proxy
	cluster  *api.Cluster
	status   *status

	// The rest is read before anything is decided.
	holder       ha.Holder
	placement    lifecycle.Placement
	ownerRevoked bool
	quota        quota.Settings
	// unwritable is why the cluster's database takes no writes, or nil.
	unwritable error
	// alerts are those that the steps have raised.
	alerts []alert
}

func newScope(options *Options, h *hosted, cluster *api.Cluster) *scope {
	return &scope{
		options: options, hosted: h, instance: h.Instance, proxy: h.Endpoint.Proxy, cluster: cluster,
		status: &status{cluster: cluster, stored: cluster.DeepCopy()},
	}
}

func (s *scope) alert(reason, message string) { s.alerts = append(s.alerts, alert{reason, message}) }

// spec says what the instance is to run.
func (s *scope) spec() controlplane.Spec {
	c := s.cluster
	return controlplane.Spec{
		Slot: c.Status.Slot, Version: c.Status.Version, Issuer: c.Spec.ServiceAccountIssuer, Audiences: c.Spec.APIAudiences, Settings: settingsOf(s),
		Tenant: kube.Tenant{Subject: c.Subject(), Revoked: s.ownerRevoked, Ingresses: s.options.Endpoints.Shared != nil},
	}
}

// open forwards requests, unless this appliance's lease has expired meanwhile.
func (s *scope) open(backend apiproxy.Backend) {
	s.proxy.Open(backend)
	s.hosted.lease.refuseIfExpired()
}

// pause queues requests while the cluster starts.
func (s *scope) pause() {
	if starting := s.instance.State().Starting; starting != nil && starting.Starved {
		s.proxy.PauseForMemory("the cluster is " + waitingForMemory)
	} else {
		s.proxy.Pause("the cluster is starting")
	}
	s.status.set(api.ConditionTenantPathShut, false, "Running", "")
}

// refuse turns new requests away, and ends those in flight.
func (s *scope) refuse(reason string) {
	s.proxy.Refuse(reason)
	s.proxy.Drain(lifecycle.DrainTimeout - time.Second) // ending a request takes a moment too
}

// save adds what the instance knows to the status, and stores that if it has changed.
func (s *scope) save(ctx context.Context) error {
	describe(s)
	return s.status.store(ctx, s.options.Objects, s.hosted.Log)
}
