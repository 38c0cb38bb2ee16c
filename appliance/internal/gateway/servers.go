//go:build linux

// Package gateway runs the HTTP server of each Gateway. The controller in controller/gateway decides which ones run.
//
// A server has three layers: package web finds out who calls, package service does what they ask, and package accounts
// knows who is admitted.
package gateway

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net/http"
	"reflect"

	"k8s.io/apimachinery/pkg/types"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/appliance/internal/endpoint"
	"github.com/berth/berth/appliance/internal/gateway/accounts"
	"github.com/berth/berth/appliance/internal/gateway/service"
	"github.com/berth/berth/appliance/internal/grants"
	"github.com/berth/berth/appliance/internal/quota"
	"github.com/berth/berth/appliance/internal/records"
	"github.com/berth/berth/appliance/internal/running"
	"github.com/berth/berth/components/atproto"
	"github.com/berth/berth/components/pki"
	"github.com/berth/berth/components/vault"
)

// Requesters is what a gateway needs of *trade.Requesters.
type Requesters interface {
	Share(mux *http.ServeMux, origin string)
	Session(api.RequesterRef) (*atproto.Session, error)
}

// Options are what the gateways of an appliance share.
type Options struct {
	*service.Shared
	Records    *records.Records
	Vault      vault.Vault
	Grants     *grants.Store
	Requesters Requesters
	// The queues get a gateway and an account's requester when that account has signed in.
	GatewayQueue, RequesterQueue interface{ Enqueue(types.NamespacedName) }
	Endpoints                    endpoint.Sources
	// CA signs the certificate of a gateway that serves only this machine.
	CA *pki.Pair
	// Console serves the paths that the API has no route for.
	Console http.Handler
	Log     *slog.Logger
}

// Servers has the server of each open gateway. Calls that change one gateway must not overlap.
type Servers struct {
	running.Set[types.NamespacedName, *server]
	Options Options
}

// Service returns that of a gateway, or nil if it does not serve.
func (s *Servers) Service(key types.NamespacedName) *service.Service {
	if found := s.Get(key); found != nil {
		return found.service.Load()
	}
	return nil
}

// Open returns a gateway's origin. It replaces the server only if the settings of its listener have changed.
func (s *Servers) Open(ctx context.Context, g *api.Gateway, access api.MarketAccess) (origin string, err error) {
	key, wanted := client.ObjectKeyFromObject(g), listenerSpec{g.UID, g.Spec.Profile, g.Spec.Ingress, access}
	if found := s.Get(key); found != nil && reflect.DeepEqual(found.spec, wanted) {
		return found.site.Origin, nil
	}
	// Invalid settings leave the old server running.
	network, err := endpoint.Dial(access)
	if err != nil {
		return "", quota.Invalid(fmt.Errorf("network: %w", err))
	}
	network.Share(s.Options.Endpoints.Limits)
	s.Stop(key)
	opened, err := openServer(ctx, s.Options, g, wanted, network)
	if err != nil {
		network.Close()
		return "", err
	}
	s.Add(key, opened)
	return opened.site.Origin, nil
}

// Serve has an open gateway answer requests. Its status must have its DID.
func (s *Servers) Serve(ctx context.Context, g *api.Gateway) error {
	return s.Get(client.ObjectKeyFromObject(g)).serve(ctx, s.Options, g)
}

// ResolveOperator returns nil once an open gateway has resolved its operator's DID. No vouch can be read without it.
func (s *Servers) ResolveOperator(ctx context.Context, g *api.Gateway) error {
	found, operator := s.Get(client.ObjectKeyFromObject(g)), accounts.Operator(g)
	if found.operator == operator || g.Spec.Profile == api.ProfileRequester {
		return nil
	}
	if _, err := found.network.Identity(ctx, operator); err != nil {
		return fmt.Errorf("waiting for the operator's identity: %w", err)
	}
	found.operator = operator
	return nil
}

// Update gives a gateway's server, if it has one, the current object.
func (s *Servers) Update(g *api.Gateway) {
	if found := s.Get(client.ObjectKeyFromObject(g)); found != nil {
		found.update(g)
	}
}

// Accounts returns the DIDs of the accounts that have given a gateway a grant.
func (s *Servers) Accounts(ctx context.Context, g *api.Gateway) ([]string, error) {
	return s.Options.Records.Accounts(ctx, string(g.UID))
}

// Erase deletes a gateway's secrets, and then the records by which they are found.
func (s *Servers) Erase(ctx context.Context, g *api.Gateway) error {
	granted, err := s.Accounts(ctx, g)
	for _, did := range granted {
		err = errors.Join(err, s.Options.Vault.Delete(ctx, accounts.GrantPath(g, did)))
	}
	if err := errors.Join(err, s.Options.Vault.Delete(ctx, keyPath(g))); err != nil {
		return err
	}
	return s.Options.Records.DropGateway(ctx, string(g.UID))
}

// Repo returns the session that writes to the repo of a cluster's owner.
func (s *Servers) Repo(ctx context.Context, c *api.Cluster) (*atproto.Session, error) {
	served := s.Service(types.NamespacedName(c.Spec.Gateway))
	if served == nil {
		return nil, errors.New("its gateway is not open")
	}
	return served.Repo(ctx, c.Spec.Account)
}

// NotifyStreams tells the tenants' streams that a cluster or a NodeClaim in a namespace has changed.
func (s *Servers) NotifyStreams(namespace string) { s.Options.Changes.Note(namespace) }
