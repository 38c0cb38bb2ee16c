//go:build linux

package web

import (
	"context"
	"crypto/rand"
	"errors"
	"net/http"
	"net/url"
	"strings"
	"time"

	"github.com/bluesky-social/indigo/atproto/syntax"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/appliance/internal/gateway/accounts"
	"github.com/berth/berth/appliance/internal/gateway/service"
	"github.com/berth/berth/appliance/internal/records"
	"github.com/berth/berth/appliance/internal/samesite"
	"github.com/berth/berth/appliance/internal/tenant"
	"github.com/berth/berth/components/atproto"
	"github.com/berth/berth/components/atproto/xrpc"
	"github.com/berth/berth/internal/refusal"
)

const (
	// signInCookie ties a callback to the browser that began the sign-in, so that no link signs a user in as someone else.
	signInCookie = samesite.CookiePrefix + "signin"
	signInLife   = 10 * time.Minute
	sessionLife  = 7 * 24 * time.Hour
	maxPending   = 4096
)

// A signIn waits for its callback, under a signInKey.
type signIn struct {
	*atproto.SignIn
	handle string
}

type signInKey string

func (s *server) client() atproto.Client {
	return atproto.Client{Origin: s.Origin, Key: s.OAuthKey, Scopes: accounts.Scopes()}
}

func (s *server) mountSignIn() error {
	metadata, keys, err := s.client().Documents("Berth at " + strings.TrimPrefix(s.Origin, "https://"))
	s.route("GET "+atproto.MetadataPath, func(http.ResponseWriter, *http.Request) (any, error) { return metadata, nil })
	s.route("GET "+atproto.KeysPath, func(http.ResponseWriter, *http.Request) (any, error) { return keys, nil })
	s.route("POST /oauth/start", s.startSignIn)
	s.route("GET "+atproto.CallbackPath, s.finishSignIn)
	s.route("DELETE /session", s.signOut)
	return err
}

// named reads the account that a stranger names, within the rate at which one may have it looked up.
func (s *server) named(r *http.Request) (string, error) {
	in, err := input[tenant.Account](r, maxBody)
	if err != nil {
		return "", err
	}
	id, err := syntax.ParseAtIdentifier(strings.TrimPrefix(strings.TrimSpace(in.Handle), "@"))
	if err != nil {
		return "", xrpc.Invalid("%.80q is not a handle: write it like ann.bsky.social", in.Handle)
	}
	return id.Normalize().String(), s.signIns.Admit(addressOf(r))
}

func (s *server) startSignIn(w http.ResponseWriter, r *http.Request) (any, error) {
	if err := samesite.Check(r); err != nil {
		return nil, xrpc.Forbidden("%v", err)
	}
	handle, err := s.named(r)
	if err != nil {
		return nil, err
	}
	if s.Service.Gateway().Spec.Profile == api.NetworkProfile {
		return nil, xrpc.Invalid("a local market's accounts cannot sign in: its operator uses `berth console`, and gives others a token with `berth token create`")
	}
	started, err := s.Service.Network.StartSignIn(r.Context(), s.client(), handle)
	if err != nil {
		s.Log.Info("cannot start a sign-in", "account", handle, "err", err)
		return nil, xrpc.Invalid("the server of %s was not found, or would not begin a sign-in: check the handle, or try again", handle)
	}
	cookie := samesite.Cookie(signInCookie, rand.Text(), signInLife)
	cookie.SameSite = http.SameSiteLaxMode // the callback comes from the account's server
	s.pending.Add(signInKey(cookie.Value), signIn{started, handle}, signInLife)
	http.SetCookie(w, cookie)
	return tenant.Redirect{URL: started.URL}, nil
}

// finishSignIn sends the browser to the console, with a word for what went wrong. The page has the texts, so that no
// link can put one there.
func (s *server) finishSignIn(w http.ResponseWriter, r *http.Request) (any, error) {
	ctx, cancel := context.WithTimeout(r.Context(), clusterTimeout)
	defer cancel()
	page := url.URL{Path: "/"}
	secret, did, fault := s.callback(ctx, r)
	if fault == "" {
		http.SetCookie(w, samesite.Cookie(sessionCookie, secret, sessionLife))
	} else {
		page.RawQuery = url.Values{"error": {fault}, "did": {did}}.Encode()
	}
	http.SetCookie(w, samesite.Cookie(signInCookie, "", -time.Second))
	w.Header().Set("Cache-Control", "no-store")
	http.Redirect(w, r, page.String(), http.StatusSeeOther)
	return nil, nil
}

func (s *server) callback(ctx context.Context, r *http.Request) (secret, did, fault string) {
	cookie, err := r.Cookie(signInCookie)
	if err != nil {
		return "", "", "expired"
	}
	found, ok := s.pending.Get(signInKey(cookie.Value))
	if !ok {
		return "", "", "expired"
	}
	s.pending.Remove(signInKey(cookie.Value))
	grant, err := found.(signIn).Finish(ctx, r.URL.Query())
	if err == nil {
		did = grant.DID()
		secret, err = s.welcome(ctx, grant, found.(signIn).handle)
	}
	switch {
	case err == nil:
		return secret, did, ""
	case errors.Is(err, atproto.ErrDeclined):
		return "", did, "declined"
	case errors.Is(err, accounts.ErrFull):
		return "", did, "full"
	case atproto.ErrorName(err) == "IdentityRevoked":
		return "", did, "revoked"
	case refusal.As(err) != nil:
		return "", did, "not-admitted"
	}
	s.Log.Warn("cannot finish a sign-in", "account", found.(signIn).handle, "err", err)
	return "", did, "failed"
}

// welcome keeps an admitted account's grant. One that is no longer admitted still gets a session for the clusters that it
// has, and its grant is kept to release their nodes with.
func (s *server) welcome(ctx context.Context, grant atproto.Grant, handle string) (string, error) {
	if err := api.CheckDID(grant.DID()); err != nil {
		return "", err
	}
	err := s.Service.Admit(ctx, grant.DID())
	if err == nil {
		err = s.Service.Keep(ctx, grant)
	} else if held, _ := s.Service.ListClusters(ctx, service.Caller{DID: grant.DID()}, struct{}{}); len(held.Clusters) > 0 {
		if err = s.Service.Keep(ctx, grant); errors.Is(err, accounts.ErrFull) {
			err = nil
		}
	}
	if err != nil {
		return "", err
	}
	return s.Service.Records.AddToken(ctx, &records.Token{Kind: records.BrowserToken, Gateway: string(s.Service.Gateway().UID), Account: grant.DID(), Name: handle}, sessionLife)
}

func (s *server) signOut(w http.ResponseWriter, r *http.Request) (any, error) {
	return usual(s.account, func(ctx context.Context, caller service.Caller, _ none) (none, error) {
		err := s.Service.SignOut(ctx, caller)
		if err == nil {
			http.SetCookie(w, samesite.Cookie(sessionCookie, "", -time.Second))
		}
		return none{}, err
	})(w, r)
}
