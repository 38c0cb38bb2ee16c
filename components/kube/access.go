//go:build linux

package kube

import (
	"context"
	"crypto/tls"
	"fmt"
	"io"
	"net"
	"net/http"
	"strings"
	"time"

	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/transport"

	"github.com/berth/berth/components/pki"
)

// The headers by which the front tells the apiserver who a client is.
const (
	UserHeader  = "X-Remote-User"
	GroupHeader = "X-Remote-Group"
)

const (
	// adminName is Berth's own identity in a cluster.
	adminName = "berth:admin"
	// mastersGroup has every right, whatever a tenant does to the roles.
	mastersGroup = "system:masters"
)

// Access is the daemon's way to a running apiserver. The apiserver checks a connection's certificate on each
// request, so a renewal takes a new Access rather than a new certificate in this one.
type Access struct {
	// Address is the apiserver's host and port.
	Address string
	// Trusted presents the front's certificate, so that the apiserver believes the identity headers.
	Trusted http.RoundTripper
	// Plain presents no certificate, for requests that carry a token.
	Plain http.RoundTripper

	plane      Plane
	leaf       *pki.Pair
	transports []*http.Transport
	admin      *http.Client
	client     kubernetes.Interface
}

// Connect returns an Access whose certificate lasts for lifetime. It dials nothing yet.
func (p *Plane) Connect(lifetime time.Duration) (*Access, error) {
	leaf, err := p.Identity.FrontProxyCA.Issue(pki.Leaf{Name: frontName, NotAfter: time.Now().Add(lifetime)})
	if err != nil {
		return nil, err
	}
	a := &Access{Address: p.address(APIServer), plane: *p, leaf: leaf}
	a.Trusted, a.Plain = a.roundTripper(*leaf.TLS()), a.roundTripper()
	a.admin = &http.Client{Transport: transport.NewAuthProxyRoundTripper(adminName, "", []string{mastersGroup}, nil, a.Trusted)}
	cfg := &rest.Config{Host: "https://" + a.Address, QPS: -1, UserAgent: "berth", WarningHandler: rest.NoWarnings{}}
	if a.client, err = kubernetes.NewForConfigAndClient(cfg, a.admin); err != nil {
		return nil, fmt.Errorf("make a client for the apiserver: %w", err)
	}
	return a, nil
}

// byUpgrade sends WebSocket and SPDY requests over HTTP/1.1, the only version that has upgrades.
type byUpgrade struct{ upgrades, others http.RoundTripper }

func (t byUpgrade) RoundTrip(r *http.Request) (*http.Response, error) {
	if r.Header.Get("Upgrade") != "" {
		return t.upgrades.RoundTrip(r)
	}
	return t.others.RoundTrip(r)
}

func (a *Access) roundTripper(certificates ...tls.Certificate) http.RoundTripper {
	with := func(http2 bool) *http.Transport {
		t := &http.Transport{
			DialContext:         (&net.Dialer{Timeout: 5 * time.Second}).DialContext,
			TLSClientConfig:     &tls.Config{RootCAs: a.plane.Identity.ServerCA.Pool(), Certificates: certificates, MinVersion: tls.VersionTLS13},
			TLSHandshakeTimeout: 30 * time.Second,
			ForceAttemptHTTP2:   http2,
			HTTP2:               &http.HTTP2Config{SendPingTimeout: 30 * time.Second},
			DisableCompression:  true,
			IdleConnTimeout:     time.Minute,
		}
		a.transports = append(a.transports, t)
		return t
	}
	return byUpgrade{upgrades: with(false), others: with(true)}
}

// Admin returns the way to the apiserver under Berth's own identity.
func (a *Access) Admin() http.RoundTripper { return a.admin.Transport }

// Due reports whether the certificates that were issued with this Access should be renewed.
func (a *Access) Due(now time.Time) bool { return a.leaf.Due(now) }

// Close ends the idle connections. Busy ones end when they have been idle for a while.
func (a *Access) Close() {
	for _, t := range a.transports {
		t.CloseIdleConnections()
	}
}

// Probe returns nil if a member says that it is ready.
func (a *Access) Probe(ctx context.Context, member Member) error {
	client, path := a.admin, "/readyz"
	if member != APIServer {
		client, path = &http.Client{Transport: a.insideNamespace()}, "/healthz"
	}
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, "https://"+a.plane.address(member)+path, nil)
	if err != nil {
		return err
	}
	response, err := client.Do(request)
	if err != nil {
		return err
	}
	defer response.Body.Close()
	report, _ := io.ReadAll(io.LimitReader(response.Body, 16<<10))
	if response.StatusCode == http.StatusOK {
		return nil
	}
	for line := range strings.Lines(string(report)) {
		if failed, ok := strings.CutPrefix(line, "[-]"); ok {
			check, _, _ := strings.Cut(failed, " ")
			return fmt.Errorf("%s fails its check %q", path, check)
		}
	}
	return fmt.Errorf("%s answers %s", path, response.Status)
}

func (a *Access) insideNamespace() *http.Transport {
	return &http.Transport{
		DisableKeepAlives: true,
		TLSClientConfig:   &tls.Config{RootCAs: a.plane.Identity.ServerCA.Pool(), MinVersion: tls.VersionTLS13},
		DialContext: func(ctx context.Context, network, address string) (conn net.Conn, err error) {
			err = a.plane.Network.Do(func() error {
				conn, err = new(net.Dialer).DialContext(ctx, network, address)
				return err
			})
			return conn, err
		},
	}
}
