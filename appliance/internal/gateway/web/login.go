//go:build linux

package web

import (
	"cmp"
	"context"
	"crypto/rand"
	"crypto/subtle"
	"net/http"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	"github.com/berth/berth/appliance/internal/gateway/service"
	"github.com/berth/berth/appliance/internal/records"
	"github.com/berth/berth/appliance/internal/tenant"
	"github.com/berth/berth/components/atproto/xrpc"
	"github.com/berth/berth/internal/refusal"
)

const loginLife = 30 * 24 * time.Hour

// A login is a command line that waits, under a loginKey, until its user confirms its code in a browser.
type login struct {
	did, secret string
	// session is the browser's that confirmed it.
	session atomic.Pointer[records.Token]
}

type loginKey string

func (s *server) mountLogin() {
	s.route("POST /login", s.startLogin)
	s.route("POST /api/logins", usual(s.browser, s.confirmLogin))
	s.route("POST /login/result", usual(func(*http.Request) (service.Caller, error) { return service.Caller{}, nil }, s.collectLogin))
	s.route("DELETE /login", usual(s.account, func(ctx context.Context, caller service.Caller, _ none) (none, error) {
		return none{}, s.Service.Records.DropToken(ctx, caller.Token)
	}))
}

func (s *server) startLogin(_ http.ResponseWriter, r *http.Request) (any, error) {
	handle, err := s.named(r)
	if err != nil {
		return nil, err
	}
	found, err := s.Service.Network.Identity(r.Context(), handle)
	if err != nil {
		return nil, xrpc.Invalid("the account %s was not found: check the handle, or try again", handle)
	}
	letters, waiting := rand.Text(), &login{did: found.DID.String(), secret: rand.Text()}
	code := letters[:4] + "-" + letters[4:8]
	s.pending.Add(loginKey(code), waiting, signInLife)
	// The code is not in the link. Having to type it keeps a user from confirming someone else's login with one click.
	return tenant.Login{URL: s.Origin + "/#/login/" + handle, Code: code, Secret: waiting.secret}, nil
}

func (s *server) findLogin(code string) *login {
	found, _ := s.pending.Get(loginKey(code))
	waiting, _ := found.(*login)
	return waiting
}

func noLogin() error {
	return refusal.Named(http.StatusNotFound, "LoginNotFound", "this account has no pending login with that code: check it, or run `berth login` again")
}

func (s *server) confirmLogin(_ context.Context, caller service.Caller, in tenant.Login) (none, error) {
	letters := strings.ToUpper(strings.NewReplacer("-", "", " ", "", "0", "O", "1", "I").Replace(in.Code))
	if len(letters) != 8 {
		return none{}, noLogin()
	}
	waiting := s.findLogin(letters[:4] + "-" + letters[4:])
	if waiting == nil || waiting.did != caller.DID {
		return none{}, noLogin()
	}
	waiting.session.Store(&caller.Token)
	return none{}, nil
}

func (s *server) collectLogin(ctx context.Context, _ service.Caller, in tenant.Login) (tenant.LoginResult, error) {
	waiting := s.findLogin(in.Code)
	if waiting == nil || subtle.ConstantTimeCompare([]byte(waiting.secret), []byte(in.Secret)) != 1 {
		return tenant.LoginResult{}, noLogin()
	}
	session := waiting.session.Swap(nil)
	if session == nil {
		return tenant.LoginResult{}, nil
	}
	s.pending.Remove(loginKey(in.Code))
	minted := records.Token{Kind: records.LoginToken, Account: session.Account, Name: session.Name}
	token, err := s.Service.Mint(ctx, &minted, loginLife)
	if err != nil {
		return tenant.LoginResult{}, err
	}
	// A sign-out ends the logins that its session confirmed. One that comes after this look finds the token.
	sessions, err := s.Service.Records.Tokens(ctx, session.Kind, session.Gateway, session.Account)
	if !slices.ContainsFunc(sessions, func(t records.Token) bool { return t.ID == session.ID }) {
		return tenant.LoginResult{}, cmp.Or(s.Service.Records.DropToken(ctx, minted), err, noLogin())
	}
	return tenant.LoginResult{Token: token, DID: session.Account}, nil
}
