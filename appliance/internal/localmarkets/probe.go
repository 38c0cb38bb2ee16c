//go:build linux

package localmarkets

import (
	"context"
	"errors"
	"io"
	"net/http"
	"sync"
	"time"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/components/atproto"
	"github.com/berth/berth/components/localmarket"
)

const probeTimeout = 5 * time.Second

// Probe asks each service of a running market, on its own port.
func (s *Services) Probe(ctx context.Context, network *api.MarketNetwork) []api.NetworkComponent {
	m := s.markets.Get(domainOf(network.Name))
	components := probe(ctx, m.client, m.Own())
	for i := range components {
		components[i].URL = m.URL(components[i].Name)
	}
	return components
}

// probeOutside asks each service at the ingress, and trusts only what the market's apps do.
func (m *market) probeOutside(ctx context.Context, origin localmarket.Origin, address string) (components []api.NetworkComponent) {
	peers, err := atproto.NewNetwork(atproto.Access{Hosts: map[string]string{origin.Domain: address}, CABundle: m.caBundle()})
	if err != nil {
		for _, name := range localmarket.Services() {
			components = append(components, api.NetworkComponent{Name: name, URL: origin.URL(name), Problem: err.Error()})
		}
		return components
	}
	defer peers.Close()
	return probe(ctx, peers.HTTP, origin)
}

func probe(ctx context.Context, client *http.Client, origin localmarket.Origin) []api.NetworkComponent {
	ctx, cancel := context.WithTimeout(ctx, probeTimeout)
	defer cancel()
	const health = "/xrpc/_health"
	paths := map[string]string{
		localmarket.PLC: "/health", localmarket.Relay: health, localmarket.Alice: health, localmarket.Bob: health, localmarket.Dispatcher: "/.well-known/did.json",
	}
	components := make([]api.NetworkComponent, len(paths))
	var probes sync.WaitGroup
	for i, name := range localmarket.Services() {
		probes.Go(func() {
			components[i] = api.NetworkComponent{Name: name, URL: origin.URL(name)}
			if err := get(ctx, client, components[i].URL+paths[name]); err != nil {
				components[i].Problem = err.Error()
			}
		})
	}
	probes.Wait()
	return components
}

func get(ctx context.Context, client *http.Client, url string) error {
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, url, nil)
	if err != nil {
		return err
	}
	response, err := client.Do(request)
	if err != nil {
		return err
	}
	defer response.Body.Close()
	if _, err = io.Copy(io.Discard, response.Body); response.StatusCode/100 != 2 {
		return errors.New("it answers " + response.Status)
	}
	return err
}
