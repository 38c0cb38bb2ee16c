package ingress

import (
	"fmt"
	"net"
	"net/http"
	"strings"
	"time"

	"golang.org/x/net/netutil"

	"github.com/berth/berth/internal/tcpmss"
)

// maxRedirected bounds the connections to the port of plain HTTP.
const maxRedirected = 256

// Redirect answers plain HTTP on an address with the https URL of the same name and path, until the domain is closed.
// It knows only the names that have a site.
func (d *Domain) Redirect(address string) error {
	listener, err := tcpmss.Listen(address)
	if err != nil {
		return fmt.Errorf("open the port that redirects to https: %w", err)
	}
	server := newServer(func(w http.ResponseWriter, r *http.Request) {
		host := r.Host
		if name, _, err := net.SplitHostPort(host); err == nil {
			host = name
		}
		if d.front.find(host) == nil {
			http.Error(w, "No app has this name.", http.StatusNotFound)
			return
		}
		http.Redirect(w, r, origin(strings.ToLower(host), d.Port)+r.URL.RequestURI(), http.StatusPermanentRedirect)
	}, d.fronts.log)
	server.ReadHeaderTimeout, server.ReadTimeout = 10*time.Second, 10*time.Second
	server.SetKeepAlivesEnabled(false)
	go server.Serve(netutil.LimitListener(listener, maxRedirected)) //nolint:errcheck // it returns only when it is closed
	leave := d.leave
	d.leave = func() {
		_, _ = server.Close(), listener.Close()
		leave()
	}
	return nil
}
