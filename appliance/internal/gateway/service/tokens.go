//go:build linux

package service

import (
	"context"
	"errors"
	"net/http"
	"time"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/appliance/internal/records"
	"github.com/berth/berth/appliance/internal/tenant"
	"github.com/berth/berth/components/atproto/xrpc"
	"github.com/berth/berth/internal/refusal"
)

// Mint records a token of this gateway, and returns it as a client carries it.
func (s *Service) Mint(ctx context.Context, t *records.Token, lifetime time.Duration) (string, error) {
	t.Gateway = string(s.Gateway().UID)
	secret, err := s.Records.AddToken(ctx, t, lifetime)
	if errors.Is(err, records.ErrTooManyTokens) {
		err = overQuota("%v", err)
	}
	return tenant.Token{URL: s.Way.URL, Address: s.Way.Address, CA: s.Way.CA, Secret: secret}.Encode(), err
}

// CreateToken gives an account, or with the empty DID the operator, a token for CI.
func (s *Service) CreateToken(ctx context.Context, did string, in api.TokenRequest) (api.Token, error) {
	lifetime, most, err := in.Terms()
	if err != nil {
		return api.Token{}, xrpc.Invalid("%v", err)
	} else if in.LocalNodes != 0 || in.Direct {
		return api.Token{}, xrpc.Forbidden("only the operator can give out local nodes, or a token for the control API")
	}
	if err := s.Admit(ctx, did); err != nil {
		return api.Token{}, err
	}
	t := records.Token{Kind: records.CIToken, Account: did, Name: in.Name, MaxClusters: most}
	text, err := s.Mint(ctx, &t, lifetime)
	shown := t.Shown()
	shown.Token = text
	return shown, err
}

// Tokens lists an account's tokens for CI.
func (s *Service) Tokens(ctx context.Context, did string) (api.TokenList, error) {
	list := api.TokenList{Items: []api.Token{}}
	found, err := s.Records.Tokens(ctx, records.CIToken, string(s.Gateway().UID), did)
	for _, t := range found {
		list.Items = append(list.Items, t.Shown())
	}
	return list, err
}

// RevokeToken ends a token and the kubeconfigs of its clusters. The clusters stay, as their account's.
func (s *Service) RevokeToken(ctx context.Context, did, id string) error {
	err := s.Records.RevokeToken(ctx, string(s.Gateway().UID), did, id, func(t records.Token) error { return s.revokeAll(ctx, Caller{DID: did, Token: t}) })
	if errors.Is(err, records.ErrNoToken) {
		return refusal.Named(http.StatusNotFound, "TokenNotFound", "there is no token %.32q: `berth token list` shows the ids", id)
	}
	return err
}
