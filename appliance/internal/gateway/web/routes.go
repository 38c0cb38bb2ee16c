//go:build linux

package web

import (
	"context"
	"net/http"
	"strings"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/appliance/internal/gateway/service"
	"github.com/berth/berth/appliance/internal/quota"
	"github.com/berth/berth/appliance/internal/records"
	"github.com/berth/berth/appliance/internal/tenant"
	"github.com/berth/berth/components/atproto/xrpc"
)

// browserPath returns where a browser calls a method.
func browserPath(nsid string) string { return "/api/clusters/" + nsid[strings.LastIndex(nsid, ".")+1:] }

// method serves one method to both kinds of caller.
func method[In, Out any](s *server, verb, nsid string, do func(context.Context, service.Caller, In) (Out, error)) {
	limit, timeout := int64(maxBody), callTimeout
	if nsid == tenant.Apply || nsid == tenant.GetJob {
		limit, timeout = maxManifest, clusterTimeout
	}
	s.route(verb+" /xrpc/"+nsid, limited(s.bearer(nsid), do, limit, timeout))
	s.route("/xrpc/"+nsid, func(http.ResponseWriter, *http.Request) (any, error) {
		return nil, xrpc.Invalid("call %s with %s", nsid, verb)
	})
	if s.OAuthKey != nil {
		s.route(verb+" "+browserPath(nsid), limited(s.session, do, limit, timeout))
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
	method(s, procedure, tenant.DeleteVolume, s.Service.DeleteVolume)
	method(s, query, tenant.ListVersions, s.Service.ListVersions)
	s.route("GET /xrpc/"+tenant.SubscribeClusters, s.subscribe(s.bearer(tenant.SubscribeClusters), openSocket))
	if s.OAuthKey != nil {
		s.route("GET "+browserPath(tenant.SubscribeClusters), s.subscribe(s.session, openEvents))
		s.route("GET /api/workloads", limited(s.session, s.Service.Workloads, maxBody, clusterTimeout))
		s.route("POST /api/jobs", limited(s.session, s.Service.RunJob, maxBody, clusterTimeout))
		s.route("DELETE /api/jobs", limited(s.session, s.Service.DeleteJob, maxBody, clusterTimeout))
	}
}

type none = struct{}

// byID is the input of a route that removes one thing.
type byID struct {
	ID string `json:"id"`
}

// mountAccount serves what belongs to an account and not to one of its clusters.
func (s *server) mountAccount() {
	s.route("GET /session", usual(s.session, s.describe))
	s.route("GET /api/tokens", usual(s.account, func(ctx context.Context, caller service.Caller, _ none) (api.TokenList, error) {
		return s.Service.Tokens(ctx, caller.DID)
	}))
	s.route("POST /api/tokens", usual(s.account, func(ctx context.Context, caller service.Caller, in api.TokenRequest) (api.Token, error) {
		return s.Service.CreateToken(ctx, caller.DID, in)
	}))
	s.route("DELETE /api/tokens", usual(s.account, func(ctx context.Context, caller service.Caller, in byID) (none, error) {
		return none{}, s.Service.RevokeToken(ctx, caller.DID, in.ID)
	}))
	s.route("GET /api/bidders", usual(s.account, func(ctx context.Context, caller service.Caller, _ none) (tenant.Bidders, error) {
		return s.Service.Bidders(ctx, caller.DID)
	}))
	s.route("POST /api/bidders", usual(s.account, func(ctx context.Context, caller service.Caller, in tenant.Bidder) (tenant.Bidder, error) {
		return in, s.Service.SetVouch(ctx, caller.DID, in)
	}))
	s.route("GET /api/ssh-keys", usual(s.account, func(ctx context.Context, caller service.Caller, _ none) (tenant.SSHKeys, error) {
		return s.Service.SSHKeys(ctx, caller.DID)
	}))
	s.route("POST /api/ssh-keys", usual(s.account, func(ctx context.Context, caller service.Caller, in tenant.SSHKey) (tenant.SSHKey, error) {
		return s.Service.AddSSHKeys(ctx, caller.DID, in.Key)
	}))
	s.route("DELETE /api/ssh-keys", usual(s.account, func(ctx context.Context, caller service.Caller, in byID) (none, error) {
		return none{}, s.Service.RemoveSSHKey(ctx, caller.DID, in.ID)
	}))
}

func (s *server) describe(ctx context.Context, caller service.Caller, _ none) (tenant.Session, error) {
	given := quota.ForAccount(s.Service.Gateway(), caller.DID)
	revoked, err := s.Service.Records.Denied(ctx, caller.DID)
	session := tenant.Session{
		DID: caller.DID, Handle: caller.Token.Name, Revoked: revoked, Suspended: given.Blocked != nil, SSH: s.SSH(ctx),
		MaxClusters: quota.ForStatus(given.Limits.ClustersPerAccount), MaxStoredBytes: quota.ForStatus(given.Limits.StoredBytesPerAccount),
		MaxVolumeBytes: quota.ForStatus(given.Limits.VolumeBytesPerAccount),
	}
	if caller.Token.Kind == records.CIToken {
		session.Handle, session.MaxClusters = "", caller.Token.MaxClusters
	}
	return session, err
}
