//go:build linux

package localmarkets

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"net/url"
	"slices"

	certutil "k8s.io/client-go/util/cert"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/appliance/config"
	"github.com/berth/berth/appliance/internal/quota"
	"github.com/berth/berth/components/ingress"
	"github.com/berth/berth/components/localmarket"
	"github.com/berth/berth/internal/bounded"
)

// The names of the listeners that are not in a spec's list.
const (
	ownListener     = "market"
	ingressListener = "ingress"
)

// A route serves one component under one name, on another port than the market's own.
type route struct {
	listener, component, domain string
	ingress.Public
}

// An openRoute is a route's site. end also ends its firehoses and tunnels.
type openRoute struct {
	site *ingress.Site
	end  func()
}

// outsideOrigin returns where the ingress has the market's names. Without a URL those are its own.
func outsideOrigin(in api.NetworkIngress, own localmarket.Origin) localmarket.Origin {
	u, err := url.Parse(in.URL)
	if err != nil || in.URL == "" {
		return own
	}
	return localmarket.Origin{Domain: u.Hostname(), Port: cmp.Or(u.Port(), "443")}
}

// ingressAddress returns where this machine itself reaches the ingress.
func ingressAddress(in api.NetworkIngress, outside localmarket.Origin) string {
	return net.JoinHostPort(cmp.Or(in.Address, "127.0.0.1"), outside.Port)
}

// planRoutes returns a market's listeners and their routes. A listener whose settings are wrong has a problem, and no route.
func planRoutes(spec api.MarketNetworkSpec, own localmarket.Origin) (listeners []api.NetworkListenerStatus, routes []route) {
	all := localmarket.Services()
	for _, app := range spec.Apps {
		if app.Kind != api.KindSSHGateway {
			all = append(all, app.Name)
		}
	}
	add := func(listener string, components []string, origin localmarket.Origin, public ingress.Public) {
		for _, component := range components {
			public.URL = origin.URL(component)
			if next := (route{listener, component, origin.Domain, public}); !slices.Contains(routes, next) {
				routes = append(routes, next)
			}
		}
	}
	listeners = []api.NetworkListenerStatus{{Name: ownListener, Listen: net.JoinHostPort(spec.BindAddress, own.Port)}}
	in, outside := spec.Ingress, outsideOrigin(spec.Ingress, own)
	if in != (api.NetworkIngress{}) {
		listen := net.JoinHostPort(in.Address, outside.Port)
		if listeners = append(listeners, api.NetworkListenerStatus{Name: ingressListener, Listen: listen}); outside != own || in.Address != spec.BindAddress {
			add(ingressListener, all, outside, ingress.Public{Listen: listen, CertFile: in.CertFile, KeyFile: in.KeyFile, ACMEDirectory: in.ACMEDirectory})
		}
	}
	for _, wanted := range spec.Listeners {
		listener, components := api.NetworkListenerStatus{Name: wanted.Name, Listen: wanted.Listen}, wanted.Components
		if len(components) == 0 {
			components = all
		}
		if err := config.CheckListen(wanted.Listen); err != nil {
			listener.Problem = err.Error()
		} else if i := slices.IndexFunc(components, func(name string) bool { return !slices.Contains(all, name) }); i >= 0 {
			listener.Problem = fmt.Sprintf("the market has no service or app %.64q with an https origin", components[i])
		} else {
			add(wanted.Name, components, own, ingress.Public{Listen: wanted.Listen})
			add(wanted.Name, components, outside, ingress.Public{Listen: wanted.Listen})
		}
		listeners = append(listeners, listener)
	}
	return listeners, routes
}

// Exposure is what Expose found.
type Exposure struct {
	Listeners []api.NetworkListenerStatus
	// Outside has the probes of the services through the ingress, if there is one.
	Outside []api.NetworkComponent
	// Failure is what cannot work until the spec or the machine changes. The services run all the same.
	Failure error
}

