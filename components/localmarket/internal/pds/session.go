//go:build linux

package pds

import (
	"context"
	"crypto/subtle"
	"errors"
	"net/http"
	"strings"
	"time"

	"github.com/bluesky-social/indigo/atproto/auth"
	"github.com/bluesky-social/indigo/atproto/syntax"
	"github.com/golang-jwt/jwt/v5"

	"github.com/berth/berth/components/atproto/xrpc"
	"github.com/berth/berth/components/localmarket/internal/repos"
	"github.com/berth/berth/internal/refusal"
)

// Each kind of token has a key of its own.
const (
	accessScope     = "access"
	refreshScope    = "refresh"
	accessLifetime  = 2 * time.Hour
	refreshLifetime = 90 * 24 * time.Hour
)

type session struct {
	DID     syntax.DID    `json:"did"`
	Handle  syntax.Handle `json:"handle"`
	Active  bool          `json:"active"`
	Access  string        `json:"accessJwt,omitempty"`
	Refresh string        `json:"refreshJwt,omitempty"`
}

func describe(account repos.Account) session {
	return session{DID: account.DID, Handle: account.Handle, Active: true}
}

// Login is an account that has proved itself.
type Login struct {
	repos.Account
	// Invitation is the id of the one whose password was used, or is empty for the account's own.
	Invitation string
}

// LogIn checks a password. Each has 128 random bits, so the limits on attempts only spare the database.
func (s *Server) LogIn(ctx context.Context, identifier, password string) (Login, error) {
	wrong := refusal.Named(http.StatusUnauthorized, "AuthenticationRequired", "the identifier or the password is wrong")
	id, err := syntax.ParseAtIdentifier(identifier)
	if err != nil {
		return Login{}, wrong
	}
	account, err := s.Store.Find(ctx, s.Name, id)
	if repos.Missing(err) {
		return Login{}, wrong
	} else if err != nil {
		return Login{}, err
	}
	for _, invitation := range []string{"", s.Invitations.get(account.Handle).ID} {
		if subtle.ConstantTimeCompare([]byte(password), []byte(s.password(account.Handle, invitation))) == 1 {
			return Login{account, invitation}, nil
		}
	}
	return Login{}, wrong
}

func (s *Server) createSession(r *http.Request) (any, error) {
	input, err := xrpc.Input[struct{ Identifier, Password string }](r)
	if err != nil {
		return nil, err
	}
	return s.newSession(s.LogIn(r.Context(), input.Identifier, input.Password))
}

func (s *Server) refreshSession(r *http.Request) (any, error) {
	return s.newSession(s.authenticate(r, refreshScope))
}

// newSession takes the result of a login.
func (s *Server) newSession(login Login, err error) (session, error) {
	if err != nil {
		return session{}, err
	}
	sign := func(scope string, lifetime time.Duration) (string, error) {
		claims := jwt.RegisteredClaims{Subject: login.DID.String(), ID: login.Invitation, ExpiresAt: jwt.NewNumericDate(time.Now().Add(lifetime))}
		return jwt.NewWithClaims(jwt.SigningMethodHS256, claims).SignedString(s.derive(scope, ""))
	}
	answer := describe(login.Account)
	var errAccess, errRefresh error
	answer.Access, errAccess = sign(accessScope, accessLifetime)
	answer.Refresh, errRefresh = sign(refreshScope, refreshLifetime)
	return answer, errors.Join(errAccess, errRefresh)
}

// authenticate returns the login whose token the request carries.
func (s *Server) authenticate(r *http.Request, scope string) (Login, error) {
	token, ok := strings.CutPrefix(r.Header.Get("Authorization"), "Bearer ")
	if !ok {
		return Login{}, refusal.Named(http.StatusUnauthorized, "AuthMissing", "this method needs a session's token")
	}
	var claims jwt.RegisteredClaims
	_, err := jwt.ParseWithClaims(token, &claims, func(*jwt.Token) (any, error) { return s.derive(scope, ""), nil },
		jwt.WithValidMethods([]string{jwt.SigningMethodHS256.Name}), jwt.WithExpirationRequired())
	if errors.Is(err, jwt.ErrTokenExpired) {
		return Login{}, xrpc.Refuse("ExpiredToken", "the token has expired")
	} else if err != nil {
		return Login{}, xrpc.Refuse("InvalidToken", "this is no %s token of this server", scope)
	}
	account, err := s.Store.Find(r.Context(), s.Name, syntax.DID(claims.Subject).AtIdentifier())
	if err == nil && claims.ID != "" && !s.Invitations.Current(account.Handle, claims.ID) {
		err = xrpc.Refuse("InvalidToken", "the session's invitation was replaced or withdrawn")
	}
	return Login{account, claims.ID}, err
}

// A method answers a request that concerns one account.
type method func(*http.Request, repos.Account) (any, error)

// as runs a method for the account whose access token the request carries.
func (s *Server) as(answer method) func(*http.Request) (any, error) {
	return func(r *http.Request) (any, error) {
		login, err := s.authenticate(r, accessScope)
		if err != nil {
			return nil, err
		}
		return answer(r, login.Account)
	}
}

func (s *Server) getServiceAuth(r *http.Request, account repos.Account) (any, error) {
	audience := r.URL.Query().Get("aud")
	did, _, _ := strings.Cut(audience, "#")
	if _, err := syntax.ParseDID(did); err != nil || len(audience) > 2048 {
		return nil, xrpc.Invalid("aud must be a DID, with or without a fragment")
	}
	// A token that is good for every method lives only a minute.
	var only *syntax.NSID
	longest := int64(60)
	if r.URL.Query().Get("lxm") != "" {
		nsid, err := xrpc.Param(r, "lxm", syntax.ParseNSID)
		if err != nil {
			return nil, err
		}
		only, longest = &nsid, 3600
	}
	now := time.Now().Unix()
	end, err := xrpc.Number(r, "exp", now+60, now, now+longest)
	if err != nil {
		return nil, xrpc.Refuse("BadExpiration", "%v", err)
	}
	key, err := s.key("signing", account.Handle)
	if err != nil {
		return nil, err
	}
	token, err := auth.SignServiceAuth(account.DID, audience, time.Duration(end-now)*time.Second, only, key)
	return map[string]string{"token": token}, err
}
