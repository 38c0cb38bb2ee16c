//go:build linux

package pds

import (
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

// createSession needs no limit on attempts, since a password has 128 random bits.
func (s *Server) createSession(r *http.Request) (any, error) {
	input, err := xrpc.Input[struct{ Identifier, Password string }](r)
	if err != nil {
		return nil, err
	}
	wrong := refusal.Named(http.StatusUnauthorized, "AuthenticationRequired", "the identifier or the password is wrong")
	id, err := syntax.ParseAtIdentifier(input.Identifier)
	if err != nil {
		return nil, wrong
	}
	account, err := s.Store.Find(r.Context(), s.Name, id)
	if err != nil && !repos.Missing(err) {
		return nil, err
	}
	if err != nil || subtle.ConstantTimeCompare([]byte(input.Password), []byte(s.Password(account.Handle))) != 1 {
		return nil, wrong
	}
	return s.newSession(account)
}

func (s *Server) newSession(account repos.Account) (session, error) {
	sign := func(scope string, lifetime time.Duration) (string, error) {
		claims := jwt.RegisteredClaims{Subject: account.DID.String(), ExpiresAt: jwt.NewNumericDate(time.Now().Add(lifetime))}
		return jwt.NewWithClaims(jwt.SigningMethodHS256, claims).SignedString(s.derive(scope, ""))
	}
	answer := describe(account)
	var errAccess, errRefresh error
	answer.Access, errAccess = sign(accessScope, accessLifetime)
	answer.Refresh, errRefresh = sign(refreshScope, refreshLifetime)
	return answer, errors.Join(errAccess, errRefresh)
}

// A method answers a request that concerns one account.
type method func(*http.Request, repos.Account) (any, error)

// as runs a method for the account whose token the request carries.
func (s *Server) as(scope string, answer method) func(*http.Request) (any, error) {
	return func(r *http.Request) (any, error) {
		token, ok := strings.CutPrefix(r.Header.Get("Authorization"), "Bearer ")
		if !ok {
			return nil, refusal.Named(http.StatusUnauthorized, "AuthMissing", "this method needs a session's token")
		}
		var claims jwt.RegisteredClaims
		_, err := jwt.ParseWithClaims(token, &claims, func(*jwt.Token) (any, error) { return s.derive(scope, ""), nil },
			jwt.WithValidMethods([]string{jwt.SigningMethodHS256.Name}), jwt.WithExpirationRequired())
		if errors.Is(err, jwt.ErrTokenExpired) {
			return nil, xrpc.Refuse("ExpiredToken", "the token has expired")
		} else if err != nil {
			return nil, xrpc.Refuse("InvalidToken", "this is no %s token of this server", scope)
		}
		account, err := s.Store.Find(r.Context(), s.Name, syntax.DID(claims.Subject).AtIdentifier())
		if err != nil {
			return nil, err
		}
		return answer(r, account)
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
