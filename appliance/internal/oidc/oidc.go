// Package oidc checks the tokens of the OpenID Connect provider that a cluster trusts.
package oidc

import (
	"cmp"
	"context"
	"crypto/tls"
	"crypto/x509"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"net/url"
	"strings"
	"sync"
	"time"
	"unicode"

	"github.com/coreos/go-oidc/v3/oidc"
	"github.com/go-jose/go-jose/v4"
	"github.com/go-jose/go-jose/v4/jwt"
	"golang.org/x/time/rate"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/internal/bounded"
)

const (
	// Prefix starts each user's and group's name, so that no provider can name one of Kubernetes' or Berth's.
	Prefix     = "oidc:"
	askTimeout = 8 * time.Second
	maxAnswer  = 1 << 20
)

// ErrUnreachable marks a provider that cannot be asked for its keys.
var ErrUnreachable = errors.New("the cluster's OIDC provider cannot be reached")

// Provider dials nothing until a token names it. It is safe for concurrent use.
type Provider struct {
	Settings api.OIDC

	client   *http.Client
	mu       sync.Mutex
	verifier *oidc.IDTokenVerifier
}

// New returns an error for settings that cannot work.
func New(settings api.OIDC) (*Provider, error) {
	if u, err := url.Parse(settings.Issuer); err != nil || u.Scheme != "https" || u.Host == "" || u.User != nil || strings.ContainsAny(settings.Issuer, "?#") {
		return nil, fmt.Errorf("the OIDC issuer %.100q is not an https URL without a query: write it like https://login.example.org", settings.Issuer)
	}
	transport := &http.Transport{Proxy: http.ProxyFromEnvironment, DisableKeepAlives: true}
	if settings.CA != "" {
		transport.TLSClientConfig = &tls.Config{RootCAs: x509.NewCertPool()}
		if !transport.TLSClientConfig.RootCAs.AppendCertsFromPEM([]byte(settings.CA)) {
			return nil, errors.New("the OIDC provider's CA is not a certificate in PEM")
		}
	}
	limited := paced{bounded.Transport{RoundTripper: transport, Max: maxAnswer}, rate.NewLimiter(1, 8)}
	return &Provider{Settings: settings, client: &http.Client{Transport: limited, Timeout: askTimeout}}, nil
}

// paced keeps strangers' tokens, each of which may name an unknown key, from flooding the provider.
type paced struct {
	http.RoundTripper
	limiter *rate.Limiter
}

func (p paced) RoundTrip(r *http.Request) (*http.Response, error) {
	if r.URL.Scheme != "https" {
		return nil, errors.New("its keys must be served by https")
	} else if !p.limiter.Allow() {
		return nil, errors.New("it has been asked too often")
	}
	return p.RoundTripper.RoundTrip(r)
}

// Discover returns nil once the provider has said where its keys are.
func (p *Provider) Discover(ctx context.Context) error {
	_, err := p.discover(ctx)
	return err
}

func (p *Provider) discover(ctx context.Context) (*oidc.IDTokenVerifier, error) {
	p.mu.Lock()
	verifier := p.verifier
	p.mu.Unlock()
	if verifier != nil {
		return verifier, nil
	}
	found, err := oidc.NewProvider(oidc.ClientContext(ctx, p.client), p.Settings.Issuer)
	if err != nil {
		return nil, fmt.Errorf("%w: %.300v", ErrUnreachable, err) //nolint:errorlint // the provider chooses that text, so it is cut short
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	p.verifier = found.Verifier(&oidc.Config{ClientID: p.Settings.ClientID})
	return p.verifier, nil
}

// Named reports whether a token claims to be the provider's. It checks nothing else.
func (p *Provider) Named(token string) bool {
	parsed, err := jwt.ParseSigned(token, []jose.SignatureAlgorithm{
		jose.RS256, jose.RS384, jose.RS512, jose.ES256, jose.ES384, jose.ES512, jose.PS256, jose.PS384, jose.PS512, jose.EdDSA,
	})
	var claims jwt.Claims
	return err == nil && parsed.UnsafeClaimsWithoutVerification(&claims) == nil && claims.Issuer == p.Settings.Issuer
}

// Person is whom a token stands for.
type Person struct {
	User   string
	Groups []string
	Until  time.Time
}

// Verify checks an ID token.
func (p *Provider) Verify(ctx context.Context, token string) (Person, error) {
	verifier, err := p.discover(ctx)
	if err != nil {
		return Person{}, err
	}
	verified, err := verifier.Verify(ctx, token)
	if err != nil {
		return Person{}, err
	}
	var claims map[string]json.RawMessage
	if err := verified.Claims(&claims); err != nil {
		return Person{}, err
	}
	return personOf(p.Settings, claims, verified.Expiry)
}

func personOf(settings api.OIDC, claims map[string]json.RawMessage, until time.Time) (Person, error) {
	var name string
	claim := cmp.Or(settings.UsernameClaim, "sub")
	if json.Unmarshal(claims[claim], &name) != nil || !plain(name) {
		return Person{}, fmt.Errorf("it has no claim %s that can name a user", claim)
	}
	if verified, says := claims["email_verified"]; claim == "email" && says && string(verified) != "true" {
		return Person{}, errors.New("its email address is not verified")
	}
	// An audience is one string or a list, as this claim is.
	var groups jwt.Audience
	if text := claims[cmp.Or(settings.GroupsClaim, "groups")]; text != nil && string(text) != "null" && json.Unmarshal(text, &groups) != nil {
		return Person{}, errors.New("its groups are neither a string nor a list of strings")
	}
	person := Person{User: Prefix + name, Until: until}
	for _, group := range groups {
		if plain(group) {
			person.Groups = append(person.Groups, Prefix+group)
		}
	}
	return person, nil
}

// plain reports whether a name stays the same in a header.
func plain(name string) bool {
	return name != "" && strings.TrimSpace(name) == name && !strings.ContainsFunc(name, unicode.IsControl)
}
