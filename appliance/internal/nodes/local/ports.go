//go:build linux

package local

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log"
	"net"
	"net/http"
	"net/http/httputil"
	"net/netip"
	"net/url"
	"strings"
	"time"

	"golang.org/x/net/netutil"

	"github.com/berth/berth/appliance/config"
	"github.com/berth/berth/appliance/internal/nodes/agent"
	"github.com/berth/berth/components/link"
	"github.com/berth/berth/internal/duplex"
	"github.com/berth/berth/netns"
)

const (
	maxPulls    = 64
	dialTimeout = 15 * time.Second
)

// openPorts gives a node its two ways through the fence: to the appliance's link, and to the registries in the configuration.
// Both are on its loopback interface, which its pods do not reach.
func (h *Host) openPorts(network *netns.Tenant, ticket link.Ticket) (closeAll func(), err error) {
	if len(ticket.Addrs) == 0 {
		return nil, errors.New("the appliance's link has no address")
	}
	var toLink, toRegistries net.Listener
	if err := network.Do(func() (err error) {
		if toLink, err = net.Listen("tcp4", agent.LocalLinkAddress); err != nil {
			return err
		}
		if toRegistries, err = net.Listen("tcp4", agent.LocalProxyAddress); err != nil {
			return errors.Join(err, toLink.Close())
		}
		return nil
	}); err != nil {
		return nil, fmt.Errorf("open the node's ports: %w", err)
	}
	go netns.Relay(toLink, netip.AddrPortFrom(netip.AddrFrom4([4]byte{127, 0, 0, 1}), ticket.Addrs[0].Port()))
	p := &pullProxy{network: network, config: h.Config}
	transport := &http.Transport{DialContext: p.dial, DisableKeepAlives: true, DisableCompression: true}
	p.plain = &httputil.ReverseProxy{
		Rewrite: func(*httputil.ProxyRequest) {}, Transport: transport, ErrorLog: log.New(io.Discard, "", 0),
		ErrorHandler: func(w http.ResponseWriter, _ *http.Request, err error) {
			http.Error(w, err.Error(), http.StatusBadGateway)
		},
	}
	server := &http.Server{Handler: p, ReadHeaderTimeout: time.Minute}
	go server.Serve(netutil.LimitListener(toRegistries, maxPulls)) //nolint:errcheck // it returns only when it is closed
	return func() { _, _, _ = toLink.Close(), server.Close(), toRegistries.Close() }, nil
}

// A pullProxy is the HTTP proxy of a node's containerd.
type pullProxy struct {
	network *netns.Tenant
	config  func() *config.Config
	plain   http.Handler
}

func (p *pullProxy) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	if r.Method != http.MethodConnect {
		p.plain.ServeHTTP(w, r)
		return
	}
	near, _, err := http.NewResponseController(w).Hijack()
	if err != nil {
		return
	}
	defer near.Close()
	far, err := p.dial(r.Context(), "tcp4", r.Host)
	if err != nil {
		// A client shows the status line, and not the body.
		_, _ = fmt.Fprintf(near, "HTTP/1.1 502 %+q\r\n\r\n", err)
		return
	}
	_, _ = io.WriteString(near, "HTTP/1.1 200 OK\r\n\r\n")
	duplex.Join(near, far)
}

// dial reaches a configured registry from the host, and anything else from behind the fence.
func (p *pullProxy) dial(ctx context.Context, _, address string) (conn net.Conn, err error) {
	ctx, cancel := context.WithTimeout(ctx, dialTimeout)
	defer cancel()
	if configured(p.config().Nodes, address) {
		return new(net.Dialer).DialContext(ctx, "tcp", address)
	}
	host, port, err := net.SplitHostPort(address)
	if err != nil {
		return nil, err
	}
	found, err := net.DefaultResolver.LookupNetIP(ctx, "ip4", host)
	for _, ip := range found {
		if err = p.network.Do(func() (err error) {
			conn, err = new(net.Dialer).DialContext(ctx, "tcp4", net.JoinHostPort(ip.Unmap().String(), port))
			return err
		}); err == nil {
			return conn, nil
		}
	}
	return nil, fmt.Errorf("%w; a registry on a private network must be named in nodes.registries", err)
}

// configured reports whether an address is that of a registry or a mirror that the operator has named.
func configured(nodes config.Nodes, address string) bool {
	named := map[string]bool{}
	add := func(host string, plain bool) {
		if !strings.Contains(host, ":") {
			host += map[bool]string{true: ":80", false: ":443"}[plain]
		}
		named[host] = true
	}
	for host, registry := range nodes.Registries {
		add(host, registry.PlainHTTP)
	}
	for _, mirrors := range nodes.Mirrors {
		for _, mirror := range mirrors {
			parsed, _ := url.Parse(mirror) // the configuration was checked
			add(strings.ToLower(parsed.Host), parsed.Scheme == "http")
		}
	}
	return named[strings.ToLower(address)]
}
