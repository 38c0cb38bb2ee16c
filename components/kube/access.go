//go:build linux

package kube

import (
	"bytes"
	"context"
	"crypto/tls"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/url"
	"strings"
	"sync/atomic"
	"time"

	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/transport"

	"github.com/berth/berth/components/kube/hosting"
	"github.com/berth/berth/internal/bounded"
)

// The headers by which the front tells the apiserver who a client is.
const (
	UserHeader  = "X-Remote-User"
	GroupHeader = "X-Remote-Group"
)

const (
	adminName = hosting.DaemonUser
	// mastersGroup has every right, whatever a tenant does to the roles.
	mastersGroup = "system:masters"
	// maxAnswer bounds a list or a watch of Berth's own, which a tenant's aggregated API may answer without end.
	maxAnswer = 256 << 20
	// handshakeTimeout is long, since an apiserver accepts connections before it serves them.
	handshakeTimeout = 30 * time.Second
)

// Access is the daemon's way to a running apiserver.
type Access struct {
	// Address is the apiserver's host and port.
	Address string
	// Trusted presents the front's certificate, so that the apiserver believes the identity headers.
	Trusted http.RoundTripper
	// Plain presents no certificate, for requests that carry a token.
	Plain http.RoundTripper

	plane              Plane
	transports         []*http.Transport
	admin, controllers *http.Client
	client             kubernetes.Interface
}

// Connect dials nothing yet.
func (p *Plane) Connect() (a *Access, err error) {
	a = &Access{Address: p.address(APIServer), plane: *p}
	// The apiserver verifies a certificate anew with each request, which is an eighth of its work for a write.
	// The authority's own needs no signature checked.
	trusted, plain := a.lanes(*p.Identity.FrontProxyCA.TLS()), a.lanes()
	trusted.single.DialTLSContext = a.preferSocket(trusted.single.TLSClientConfig)
	a.Trusted, a.Plain, a.controllers = trusted, plain, &http.Client{Transport: a.insideNamespace()}
	own := bounded.Transport{RoundTripper: a.Trusted, Max: maxAnswer}
	a.admin = &http.Client{Transport: transport.NewAuthProxyRoundTripper(adminName, "", []string{mastersGroup}, nil, own)}
	cfg := &rest.Config{Host: "https://" + a.Address, QPS: -1, UserAgent: "berth", WarningHandler: rest.NoWarnings{}}
	if a.client, err = kubernetes.NewForConfigAndClient(cfg, a.admin); err != nil {
		return nil, fmt.Errorf("make a client for the apiserver: %w", err)
	}
	return a, nil
}

// preferSocket dials the socket of the built-in program, which needs no TLS and no certificate checked for each request.
// Other programs have only their port.
func (a *Access) preferSocket(config *tls.Config) func(ctx context.Context, network, address string) (net.Conn, error) {
	return func(ctx context.Context, network, address string) (net.Conn, error) {
		if conn, err := hosting.DialFront(a.plane.Network.Namespace, a.plane.port(APIServer), a.plane.User); conn != nil || err != nil {
			return conn, err
		}
		return (&tls.Dialer{NetDialer: &net.Dialer{Timeout: handshakeTimeout}, Config: config}).DialContext(ctx, network, address)
	}
}

func (a *Access) lanes(certificates ...tls.Certificate) *lanes {
	with := func(http2 bool) *http.Transport {
		t := &http.Transport{
			DialContext:         (&net.Dialer{Timeout: 5 * time.Second}).DialContext,
			TLSClientConfig:     &tls.Config{RootCAs: a.plane.Identity.ServerCA.Pool(), Certificates: certificates, MinVersion: tls.VersionTLS13},
			TLSHandshakeTimeout: handshakeTimeout,
			ForceAttemptHTTP2:   http2,
			HTTP2:               &http.HTTP2Config{SendPingTimeout: 30 * time.Second},
			DisableCompression:  true,
			IdleConnTimeout:     time.Minute,
			MaxIdleConnsPerHost: maxLanes,
		}
		a.transports = append(a.transports, t)
		return t
	}
	return &lanes{single: with(false), shared: with(true)}
}

const (
	// maxLanes is how many writes have a connection to themselves at once.
	maxLanes = 64
	// SmallBody is the most that is read before it is sent, so that it leaves in one piece with its headers.
	SmallBody = 32 << 10
)

// lanes picks the version of HTTP for each request. HTTP/1.1 is the only one with upgrades, and costs both ends far less
// for a small write. HTTP/2 has any number of watches and reads share one connection.
type lanes struct {
	single, shared *http.Transport
	taken          atomic.Int32
}

func (l *lanes) RoundTrip(r *http.Request) (*http.Response, error) {
	if r.Header.Get("Upgrade") != "" {
		return l.single.RoundTrip(r)
	}
	if r.ContentLength <= 0 || r.ContentLength > SmallBody {
		return l.shared.RoundTrip(r)
	}
	defer l.taken.Add(-1)
	if l.taken.Add(1) > maxLanes {
		return l.shared.RoundTrip(r)
	}
	defer r.Body.Close()
	body := make([]byte, r.ContentLength)
	if _, err := io.ReadFull(r.Body, body); err != nil {
		return nil, err
	}
	whole := *r
	whole.GetBody = func() (io.ReadCloser, error) { return io.NopCloser(bytes.NewReader(body)), nil }
	whole.Body, _ = whole.GetBody()
	return l.single.RoundTrip(&whole)
}

// Admin returns the way to the apiserver under Berth's own identity.
func (a *Access) Admin() http.RoundTripper { return a.admin.Transport }

// Close ends the idle connections. Busy ones end when they have been idle for a while.
func (a *Access) Close() {
	for _, t := range a.transports {
		t.CloseIdleConnections()
	}
}

// Probe returns nil if a member says that it is ready.
func (a *Access) Probe(ctx context.Context, member Member) error {
	if member == APIServer {
		return probe(ctx, a.admin, a.Address, "/readyz")
	}
	return probe(ctx, a.controllers, a.plane.address(member), "/healthz")
}

// Serves is Probe for the apiserver of a cluster that has been whole before. It leaves out the two steps that put
// back default roles and priority classes, since each begins by waiting for a second.
func (a *Access) Serves(ctx context.Context) error {
	return probe(ctx, a.admin, a.Address, "/readyz", "poststarthook/rbac/bootstrap-roles", "poststarthook/scheduling/bootstrap-system-priority-classes")
}

func probe(ctx context.Context, client *http.Client, address, path string, without ...string) error {
	target := url.URL{Scheme: "https", Host: address, Path: path, RawQuery: url.Values{"exclude": without}.Encode()}
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, target.String(), nil)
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

// insideNamespace keeps its connections, since a handshake and a thread cost many times what a probe does.
func (a *Access) insideNamespace() *http.Transport {
	t := &http.Transport{
		IdleConnTimeout: time.Minute, TLSHandshakeTimeout: handshakeTimeout,
		TLSClientConfig: &tls.Config{RootCAs: a.plane.Identity.ServerCA.Pool(), MinVersion: tls.VersionTLS13},
		DialContext: func(ctx context.Context, network, address string) (conn net.Conn, err error) {
			err = a.plane.Network.Do(func() error {
				conn, err = new(net.Dialer).DialContext(ctx, network, address)
				return err
			})
			return conn, err
		},
	}
	a.transports = append(a.transports, t)
	return t
}