// Expose puts a running market's ingress, listeners, limits and list of remote apps in force. It publishes the ingress's
// URL once every service answers there.
func (s *Services) Expose(ctx context.Context, network *api.MarketNetwork) Exposure {
	m, in := s.markets.Get(domainOf(network.Name)), network.Spec.Ingress
	found := s.apply(ctx, m, network)
	if in != (api.NetworkIngress{}) {
		outside := outsideOrigin(in, m.Own())
		found.Outside = m.probeOutside(ctx, outside, ingressAddress(in, outside))
		if !slices.ContainsFunc(found.Outside, func(c api.NetworkComponent) bool { return c.Problem != "" }) {
			m.Publish(outside)
		}
	}
	return found
}

// apply is the part of Expose that asks no service.
func (s *Services) apply(ctx context.Context, m *market, network *api.MarketNetwork) Exposure {
	// A URL that was published stays so while its port or its certificate is away, since DID documents name it.
	origin := outsideOrigin(network.Spec.Ingress, m.Own())
	if origin != m.Published() && origin.URL(localmarket.PLC) != network.Status.Network.PLCURL {
		origin = m.Own()
	}
	m.Publish(origin)
	failure := errors.Join(s.keepMembers(ctx, m, network), m.setLimits(network.Spec), m.readAuthority(network.Spec.Ingress.CAFile))
	listeners, routes := planRoutes(network.Spec, m.Own())
	m.closeRoutes(routes)
	for i := range listeners {
		listener := &listeners[i]
		pending, err := s.openRoutes(m, listener.Name, routes)
		if err != nil {
			listener.Problem = err.Error()
		}
		if listener.Problem != "" {
			failure = errors.Join(failure, fmt.Errorf("the listener %s: %s", listener.Name, listener.Problem))
		} else {
			listener.Problem = pending
		}
	}
	return Exposure{Listeners: listeners, Failure: failure}
}

// openRoutes opens those of one listener that are not open. pending says why an authority has given no certificate yet.
func (s *Services) openRoutes(m *market, listener string, routes []route) (pending string, err error) {
	for _, r := range routes {
		if r.listener != listener {
			continue
		}
		if _, open := m.routes[r]; !open {
			site, err := s.Fronts.Hold(r.Public, m.Certificate(r.domain))
			if err != nil {
				return "", err
			}
			life, cancel := context.WithCancel(context.Background())
			site.Serve(m.Outside(life, r.component))
			m.routes[r] = openRoute{site, cancel}
		}
		if err := m.routes[r].site.Err(); err != nil && r.ACMEDirectory == "" {
			return "", err
		} else if err != nil && pending == "" {
			pending = fmt.Sprintf("%s has no certificate yet: %v", r.URL, err)
		}
	}
	return pending, nil
}

// closeRoutes closes all but some.
func (m *market) closeRoutes(keep []route) {
	for r, open := range m.routes {
		if !slices.Contains(keep, r) {
			open.end()
			open.site.Close()
			delete(m.routes, r)
		}
	}
}

// setLimits leaves a service whose override is wrong as it is.
func (m *market) setLimits(spec api.MarketNetworkSpec) (failures error) {
	for _, service := range localmarket.Services() {
		limits := localmarket.DefaultLimits()
		err := quota.Patch(spec.Overrides, service, &limits)
		if all := []int{limits.CallsPerSecond, limits.LoginsPerMinute, limits.OpenCalls}; err == nil && (slices.Min(all) < 1 || slices.Max(all) > 1e6) {
			err = fmt.Errorf("overrides.%s: each limit is from 1 to 1000000", service)
		}
		if failures = errors.Join(failures, err); err == nil {
			m.SetLimits(service, limits)
		}
	}
	return failures
}

// readAuthority takes only the certificates of a file, since they are published. After an error the last ones stay.
func (m *market) readAuthority(path string) error {
	if path == "" {
		m.authority = ""
		return nil
	}
	text, err := bounded.ReadFile(path, 32<<10)
	if err != nil {
		return fmt.Errorf("ingress.caFile: %w", err)
	}
	certificates, err := certutil.ParseCertsPEM(text)
	if err == nil {
		text, err = certutil.EncodeCertificates(certificates...)
	}
	if err != nil {
		return fmt.Errorf("ingress.caFile: %s: %w", path, err)
	}
	m.authority = string(text)
	return nil
}
