//go:build linux

package apiproxy

import (
	"cmp"
	"crypto/sha256"
	"crypto/x509"
	"encoding/base64"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"

	"github.com/go-jose/go-jose/v4"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/appliance/internal/oidc"
	"github.com/berth/berth/components/kube"
)

// The paths of the documents by which others verify a cluster's ServiceAccount tokens.
const (
	discoveryPath = "/.well-known/openid-configuration"
	keysPath      = "/openid/v1/jwks"
)

// Trust says whom a cluster trusts besides its own authorities, and who may trust it.
type Trust struct {
	OIDC *api.OIDC
	// PublishedAt is where its discovery documents are served to anyone, if they are. Issuer is its tokens', if that is another URL.
	Issuer, PublishedAt string
}

// IssuerURL returns where a cluster's discovery documents can be published. On the shared port that is a name with a public certificate.
func (e *Endpoints) IssuerURL(label string, port int) string {
	if e.Shared != nil {
		return e.Shared.Origin(issuerLabel(label))
	}
	return e.URL(label, port)
}

func issuerLabel(label string) string { return "oidc-issuer-" + label }

// Trust can be repeated. Only the endpoint's owner may call it.
func (e *Endpoint) Trust(trust Trust) error {
	return errors.Join(e.trustProvider(trust.OIDC), e.publish(trust))
}

func (e *Endpoint) trustProvider(settings *api.OIDC) (err error) {
	p := e.Proxy
	if now := p.provider.Load(); now == nil && settings == nil || now != nil && settings != nil && now.Settings == *settings {
		return nil
	}
	var next *oidc.Provider
	if settings != nil {
		next, err = oidc.New(*settings)
	}
	p.provider.Store(next)
	p.abort(unauthorized("the cluster's OIDC provider has changed: sign in again"), func(r *request) bool { return r.caller.signedIn })
	return err
}

func (e *Endpoint) publish(trust Trust) (err error) {
	listening := e.Listening()
	if trust.PublishedAt == "" || listening == nil {
		e.unpublish()
		return nil
	}
	e.Proxy.documents.Store(documentsOf(listening.Identity, cmp.Or(trust.Issuer, trust.PublishedAt), trust.PublishedAt))
	if e.all.Shared == nil || e.removeIssuer != nil {
		return nil
	}
	e.removeIssuer, err = e.all.Shared.Publish(issuerLabel(e.Proxy.options.Label), listening.Identity.Instance, e.Proxy.options.Account,
		http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			if !e.Proxy.serveDocument(w, r) {
				http.NotFound(w, r)
			}
		}))
	if err != nil {
		return fmt.Errorf("publish the issuer's documents: %w", err)
	}
	return nil
}

func (e *Endpoint) unpublish() {
	if e.Proxy.documents.Store(nil); e.removeIssuer != nil {
		e.removeIssuer()
		e.removeIssuer = nil
	}
}

// documentsOf writes them by their paths, so that they are there while the cluster sleeps.
func documentsOf(identity *kube.Identity, issuer, publishedAt string) *map[string][]byte {
	key := &identity.ServiceAccount.Key.PublicKey
	der, _ := x509.MarshalPKIXPublicKey(key) // it fails only for an unknown curve
	// This is the id that Kubernetes puts into each token.
	id := sha256.Sum256(der)
	keys, _ := json.Marshal(jose.JSONWebKeySet{Keys: []jose.JSONWebKey{{Key: key, KeyID: base64.RawURLEncoding.EncodeToString(id[:]), Algorithm: string(jose.ES256), Use: "sig"}}})
	return &map[string][]byte{keysPath: keys, discoveryPath: fmt.Appendf(nil,
		`{"issuer":%q,"jwks_uri":%q,"response_types_supported":["id_token"],"subject_types_supported":["public"],"id_token_signing_alg_values_supported":["ES256"]}`,
		issuer, publishedAt+keysPath)}
}

// serveDocument reports whether the request was for one that is published.
func (p *Proxy) serveDocument(w http.ResponseWriter, r *http.Request) bool {
	documents := p.documents.Load()
	if documents == nil || (*documents)[r.URL.Path] == nil || r.Method != http.MethodGet && r.Method != http.MethodHead {
		return false
	}
	w.Header().Set("Content-Type", "application/json")
	w.Header().Set("Cache-Control", "public, max-age=3600")
	_, _ = w.Write((*documents)[r.URL.Path]) // the client may have gone
	return true
}
