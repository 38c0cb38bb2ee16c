package ingress

import (
	"cmp"
	"crypto/tls"
	"fmt"
	"log/slog"
	"net"
	"net/http"
	"strings"
	"sync"

	"golang.org/x/crypto/acme"

	"github.com/berth/berth/internal/accept"
)

const (
	// maxConnections is how many connections a front holds for the sites that have no limit of their own.
	maxConnections = 2048
	maxName        = 253
)

// Front takes connections to the site that their TLS server name belongs to.
type Front struct {
	listener net.Listener // may be nil
	lobby    lobby
	limit    *Limit
	// server ends TLS for the connections in own.
	server  *http.Server
	own     *Queue
	serving sync.WaitGroup

	mu    sync.Mutex
	sites map[string]*Site
}

// NewFront serves a listener until Close. Without one, it serves only what a dispatcher brings.
func NewFront(listener net.Listener, log *slog.Logger) *Front {
	f := &Front{listener: listener, limit: NewLimit(maxConnections), own: NewQueue(), sites: map[string]*Site{}}
	f.server = newServer(f.route, log)
	f.server.TLSConfig = &tls.Config{GetCertificate: f.certificate, NextProtos: []string{"h2", "http/1.1", acme.ALPNProto}}
	f.serving.Go(func() { _ = f.server.ServeTLS(f.own, "", "") })
	if listener != nil {
		f.serving.Go(func() { accept.Each(listener, func(conn net.Conn) { go f.sort(conn) }) })
	}
	return f
}

// sort finds out whose a connection is. The server gets those that are nobody's too, since it says what is wrong with them.
func (f *Front) sort(conn net.Conn) {
	name, conn, ok := f.lobby.greet(conn)
	if !ok {
		return
	}
	take, limit := f.own.Put, f.limit
	if site := f.find(name); site != nil {
		if site.take != nil {
			take = site.take
		}
		limit = cmp.Or(site.limit, limit)
	}
	if conn, ok := limit.admit(conn); ok {
		take(conn)
	}
}

// Close ends the listener and the connections that were not passed on.
func (f *Front) Close() {
	if f.listener != nil {
		_ = f.listener.Close()
	}
	f.lobby.clear()
	_, _ = f.own.Close(), f.server.Close()
	f.serving.Wait()
}

// Add holds a host name for a site. "*.name" stands for every name one label below that has no site of its own.
// port is the one that peers dial.
func (f *Front) Add(host, port string, certificate Certificate) (*Site, error) {
	site := &Site{certificate: certificate}
	if err := f.hold(host, port, site); err != nil {
		return nil, err
	}
	return site, nil
}

func (f *Front) hold(host, port string, site *Site) error {
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.sites[host] != nil {
		return fmt.Errorf("another app has the name %s: give each its own", host)
	}
	site.Origin, site.release = origin(host, port), sync.OnceFunc(func() {
		f.mu.Lock()
		defer f.mu.Unlock()
		delete(f.sites, host)
	})
	f.sites[host] = site
	return nil
}

func (f *Front) find(host string) *Site {
	if name, _, err := net.SplitHostPort(host); err == nil {
		host = name
	}
	if host = strings.ToLower(strings.Trim(host, ".[]")); len(host) > maxName {
		return nil
	}
	f.mu.Lock()
	defer f.mu.Unlock()
	if site := f.sites[host]; site != nil {
		return site
	}
	_, parent, _ := strings.Cut(host, ".")
	if site := f.sites["*."+parent]; site != nil {
		return site
	}
	for ; parent != ""; _, parent, _ = strings.Cut(parent, ".") {
		if site := f.sites[parent]; site != nil && site.below {
			return site
		}
	}
	return nil
}

// certificate gives neither one nor an error for a stranger's name, which the client hears as "unrecognized name".
func (f *Front) certificate(hello *tls.ClientHelloInfo) (*tls.Certificate, error) {
	if site := f.find(hello.ServerName); site != nil && site.certificate != nil {
		return site.certificate(hello)
	}
	return nil, nil
}

// ServeAs passes a request that came in elsewhere to the site of a host name.
func (f *Front) ServeAs(host string, w http.ResponseWriter, r *http.Request) {
	if site := f.find(host); site != nil {
		site.serveHTTP(w, r)
		return
	}
	refuse(w, http.StatusNotFound, "NotFound", "no app has this name now")
}

func (f *Front) route(w http.ResponseWriter, r *http.Request) {
	// A browser reuses a connection for every name in a wildcard certificate. This answer makes it open another.
	if r.TLS == nil || f.find(r.Host) != f.find(r.TLS.ServerName) {
		refuse(w, http.StatusMisdirectedRequest, "Misdirected", "this connection was opened for another name")
		return
	}
	f.ServeAs(r.Host, w, r)
}
