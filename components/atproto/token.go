package atproto

import (
	"errors"
	"net/http"
	"slices"
	"strings"
	"time"

	"github.com/bluesky-social/indigo/atproto/auth"
	"github.com/bluesky-social/indigo/atproto/syntax"
	"github.com/golang-jwt/jwt/v5"

	"github.com/berth/berth/internal/refusal"
)

// MaxToken bounds a bearer token.
const MaxToken = 8192

// The slack that a service token's times get.
const (
	expirySlack = 5 * time.Second
	issueSlack  = 30 * time.Second
)

// Bearer returns a request's token, or "" if it has none of a bearable size.
func Bearer(r *http.Request) string {
	scheme, token, _ := strings.Cut(r.Header.Get("Authorization"), " ")
	if !strings.EqualFold(scheme, "Bearer") || len(token) > MaxToken {
		return ""
	}
	return token
}

// TokenRules say which service tokens a server takes.
type TokenRules struct {
	Audiences []string
	// MaxLifetime is without bound if it is zero.
	MaxLifetime time.Duration
	// AwaitWeb makes a did:web that cannot be read a passing fault, as a directory that is away always is.
	AwaitWeb bool
}

// Authenticate returns the DID that a request's service token proves. Its error is a refusal, unless the issuer's key could
// not be read. It never remembers a token's id: peers use one token for many calls.
func (n *Network) Authenticate(r *http.Request, method string, rules TokenRules) (string, error) {
	refuse := func(format string, args ...any) (string, error) {
		return "", refusal.Named(http.StatusUnauthorized, "Unauthorized", format, args...)
	}
	// indigo checks for one audience, with one slack for both times, so those are looked at first.
	var claims jwt.RegisteredClaims
	if _, _, err := jwt.NewParser().ParseUnverified(Bearer(r), &claims); err != nil {
		return refuse("send a service token as Authorization: Bearer")
	}
	ours := slices.IndexFunc(claims.Audience, func(audience string) bool { return slices.Contains(rules.Audiences, audience) })
	switch {
	case ours < 0:
		return refuse("the token is not for %s", rules.Audiences[0])
	case claims.ExpiresAt == nil || time.Since(claims.ExpiresAt.Time) > expirySlack:
		return refuse("the token has expired, or does not say when it does")
	case rules.MaxLifetime != 0 && outlasts(claims, rules.MaxLifetime):
		return refuse("the token lasts longer than %s: ask for a shorter one", rules.MaxLifetime)
	}
	// Nothing is proved yet, and a did:web names any host, such as our own PDS.
	ctx := r.Context()
	if strings.HasPrefix(claims.Issuer, "did:web:") {
		ctx = ForStranger(ctx)
	}
	resolve := func() (string, error) {
		_, err := n.Identity(ctx, claims.Issuer)
		web := rules.AwaitWeb && strings.HasPrefix(claims.Issuer, "did:web:") && !errors.Is(err, ErrNotPublic)
		if err == nil || HeldBack(err) != nil || !Settled(err) && (web || strings.HasPrefix(claims.Issuer, "did:plc:")) {
			return "", err
		}
		return refuse("the token's issuer cannot be resolved")
	}
	if _, err := syntax.ParseDID(claims.Issuer); err != nil {
		return refuse("the token's issuer is not a DID")
	}
	if _, err := resolve(); err != nil {
		return "", err
	}
	validator := auth.ServiceAuthValidator{Audience: claims.Audience[ours], Dir: n.directory, TimestampLeeway: issueSlack}
	caller, err := validator.Validate(ctx, Bearer(r), new(syntax.NSID(method)))
	if err == nil {
		return caller.String(), nil
	}
	// After a wrong signature the validator looks for a newer key, and that may be what failed.
	if _, err := resolve(); err != nil {
		return "", err
	}
	return refuse("the token is not its issuer's, or not valid now for %s", method)
}

func outlasts(claims jwt.RegisteredClaims, lifetime time.Duration) bool {
	return time.Until(claims.ExpiresAt.Time) > lifetime+issueSlack || claims.IssuedAt != nil && claims.ExpiresAt.Sub(claims.IssuedAt.Time) > lifetime+expirySlack
}
