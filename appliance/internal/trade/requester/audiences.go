//go:build linux

package requester

import (
	"context"
	"fmt"

	"github.com/berth/berth/components/atproto"
	"github.com/berth/berth/components/atproto/market"
)

// listAudiences publishes which tokens the guest may have. Some bidders of the Go implementation issue no others.
func (p *progress) listAudiences(ctx context.Context) error {
	grant := &p.status.Grant
	role := func(name, audience string) market.Role {
		return market.Role{Name: name, Token: market.RoleToken{Issuer: grant.Issuer, Audience: audience, Subject: grant.Subject, Policies: []string{}}}
	}
	roles := map[string]market.Role{grant.Role: role(grant.Role, grant.Audience)}
	if join := p.c.Spec.NodeJoin; join != nil && join.Audience != "" {
		roles[grant.Role+"-node"] = role(grant.Role+"-node", join.Audience)
	}
	record, err := p.r.Publish(ctx, market.RolesNSID, "node."+ref(p.contract.Accept).URI.Key(), market.Roles{Roles: roles, CreatedAt: atproto.Timestamp(p.r.Now())})
	// A tenant's grant may be too old to cover this collection, and most bidders do without the record.
	if atproto.Refused(err) {
		p.r.Log.Warn("cannot list the audiences of a guest's tokens", "contract", p.c.Name, "err", err)
		return nil
	} else if err != nil {
		return fmt.Errorf("list the audiences of the guest's tokens: %w", err)
	}
	grant.Record = string(record.URI)
	return nil
}

// unlistAudiences gives up if the account may no longer write, since the contract must still end.
func (p *progress) unlistAudiences(ctx context.Context) error {
	if record := atproto.URI(p.status.Grant.Record); record != "" {
		if err := p.r.Delete(ctx, market.RolesNSID, record.Key()); !atproto.Refused(err) {
			return err
		}
	}
	return nil
}
