//go:build linux

// Package accounts knows the accounts of one gateway: who is admitted, whose grant is kept, and what is read from and
// written to their repos. An error that is a refusal is for the caller to see.
package accounts

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/http"
	"slices"
	"sync"
	"time"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/appliance/internal/grants"
	"github.com/berth/berth/appliance/internal/quota"
	"github.com/berth/berth/appliance/internal/records"
	"github.com/berth/berth/components/atproto"
	"github.com/berth/berth/components/atproto/market"
	"github.com/berth/berth/components/atproto/trust"
	"github.com/berth/berth/components/atproto/xrpc"
	"github.com/berth/berth/components/vault"
	"github.com/berth/berth/internal/refusal"
	"github.com/berth/berth/internal/sleep"
)

// InfraNSID is the collection to which a cluster's nodes are mirrored.
const InfraNSID = "computer.socialweb.infra"

// Scopes are all that a grant allows: to rent VMs, and the three things that the console writes when asked.
func Scopes() []string {
	scopes := []string{"atproto"}
	for _, collection := range []string{
		market.VMNSID, market.RFPNSID, market.AcceptNSID, market.EventNSID, market.DeleteNSID, market.RolesNSID,
		atproto.KeyBindingNSID, trust.VouchNSID, InfraNSID,
	} {
		scopes = append(scopes, "repo:"+collection)
	}
	for _, method := range []string{market.SubmitRFP, market.SubmitAccept, market.SubmitEvent} {
		scopes = append(scopes, "rpc:"+method+"?aud=*")
	}
	return scopes
}

// Accounts is safe for concurrent use.
type Accounts struct {
	// Gateway returns the object as it was last in order. No one may change it.
	Gateway func() *api.Gateway
	Network *atproto.Network
	Records *records.Records
	Grants  *grants.Store
	// Session returns that of a running requester.
	Session func(api.RequesterRef) (*atproto.Session, error)
	// Granted is told of an account's new grant. It must not block.
	Granted func(did string)

	keeping sync.Mutex
}

// GrantPath returns where the vault keeps an account's grant.
func GrantPath(g *api.Gateway, did string) string {
	return fmt.Sprintf("gateways/%s/grants/%s", g.UID, api.Namespace(did))
}

// Operator returns the DID on whose side admission is decided.
func Operator(g *api.Gateway) string { return cmp.Or(g.Spec.Admission.Operator, g.Status.DID) }

// CheckDeny returns nil unless an account was revoked, or that cannot be known.
func (a *Accounts) CheckDeny(ctx context.Context, did string) error {
	denied, err := a.Records.Denied(ctx, did)
	if denied {
		return refusal.Named(http.StatusForbidden, "IdentityRevoked", "this identity was revoked: it can only list, stop and delete its clusters")
	}
	return err
}

// Admit returns nil if an account may have something new now. The empty account is the operator.
func (a *Accounts) Admit(ctx context.Context, did string) error {
	g := a.Gateway()
	if err := a.CheckDeny(ctx, did); err != nil || did == "" || did == Operator(g) || slices.Contains(g.Spec.Admission.Accounts, did) {
		return err
	}
	// An account can have any number of agents, and each would have a quota of its own.
	err := trust.Policy{Name: g.Spec.Admission.Policy}.Check(atproto.Optional(ctx), a.Network, trust.Deal{Self: Operator(g), Peer: did, InPerson: true})
	if errors.Is(err, trust.ErrDenied) {
		return xrpc.Forbidden("this gateway has not admitted %s: ask its operator, %s, to vouch for it", did, Operator(g))
	}
	return err
}

// ErrFull reports that a gateway keeps as many grants as its quota allows.
var ErrFull = errors.New("the gateway's quota of accounts is used up")

// Keep stores the grant of an account that has signed in.
func (a *Accounts) Keep(ctx context.Context, grant atproto.Grant) error {
	a.keeping.Lock()
	defer a.keeping.Unlock()
	g, did := a.Gateway(), grant.DID()
	known, err := a.Records.Accounts(ctx, string(g.UID))
	if err != nil {
		return err
	}
	if !slices.Contains(known, did) && int64(len(known)) >= quota.LimitsOf(g.Spec.Quota).Accounts {
		return ErrFull
	}
	// The record comes first, so that a deletion finds the grant.
	if err := a.Records.AddAccount(ctx, string(g.UID), did); err != nil {
		return err
	}
	defer a.Granted(did)
	return a.Grants.Put(ctx, GrantPath(g, did), grant)
}

// Settings returns an account's, if it has a requester to rent with.
func (a *Accounts) Settings(ctx context.Context, did string) (quota.Settings, error) {
	g := a.Gateway()
	given := quota.ForAccount(g, did)
	if !given.NeedsGrant {
		return given, nil
	}
	_, err := a.Grants.Get(ctx, GrantPath(g, did))
	if errors.Is(err, vault.ErrNotFound) {
		err = xrpc.Forbidden("%s has given this gateway no grant: sign in once at %s", did, g.Status.Endpoint)
	}
	return given, err
}

// Repo returns the session that writes to an account's own repo.
func (a *Accounts) Repo(ctx context.Context, did string) (*atproto.Session, error) {
	return a.repo(ctx, did, 0)
}

// startPatience is how long an account's own request waits for its requester, which starts only after it has signed in.
const startPatience = 5 * time.Second

func (a *Accounts) repo(ctx context.Context, did string, patience time.Duration) (*atproto.Session, error) {
	if err := a.CheckDeny(ctx, did); err != nil {
		return nil, err
	}
	given, err := a.Settings(ctx, did)
	if err != nil {
		return nil, err
	}
	session, err := a.awaitSession(ctx, given.Nodes.Requester, patience)
	if err == nil && session.DID != did {
		return nil, xrpc.Forbidden("this gateway cannot write to the repo of %s", did)
	}
	return session, err
}

func (a *Accounts) awaitSession(ctx context.Context, requester api.RequesterRef, patience time.Duration) (*atproto.Session, error) {
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	for {
		session, err := a.Session(requester)
		if err == nil || !sleep.For(ctx, 50*time.Millisecond) {
			return session, err
		}
	}
}
