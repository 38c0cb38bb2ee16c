//go:build linux

package apiproxy

import (
	"cmp"
	"context"
	"crypto/tls"
	"crypto/x509"
	"encoding/base64"
	"net"
	"net/http"
	"slices"
	"strings"
	"sync"
	"time"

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
	errVault   = unauthorized("the vault takes only a kubeconfig's certificate: `berth cluster vault` writes one")
	errDrained = unavailable("the cluster is going down")
)

// A caller is who sent a request. One with a token has no user: the apiserver finds that out.
type caller struct {
	user   string
	groups []string
	// serial is set for a kubeconfig, which needs a record.
	serial string
	valid  *x509.Certificate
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

func (p *Proxy) identify(r *http.Request, now time.Time) (caller, error) {
	err := unauthorized("this cluster needs a kubeconfig or a ServiceAccount token")
	// An HTTP/2 request that gives its scheme as http has no TLS state.
	if r.TLS != nil && len(r.TLS.PeerCertificates) > 0 {
		from := r.Context().Value(peerKey{}).(*peer)
		from.once.Do(func() { from.caller, from.err = p.certified(r.TLS.PeerCertificates[0], from.node) })
		if err = from.err; err == nil && (now.Before(from.caller.valid.NotBefore) || now.After(from.caller.valid.NotAfter)) {
			err = errExpired
		}
		if err == nil {
			return from.caller, nil
		}
	}
	token := bearerToken(r.Header)
	switch {
	case token == "":
		return caller{}, err
	case !p.identity.SignedToken(token, now):
		return caller{}, unauthorized("this token has expired, or is not this cluster's")
	}
	return caller{}, nil
}

func (p *Proxy) certified(cert *x509.Certificate, node string) (caller, error) {
	signedBy := func(ca *pki.Pair) bool {
		// The dates are checked with each request.
		_, err := cert.Verify(x509.VerifyOptions{Roots: ca.Pool(), CurrentTime: cert.NotAfter, KeyUsages: []x509.ExtKeyUsage{x509.ExtKeyUsageClientAuth}})
		return err == nil
	}
	who := caller{user: cert.Subject.CommonName, groups: cert.Subject.Organization, valid: cert}
	switch {
	case signedBy(p.identity.UserCA):
		who.serial = pki.Serial(cert)
	case !signedBy(p.identity.ClientCA) || who.user == "":
		return caller{}, unauthorized("this certificate is not one of this cluster's clients")
	case node != "" && who.user == kube.NodeUserPrefix+node:
	case strings.HasPrefix(strings.TrimSpace(who.user), kube.NodeUserPrefix) || slices.Contains(who.groups, kube.NodesGroup):
		return caller{}, unauthorized("no node of that name has joined this cluster over this link")
	}
	return who, nil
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
