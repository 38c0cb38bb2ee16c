//go:build linux

package localmarket

import (
	"context"
	"net/http"
	"strings"
	"time"

	"github.com/berth/berth/components/atproto/xrpc"
	"github.com/berth/berth/components/ingress"
	"github.com/berth/berth/components/pki"
)

// Origin is a domain with the services and the apps one label below it, and the port that peers dial.
type Origin struct{ Domain, Port string }

// URL returns the https origin of a service or an app.
func (o Origin) URL(name string) string {
	return "https://" + name + "." + strings.TrimSuffix(o.Domain+":"+o.Port, ":443")
}

// Own returns the origin that the market has on its own port, whatever is published.
func (m *Market) Own() Origin { return m.own }

// Publish chooses the origin that URL, Site and Account give from now on. The caller serves any but Own, with Outside.
func (m *Market) Publish(origin Origin) { m.published.Store(&origin) }

// Published returns the origin that is in force.
func (m *Market) Published() Origin { return *m.published.Load() }

// Certificate returns one from the market's own authority, for the names one label below a domain.
func (m *Market) Certificate(domain string) ingress.Certificate {
	return (&pki.Serving{CA: m.ca, Name: "local market", Wanted: func() ([]string, time.Duration) {
		return []string{"*." + domain}, certificateLifetime
	}}).GetCertificate
}

// Outside returns the handler of a service or an app, for another port than the market's own. Its firehoses and tunnels
// end with ctx. The directory is read-only there, so that no stranger gets an identity.
func (m *Market) Outside(ctx context.Context, name string) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if name == PLC && r.Method != http.MethodGet {
			xrpc.WriteError(w, http.StatusForbidden, "Forbidden", "this directory takes no operation from another machine")
			return
		}
		call, cancel := context.WithCancel(r.Context())
		defer cancel()
		defer context.AfterFunc(ctx, cancel)()
		m.front.ServeAs(m.host(name), w, r.WithContext(call))
	})
}
