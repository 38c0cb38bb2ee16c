package ingress

import (
	"bufio"
	"context"
	"crypto/tls"
	"encoding/json"
	"fmt"
	"io"
	"log/slog"
	"math"
	"net"
	"net/http"
	"sync"
	"time"

	"github.com/libp2p/go-yamux/v5"

	"github.com/berth/berth/internal/refusal"
	"github.com/berth/berth/internal/retry"
	"github.com/berth/berth/internal/sleep"
)

// A tunnel is an HTTP/1.1 request that is upgraded to yamux. The side that answered then opens a stream for each
// connection that it needs to the side that asked.
const (
	tunnelProtocol = "berth-tunnel/1"
	originHeader   = "Berth-Origin"
	tunnelTimeout  = 15 * time.Second
	// maxTunnelled is several times the calls that a market lets one address have open.
	maxTunnelled = 256
)

// readAhead is a connection whose first bytes may be in a buffer.
type readAhead struct {
	net.Conn
	buffer *bufio.Reader
}

func (c readAhead) Read(p []byte) (int, error) { return c.buffer.Read(p) }

// tunnelConfig ends a silent connection after 30 seconds, and bounds what its other end can make this one hold.
func tunnelConfig(incoming uint32) *yamux.Config {
	config := yamux.DefaultConfig()
	config.KeepAliveInterval, config.ConnectionWriteTimeout, config.LogOutput = 10*time.Second, 20*time.Second, io.Discard
	config.MaxIncomingStreams, config.MaxStreamWindowSize = incoming, 1<<20
	return config
}

// Tunnel passes requests to a site on the machine that opened it.
type Tunnel struct {
	http.Handler
	session *yamux.Session
}

// AcceptTunnel takes over the connection of a request from Tunnelled, whose sender the caller has checked.
// origin is where the caller will serve the tunnel. If it fails with a refusal, nothing has been answered.
func AcceptTunnel(w http.ResponseWriter, r *http.Request, origin string) (*Tunnel, error) {
	if r.Header.Get("Upgrade") != tunnelProtocol || r.ProtoMajor != 1 {
		return nil, refusal.Named(http.StatusBadRequest, "InvalidRequest", "expected HTTP/1.1 with an upgrade to %s: run the same Berth on both machines", tunnelProtocol)
	}
	w.Header().Set("Connection", "Upgrade")
	w.Header().Set("Upgrade", tunnelProtocol)
	w.Header().Set(originHeader, origin)
	w.WriteHeader(http.StatusSwitchingProtocols)
	conn, buffered, err := http.NewResponseController(w).Hijack()
	if err != nil {
		return nil, fmt.Errorf("take over the connection: %w", err)
	}
	session, err := yamux.Client(readAhead{conn, buffered.Reader}, tunnelConfig(0), nil)
	if err != nil {
		_ = conn.Close()
		return nil, fmt.Errorf("start the tunnel: %w", err)
	}
	down := newTransport(session.Open)
	down.MaxConnsPerHost = maxTunnelled
	return &Tunnel{session: session, Handler: newProxy(down)}, nil
}

// Done is closed when the tunnel has ended.
func (t *Tunnel) Done() <-chan struct{} { return t.session.CloseChan() }

// Close ends the tunnel and its requests. It may be called again.
func (t *Tunnel) Close() { _ = t.session.Close() }

// TunnelRequest says where a tunnel is opened.
type TunnelRequest struct {
	// Request has the URL and the credentials, and no body.
	Request *http.Request
	Dialer  tls.Dialer
	// Address is the HOST:PORT that serves the URL.
	Address string
}

// Tunnelled returns a site whose requests come down a connection that this machine opens, and opens again whenever it breaks.
// Its error is a refusal only if the credentials are wrong.
func Tunnelled(ctx context.Context, to TunnelRequest, log *slog.Logger) (*Site, error) {
	session, origin, err := to.open(ctx)
	if err != nil {
		return nil, err
	}
	site := &Site{Origin: origin}
	server := newServer(site.serveForwarded, log)
	ctx, stop := context.WithCancel(context.WithoutCancel(ctx))
	var running sync.WaitGroup
	running.Go(func() {
		for session != nil {
			_ = server.Serve(session) // it closes the session, whatever ends it
			session = to.reopen(ctx, site, log)
		}
	})
	site.release = sync.OnceFunc(func() {
		stop()
		_ = server.Close()
		running.Wait()
	})
	return site, nil
}

// reopen returns nil when ctx ends.
func (to TunnelRequest) reopen(ctx context.Context, site *Site, log *slog.Logger) *yamux.Session {
	delays := retry.Policy{First: time.Second / 2, Max: 15 * time.Second, Jitter: 0.2}
	for try := 1; sleep.For(ctx, delays.Delay(try)); try++ {
		session, _, err := to.open(ctx)
		if err == nil {
			site.broken.Store(nil)
			return session
		}
		if site.broken.Store(&err); try == 1 && ctx.Err() == nil {
			log.Warn("the app's tunnel has broken; retrying", "err", err)
		}
	}
	return nil
}

func (to TunnelRequest) open(ctx context.Context) (session *yamux.Session, origin string, err error) {
	ctx, cancel := context.WithTimeout(ctx, tunnelTimeout)
	defer cancel()
	conn, err := to.Dialer.DialContext(ctx, "tcp", to.Address)
	if err != nil {
		return nil, "", fmt.Errorf("reach %s: %w", to.Request.Host, err)
	}
	defer context.AfterFunc(ctx, func() { _ = conn.Close() })()
	// Only the answer's header is bounded, and not what follows it.
	bounded := &io.LimitedReader{R: conn, N: 64 << 10}
	buffer := bufio.NewReader(bounded)
	if origin, err = to.upgrade(ctx, conn, buffer); err == nil {
		bounded.N = math.MaxInt64
		session, err = yamux.Server(readAhead{conn, buffer}, tunnelConfig(2*maxTunnelled), nil)
	}
	if err != nil {
		_ = conn.Close()
		return nil, "", fmt.Errorf("open a tunnel at %s: %w", to.Request.Host, err)
	}
	return session, origin, nil
}

func (to TunnelRequest) upgrade(ctx context.Context, conn net.Conn, buffer *bufio.Reader) (origin string, err error) {
	request := to.Request.Clone(ctx)
	request.Header.Set("Connection", "Upgrade")
	request.Header.Set("Upgrade", tunnelProtocol)
	if err := request.Write(conn); err != nil {
		return "", err
	}
	response, err := http.ReadResponse(buffer, request)
	if err != nil {
		return "", err
	}
	defer response.Body.Close()
	if response.StatusCode != http.StatusSwitchingProtocols {
		var answer struct{ Message string }
		_ = json.NewDecoder(response.Body).Decode(&answer) // the status is shown anyway
		if response.StatusCode == http.StatusUnauthorized {
			return "", refusal.New(response.StatusCode, "it answers 401: %.300s", answer.Message)
		}
		return "", fmt.Errorf("it answers %d: %.300s", response.StatusCode, answer.Message)
	}
	origin = response.Header.Get(originHeader)
	_, _, err = Public{URL: origin}.hostPort()
	return origin, err
}
