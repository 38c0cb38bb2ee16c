package atproto

import (
	"cmp"
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"net"
	"net/http"
	"net/url"
	"strings"
	"syscall"
	"time"

	"github.com/bluesky-social/indigo/util/ssrf"

	"github.com/berth/berth/internal/tcpmss"
)

const (
	callTimeout  = 15 * time.Second
	maxRedirects = 10
)

// ErrNotPublic reports an address that a stranger named and that is not dialled.
var ErrNotPublic = errors.New("it is neither a public address nor one of the configured market")

// A dialer reaches what the operator configured wherever that is, and all else at public addresses alone.
type dialer struct {
	hosts      map[string]string
	configured map[string]bool
}

func newDialer(access Access) (dialer, error) {
	d := dialer{hosts: map[string]string{}, configured: map[string]bool{}}
	for name, address := range access.Hosts {
		if _, _, err := net.SplitHostPort(address); err != nil {
			return d, fmt.Errorf("the host table maps %s to %q: write an address with a port", name, address)
		}
		d.hosts[strings.ToLower(name)] = address
	}
	for _, origin := range append([]string{access.PLCURL}, access.Origins...) {
		if origin == "" {
			continue
		}
		u, err := ParseOrigin(origin)
		if err != nil {
			return d, err
		}
		port := cmp.Or(u.Port(), map[string]string{"http": "80", "https": "443"}[u.Scheme])
		d.configured[net.JoinHostPort(strings.ToLower(u.Hostname()), port)] = true
	}
	return d, nil
}

// ParseOrigin reads an http or https URL without user information.
func ParseOrigin(origin string) (*url.URL, error) {
	u, err := url.Parse(origin)
	if err != nil || u.Scheme != "https" && u.Scheme != "http" || u.Hostname() == "" || u.User != nil || u.RawQuery != "" || u.Fragment != "" {
		return nil, errors.New("expected an origin like https://pds.example.org, with no user, query or fragment")
	}
	return u, nil
}

// route returns where a host and port are served, and whether the operator has said so.
func (d dialer) route(address string) (target string, known bool) {
	address = strings.ToLower(address)
	if target, ok := d.hosts[address]; ok {
		return target, true
	}
	name, _, _ := net.SplitHostPort(address)
	for more := true; more; _, name, more = strings.Cut(name, ".") {
		if target, ok := d.hosts[name]; ok {
			return target, true
		}
	}
	return address, d.configured[address]
}

// dial checks the address after the name is resolved, and so also after a redirect or a changed DNS answer.
func (d dialer) dial(ctx context.Context, network, address string) (net.Conn, error) {
	plain := net.Dialer{Timeout: callTimeout, Control: tcpmss.Control}
	target, known := d.route(address)
	if !known {
		plain.Control = func(network, resolved string, conn syscall.RawConn) error {
			if host, _, _ := net.SplitHostPort(resolved); !ssrf.IsPublicIPAddress(net.ParseIP(host)) {
				return ErrNotPublic
			}
			return tcpmss.Control(network, resolved, conn)
		}
	}
	return plain.DialContext(ctx, network, target)
}

// checkRedirect keeps a stranger's server from starting a dumbpipe, which only a peer's listed endpoint may do.
func checkRedirect(next *http.Request, before []*http.Request) error {
	if len(before) >= maxRedirects || next.URL.Scheme != "https" && next.URL.Scheme != "http" {
		return fmt.Errorf("only %d redirects are followed, and only to http and https", maxRedirects)
	}
	return nil
}

func newTransport(access Access) (*http.Transport, error) {
	d, err := newDialer(access)
	if err != nil {
		return nil, err
	}
	secure := &tls.Config{MinVersion: tls.VersionTLS12}
	if access.CABundle != "" {
		if secure.RootCAs, err = x509.SystemCertPool(); err != nil {
			return nil, fmt.Errorf("read the system's certificates: %w", err)
		}
		if !secure.RootCAs.AppendCertsFromPEM([]byte(access.CABundle)) {
			return nil, errors.New("the CA bundle holds no certificate in PEM")
		}
	}
	return &http.Transport{
		DialContext: d.dial, TLSClientConfig: secure, MaxResponseHeaderBytes: 64 << 10,
		MaxIdleConns: 64, MaxIdleConnsPerHost: 8, IdleConnTimeout: 90 * time.Second,
	}, nil
}

// CallThrough sends the requests for a URL scheme through another transport. It must come before the first request.
func (n *Network) CallThrough(scheme string, transport http.RoundTripper) {
	n.transport.RegisterProtocol(scheme, transport)
}
