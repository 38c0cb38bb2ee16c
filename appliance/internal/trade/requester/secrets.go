//go:build linux

package requester

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"net/http"
	"net/url"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/appliance/internal/trade/workload"
	"github.com/berth/berth/components/atproto"
	"github.com/berth/berth/components/atproto/market"
	"github.com/berth/berth/components/iroh"
	"github.com/berth/berth/internal/refusal"

	"github.com/go-jose/go-jose/v4"
)

// ErrNoBundle is what Options.Bundle returns for a contract whose secrets were never stored.
var ErrNoBundle = errors.New("the contract asks for secrets, and none are stored for it: store them first, as `berth vm rent --secret` does")

func (r *Requester) audience() string { return "api://ATProto?actx=" + r.DID }

// grant reads who issues the winner's workload tokens.
func (p *progress) grant(ctx context.Context) error {
	var bid market.Bid
	if _, err := p.r.Fetch(ctx, ref(p.contract.Bid), market.BidNSID, &bid); err != nil {
		return err
	}
	var config market.Config
	if _, err := p.r.Fetch(ctx, cmp.Or(bid.Config, bid.BidConfig), market.ConfigNSID, &config); err != nil {
		return err
	}
	_, _, overIroh := cutTicket(config.IssuerURI)
	if _, err := atproto.ParseOrigin(config.IssuerURI); err != nil && !overIroh || len(config.IssuerURI) > 2048 {
		return atproto.Invalid("the bid names no issuer of workload tokens")
	}
	p.status.Grant = api.Grant{Issuer: config.IssuerURI, Subject: market.Subject(p.contract.Winner, p.r.DID, p.role()), Audience: p.r.audience(), Role: p.role()}
	if config.TokenPath == "" {
		return nil
	}
	return p.listAudiences(ctx)
}

func (r *Requester) getSecrets(request *http.Request) (any, error) {
	ctx, token := request.Context(), atproto.Bearer(request)
	c := r.find(func(c *api.ComputeContract) bool { return c.Name == request.PathValue("contract") })
	switch {
	case token == "":
		return nil, refusal.Named(http.StatusUnauthorized, "AuthenticationRequired", "send the guest's workload token as Authorization: Bearer")
	case c == nil || !c.Spec.Secrets || ending(c):
		return nil, refusal.Named(http.StatusNotFound, "NotFound", "no open contract of that name has secrets")
	case c.Status.Grant.Issuer == "":
		return nil, refusal.Named(http.StatusServiceUnavailable, "NotReady", "the contract has no receipt yet")
	}
	if err := r.VerifyGuest(ctx, c, token, c.Status.Grant.Audience); errors.Is(err, workload.ErrToken) {
		return nil, refusal.Named(http.StatusUnauthorized, "InvalidToken", "%v", err)
	} else if err != nil {
		return nil, err
	}
	bundle, err := r.bundle(ctx, c.Name)
	if err != nil {
		return nil, err
	}
	return json.RawMessage(bundle), r.remember(ctx, c, market.GetSecrets, news{At: r.Now()})
}

// VerifyGuest returns nil if a workload token is that of a contract's guest, and is meant for an audience.
func (r *Requester) VerifyGuest(ctx context.Context, c *api.ComputeContract, token, audience string) error {
	grant := c.Status.Grant
	grant.Audience = audience
	keysOf := func(ctx context.Context, issuer string) (jose.JSONWebKeySet, error) {
		return workload.FetchKeys(ctx, r.HTTP, r.locate(ctx, issuer, c.Status.Contract.Winner))
	}
	return workload.Verify(ctx, keysOf, token, grant, c.Status.Contract.Accept.URI, r.Now())
}

// locate returns where an issuer is served now. One on iroh is named by its key alone, and its bidder's offering has the relay.
func (r *Requester) locate(ctx context.Context, issuer, bidder string) string {
	named, path, overIroh := cutTicket(issuer)
	if !overIroh {
		return issuer
	}
	// If the offering cannot be read, n0's DNS may still know the relay.
	offering, _, _ := r.offering(ctx, bidder)
	for _, origin := range offering.Origins() {
		if listed, err := iroh.ParseTicket(origin); err == nil && listed.Key == named.Key {
			return origin + path
		}
	}
	return issuer
}

// cutTicket splits a URL of the form iroh://TICKET/PATH.
func cutTicket(address string) (ticket iroh.Ticket, path string, ok bool) {
	parsed, err := url.Parse(address)
	if err != nil || parsed.Scheme != iroh.Scheme {
		return ticket, "", false
	}
	ticket, err = iroh.ParseTicket(parsed.Host)
	return ticket, parsed.EscapedPath(), err == nil
}
