//go:build linux

package apiproxy

import (
	"cmp"
	"context"
	"crypto/tls"
	"crypto/x509"
	"encoding/base64"
	"errors"
	"net"
	"net/http"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/berth/berth/appliance/internal/oidc"
	"github.com/berth/berth/components/kube"
	"github.com/berth/berth/components/pki"
	"github.com/berth/berth/internal/refusal"
)

func unauthorized(message string) error {
	return &refusal.Error{Status: http.StatusUnauthorized, Message: message}
}

func unavailable(message string) error {
	return &refusal.Error{Status: http.StatusServiceUnavailable, Message: message}
}

var (
	errRevoked = unauthorized("this kubeconfig was revoked: get a new one")
	errExpired = unauthorized("this certificate has expired, or is not valid yet: get a new kubeconfig")
	errDenied  = unauthorized("this cluster's owner was revoked")
	errDrained = unavailable("the cluster is going down")
)

// A caller is who sent a request. One with a ServiceAccount's token has no user: the apiserver finds that out.
type caller struct {
	user   string
	groups []string
	token  string
	// serial is set for a certificate that needs a record.
	serial string
	// kubeconfig is true of a certificate that Berth has issued to a person, and signedIn of the OIDC provider's token.
	kubeconfig, signedIn bool
	// from and until bound the credential's life, if the proxy has to hold it to that.
	from, until time.Time
}

// A peer remembers what a connection's certificate says, since checking a signature costs more than the rest of a request.
type peer struct {
	// node is set if the connection came over that node's link.
	node   string
	once   sync.Once
	caller caller
	err    error
}

type peerKey struct{}

func withPeer(ctx context.Context, conn net.Conn) context.Context {
	p := new(peer)
	if linked, ok := conn.(*tls.Conn).NetConn().(*nodeConn); ok {
		p.node = linked.node
	}
	return context.WithValue(ctx, peerKey{}, p)
}

func peerOf(r *http.Request) *peer { return r.Context().Value(peerKey{}).(*peer) }

func (p *Proxy) identify(w http.ResponseWriter, r *http.Request, now time.Time) (caller, error) {
	err := unauthorized("this cluster needs a kubeconfig or a ServiceAccount token")
	// An HTTP/2 request that gives its scheme as http has no TLS state.
	if r.TLS != nil && len(r.TLS.PeerCertificates) > 0 {
		from, cert := peerOf(r), r.TLS.PeerCertificates[0]
		from.once.Do(func() { from.caller, from.err = p.certified(cert, from.node) })
		if err = from.err; err == nil && (now.Before(from.caller.from) || now.After(from.caller.until)) {
			err = errExpired
		}
		if err == nil {
			return from.caller, p.recordIfNew(r.Context(), from.caller, cert)
		}
	}
	token := bearerToken(r.Header)
	if p.forVault(r) {
		token = cmp.Or(vaultToken(w, r), token)
	}
	switch provider := p.provider.Load(); {
	case token == "":
		return caller{}, err
	case p.identity.SignedToken(token, now):
		return caller{token: token}, nil
	case provider != nil && provider.Named(token):
		return signIn(r.Context(), provider, token)
	}
	return caller{}, unauthorized("this token has expired, or is not this cluster's")
}

func signIn(ctx context.Context, provider *oidc.Provider, token string) (caller, error) {
	// Anyone can get here, and the causes may name addresses behind the proxy.
	switch person, err := provider.Verify(ctx, token); {
	case errors.Is(err, oidc.ErrUnreachable):
		return caller{}, unavailable(oidc.ErrUnreachable.Error() + ": try again, or use a kubeconfig")
	case err != nil:
		return caller{}, unauthorized("this token has expired, is for another client, lacks a verified name, or has a key that the provider does not give: sign in again")
	default:
		return caller{user: person.User, groups: person.Groups, signedIn: true, until: person.Until}, nil
	}
}

func (p *Proxy) certified(cert *x509.Certificate, node string) (caller, error) {
	signedBy := func(ca *pki.Pair) bool {
		// The dates are checked with each request.
		_, err := cert.Verify(x509.VerifyOptions{Roots: ca.Pool(), CurrentTime: cert.NotAfter, KeyUsages: []x509.ExtKeyUsage{x509.ExtKeyUsageClientAuth}})
		return err == nil
	}
	who := caller{user: cert.Subject.CommonName, groups: cert.Subject.Organization, from: cert.NotBefore, until: cert.NotAfter}
	switch {
	case signedBy(p.identity.UserCA):
		who.serial, who.kubeconfig = pki.Serial(cert), true
	// Only the daemon gets a client's certificate from the authority of the servers.
	case signedBy(p.identity.ServerCA) && who.user != "":
	case !signedBy(p.identity.ClientCA) || who.user == "":
		return caller{}, unauthorized("this certificate is not one of this cluster's clients")
	case node != "" && who.user == kube.NodeUserPrefix+node:
	case strings.HasPrefix(strings.TrimSpace(who.user), kube.NodeUserPrefix) || slices.Contains(who.groups, kube.NodesGroup):
		return caller{}, unauthorized("no node of that name has joined this cluster over this link")
	case p.options.Record != nil:
		who.serial = pki.Serial(cert)
	}
	return who, nil
}

// recordIfNew gives a certificate from a CSR its record at its first use, if it has none by then.
func (p *Proxy) recordIfNew(ctx context.Context, who caller, cert *x509.Certificate) error {
	if who.serial == "" || who.kubeconfig {
		return nil
	}
	p.mu.Lock()
	known := p.serials[who.serial]
	p.mu.Unlock()
	if known {
		return nil
	} else if !p.lookups.Allow() {
		return &refusal.Error{Status: http.StatusTooManyRequests, Message: "too many certificates are being looked up: try again"}
	}
	return p.options.Record(ctx, cert)
}

// bearerToken also looks where a browser's WebSocket has to put it.
func bearerToken(header http.Header) string {
	if scheme, token, _ := strings.Cut(header.Get("Authorization"), " "); strings.EqualFold(scheme, "bearer") {
		return strings.TrimSpace(token)
	}
	for protocol := range strings.SplitSeq(strings.Join(header.Values("Sec-WebSocket-Protocol"), ","), ",") {
		if encoded, ok := strings.CutPrefix(strings.TrimSpace(protocol), "base64url.bearer.authorization.k8s.io."); ok {
			token, _ := base64.RawURLEncoding.DecodeString(encoded) // a broken one fails its signature check
			return string(token)
		}
	}
	return ""
}

func asRefusal(err error) *refusal.Error {
	// Any other error would name addresses behind the proxy.
	return cmp.Or(refusal.As(err), &refusal.Error{Status: http.StatusServiceUnavailable, Message: "the cluster's apiserver did not answer: try again"})
}
