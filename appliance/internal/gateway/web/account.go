//go:build linux

package web

import (
	"context"
	"net/http"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/appliance/internal/gateway/service"
	"github.com/berth/berth/appliance/internal/quota"
	"github.com/berth/berth/appliance/internal/records"
	"github.com/berth/berth/appliance/internal/tenant"
)

type none = struct{}

// byID is the input of a route that removes one thing.
type byID struct {
	ID string `json:"id"`
}

// usual returns a route with the usual limits.
func usual[In, Out any](who func(*http.Request) (service.Caller, error), do func(context.Context, service.Caller, In) (Out, error)) func(http.ResponseWriter, *http.Request) (any, error) {
	return call[In, Out]{who: who, limit: maxBody, timeout: callTimeout, do: do}.serve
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
		return s.Service.AddSSHKey(ctx, caller.DID, in.Key)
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
	}
	if caller.Token.Kind == records.CIToken {
		session.Handle, session.MaxClusters = "", caller.Token.MaxClusters
	}
	return session, err
}
