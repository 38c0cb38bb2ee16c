//go:build linux

package web

import (
	"context"
	"net/http"
	"strings"

	"github.com/berth/berth/appliance/internal/gateway/service"
	"github.com/berth/berth/appliance/internal/tenant"
	"github.com/berth/berth/components/atproto/xrpc"
)

// browserPath returns where a browser calls a method.
func browserPath(nsid string) string { return "/api/clusters/" + nsid[strings.LastIndex(nsid, ".")+1:] }

// method serves one method to both kinds of caller.
func method[In, Out any](s *server, verb, nsid string, do func(context.Context, service.Caller, In) (Out, error)) {
	c := call[In, Out]{who: s.bearer(nsid), limit: maxBody, timeout: callTimeout, do: do}
	if nsid == tenant.Apply || nsid == tenant.GetJob {
		c.limit, c.timeout = maxManifest, clusterTimeout
	}
	s.route(verb+" /xrpc/"+nsid, c.serve)
	s.route("/xrpc/"+nsid, func(http.ResponseWriter, *http.Request) (any, error) {
		return nil, xrpc.Invalid("call %s with %s", nsid, verb)
	})
	if c.who = s.session; s.OAuthKey != nil {
		s.route(verb+" "+browserPath(nsid), c.serve)
	}
}

func (s *server) mountMethods() {
	const query, procedure = http.MethodGet, http.MethodPost
	method(s, procedure, tenant.CreateCluster, s.Service.CreateCluster)
	method(s, procedure, tenant.ControlPlaneUp, s.Service.ControlPlaneUp)
	method(s, procedure, tenant.ControlPlaneDown, s.Service.ControlPlaneDown)
	method(s, procedure, tenant.DeleteCluster, s.Service.DeleteCluster)
	method(s, query, tenant.ListClusters, s.Service.ListClusters)
	method(s, procedure, tenant.GetKubeconfig, s.Service.GetKubeconfig)
	method(s, query, tenant.ListKubeconfigs, s.Service.ListKubeconfigs)
	method(s, procedure, tenant.RevokeKubeconfig, s.Service.RevokeKubeconfig)
	method(s, procedure, tenant.RevokeIdentity, s.Service.RevokeIdentity)
	method(s, procedure, tenant.SetPublishInfra, s.Service.SetPublishInfra)
	method(s, procedure, tenant.Apply, s.Service.Apply)
	method(s, query, tenant.GetJob, s.Service.GetJob)
	s.route("GET /xrpc/"+tenant.SubscribeClusters, s.subscribe(s.bearer(tenant.SubscribeClusters), openSocket))
	if s.OAuthKey != nil {
		s.route("GET "+browserPath(tenant.SubscribeClusters), s.subscribe(s.session, openEvents))
	}
}
