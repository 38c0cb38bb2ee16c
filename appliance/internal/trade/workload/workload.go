// Package workload issues and checks the tokens by which a guest proves which contract it belongs to.
package workload

import (
	"context"
	"crypto"
	"crypto/ecdsa"
	"crypto/rsa"
	"encoding/base64"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"strings"
	"time"

	"github.com/go-jose/go-jose/v4"
	"github.com/go-jose/go-jose/v4/jwt"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/components/atproto"
	"github.com/berth/berth/components/iroh"
)

const (
	issuerPath = "/v1/identity/oidc"
	keysPath   = "/.well-known/keys"
	lifetime   = 5 * time.Minute
)

// ErrToken marks a token that does not prove what it must.
var ErrToken = errors.New("the token is not the guest's")

type claims struct {
	jwt.Claims
	// OldSubject is where earlier requesters look for the subject.
	OldSubject string `json:"wid_sub,omitempty"`
	// Accept tells apart two contracts of the same parties with the same role. Only Berth sets it.
	Accept string `json:"accept,omitempty"`
}

// Issuer signs the tokens of one bidder's guests.
type Issuer struct {
	// URI is the tokens' iss.
	URI string

	public jose.JSONWebKey
	signer jose.Signer
}

// NewIssuer returns the issuer below a bidder's origin. The key is on P-256.
func NewIssuer(origin string, key *ecdsa.PrivateKey) (*Issuer, error) {
	// An issuer's name must outlast its guests, and a ticket's relay may change at any start.
	if ticket, err := iroh.ParseTicket(origin); err == nil {
		origin = iroh.Ticket{Key: ticket.Key}.Origin()
	}
	private := jose.JSONWebKey{Key: key, Algorithm: string(jose.ES256), Use: "sig"}
	thumbprint, err := private.Thumbprint(crypto.SHA256)
	if err != nil {
		return nil, fmt.Errorf("load the workload key: %w", err)
	}
	private.KeyID = base64.RawURLEncoding.EncodeToString(thumbprint)
	signer, err := jose.NewSigner(jose.SigningKey{Algorithm: jose.ES256, Key: private}, new(jose.SignerOptions).WithType("JWT"))
	if err != nil {
		return nil, fmt.Errorf("load the workload key: %w", err)
	}
	return &Issuer{URI: origin + issuerPath, public: private.Public(), signer: signer}, nil
}

// Issue returns a token that lasts five minutes.
func (i *Issuer) Issue(subject, audience, accept string, now time.Time) (string, error) {
	return jwt.Signed(i.signer).Claims(claims{OldSubject: subject, Accept: accept, Claims: jwt.Claims{
		Issuer: i.URI, Subject: subject, Audience: jwt.Audience{audience},
		IssuedAt: jwt.NewNumericDate(now), Expiry: jwt.NewNumericDate(now.Add(lifetime)),
	}}).Serialize()
}

// Publish serves what relying parties need, to anyone.
func (i *Issuer) Publish(server *atproto.Server) {
	server.Route("GET "+issuerPath+keysPath, http.StatusOK, func(*http.Request) (any, error) {
		return jose.JSONWebKeySet{Keys: []jose.JSONWebKey{i.public}}, nil
	})
	server.Route("GET "+issuerPath+"/.well-known/openid-configuration", http.StatusOK, func(*http.Request) (any, error) {
		return struct {
			Issuer     string   `json:"issuer"`
			Keys       string   `json:"jwks_uri"`
			Responses  []string `json:"response_types_supported"`
			Subjects   []string `json:"subject_types_supported"`
			Algorithms []string `json:"id_token_signing_alg_values_supported"`
		}{i.URI, i.URI + keysPath, []string{"id_token"}, []string{"public"}, []string{string(jose.ES256)}}, nil
	})
}

// KeySource returns an issuer's keys.
type KeySource func(ctx context.Context, issuer string) (jose.JSONWebKeySet, error)

// Verify returns nil if a token is the granted one. It asks the issuer for its keys only if the claims are right.
func Verify(ctx context.Context, keysOf KeySource, token string, grant api.Grant, accept string, now time.Time) error {
	parsed, err := jwt.ParseSigned(token, []jose.SignatureAlgorithm{jose.RS256, jose.PS256, jose.ES256})
	var got claims
	if err != nil || parsed.UnsafeClaimsWithoutVerification(&got) != nil {
		return fmt.Errorf("%w: it is not a JWT signed with RS256, PS256 or ES256", ErrToken)
	}
	switch {
	case got.Subject != grant.Subject && got.OldSubject != grant.Subject, got.Accept != "" && got.Accept != accept:
		return fmt.Errorf("%w: it is another workload's", ErrToken)
	case got.Expiry == nil || got.IssuedAt == nil:
		return fmt.Errorf("%w: it lacks exp or iat", ErrToken)
	}
	if err := got.ValidateWithLeeway(jwt.Expected{Issuer: grant.Issuer, AnyAudience: jwt.Audience{grant.Audience}, Time: now}, 30*time.Second); err != nil {
		return fmt.Errorf("%w: %w", ErrToken, err)
	}
	keys, err := keysOf(ctx, grant.Issuer)
	if err != nil {
		return fmt.Errorf("fetch the keys of %s: %w", grant.Issuer, err)
	}
	for _, key := range keys.Key(parsed.Headers[0].KeyID) {
		if public, ok := key.Key.(*rsa.PublicKey); (!ok || public.N.BitLen() >= 2048) && parsed.Claims(key, &got) == nil {
			return nil
		}
	}
	return fmt.Errorf("%w: no key of its issuer has signed it", ErrToken)
}

// FetchKeys asks an issuer for its keys.
func FetchKeys(ctx context.Context, client *http.Client, issuer string) (keys jose.JSONWebKeySet, err error) {
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, strings.TrimSuffix(issuer, "/")+keysPath, nil)
	if err != nil {
		return keys, err
	}
	response, err := client.Do(request)
	if err != nil {
		return keys, err
	}
	defer response.Body.Close()
	if response.StatusCode != http.StatusOK {
		return keys, errors.New(response.Status)
	}
	err = json.NewDecoder(response.Body).Decode(&keys)
	return keys, err
}
