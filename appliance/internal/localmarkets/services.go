//go:build linux

// Package localmarkets runs the services of each MarketNetwork inside the daemon, and keeps their database and secrets.
// The controller in controller/marketnetwork decides which ones run.
package localmarkets

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net"
	"net/http"
	"sync"
	"time"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/appliance/internal/running"
	"github.com/berth/berth/components/ingress"
	"github.com/berth/berth/components/localmarket"
	"github.com/berth/berth/components/postgres"
	"github.com/berth/berth/components/vault"
)

const (
	probeTimeout   = 5 * time.Second
	secretsVersion = 1
)

// Services has the running local markets of one appliance. Calls that change one market must not overlap.
type Services struct {
	Appliance string
	Vault     vault.Vault
	Postgres  *postgres.Server
	Log       *slog.Logger

	// markets has them by their domain.
	markets running.Set[string, *market]
}

type market struct {
	*localmarket.Market
	instance string
	db       *postgres.Pool
	client   *http.Client
}

func (m *market) Close() {
	m.client.CloseIdleConnections()
	m.Market.Close()
	m.db.Close()
}

func domainOf(name string) string { return name + ".market.internal" }

func vaultPath(network *api.MarketNetwork, name string) string {
	return "markets/" + network.Status.InstanceID + "/" + name
}

func (s *Services) database(network *api.MarketNetwork) string {
	return "berth_" + s.Appliance + "_market_" + network.Status.InstanceID
}

// Running reports whether the services of a market's instance run.
func (s *Services) Running(network *api.MarketNetwork) bool {
	m := s.markets.Get(domainOf(network.Name))
	return m != nil && m.instance == network.Status.InstanceID
}

// Start serves a market on a listener, which it closes if it fails. Only with create does it make a missing database or secrets.
func (s *Services) Start(ctx context.Context, network *api.MarketNetwork, listener net.Listener, create bool) (err error) {
	options := localmarket.Options{Domain: domainOf(network.Name), Listener: listener, Log: s.Log.With("market", network.Name)}
	if options.Secrets, err = s.loadSecrets(ctx, network, create); err == nil {
		options.DB, err = s.Postgres.Open(ctx, postgres.Database{Name: s.database(network), Create: create, Connections: 4})
	}
	if err != nil {
		_ = listener.Close()
		if errors.Is(err, vault.ErrNotFound) || errors.Is(err, postgres.ErrNoDatabase) {
			return fmt.Errorf("%w: restore it, or remove the market with `berth market down`", err)
		}
		return err
	}
	started, err := localmarket.Start(ctx, options)
	if err != nil {
		options.DB.Close()
		return err
	}
	s.markets.Add(options.Domain, &market{Market: started, instance: network.Status.InstanceID, db: options.DB, client: started.Client()})
	return nil
}

// Stop ends the services of the market that has a name, and keeps its state.
func (s *Services) Stop(name string) { s.markets.Stop(domainOf(name)) }

// Close stops every market. The controller must have stopped.
func (s *Services) Close() { s.markets.Close() }

// Erase deletes a stopped market's database, and then its secrets.
func (s *Services) Erase(ctx context.Context, network *api.MarketNetwork) error {
	if err := s.Postgres.Drop(ctx, s.database(network)); err != nil {
		return err
	}
	return s.Vault.Delete(ctx, vaultPath(network, "secrets"))
}

// Site returns an app's site on the market that has an ingress host.
func (s *Services) Site(_ context.Context, ingressHost, app string) (*ingress.Site, error) {
	if m := s.markets.Get(ingressHost); m != nil {
		return m.Site(app)
	}
	return nil, fmt.Errorf("no local market of this machine serves %s now: look at its status, or give the app an endpoint", ingressHost)
}

// Access says how peers reach a running market.
func (s *Services) Access(network *api.MarketNetwork) (access api.MarketAccess, bidderPDS string) {
	m := s.markets.Get(domainOf(network.Name))
	return api.MarketAccess{
		PLCURL: m.URL(localmarket.PLC), Relays: []string{m.URL(localmarket.Relay)}, IngressHost: m.Domain(), CABundle: m.CABundle(), Hosts: m.Hosts(),
	}, m.URL(localmarket.Bob)
}

func pdsOf(app api.NetworkAppStatus) string {
	if app.Kind == api.KindBidder {
		return localmarket.Bob
	}
	return localmarket.Alice
}

func passwordPath(network *api.MarketNetwork, app api.NetworkAppStatus) string {
	return vaultPath(network, pdsOf(app)+"/"+app.Name)
}

// Account returns an app's account on a running market, and creates it at the first call.
func (s *Services) Account(ctx context.Context, network *api.MarketNetwork, app api.NetworkAppStatus) (_ api.MarketAccount, did string, err error) {
	account, err := s.markets.Get(domainOf(network.Name)).Account(ctx, pdsOf(app), app.Name)
	return api.MarketAccount{Handle: account.Handle, PDS: account.PDS, PasswordRef: passwordPath(network, app)}, account.DID, err
}

// StorePassword puts the password of an app's account where its PasswordRef points, unless one is there.
func (s *Services) StorePassword(ctx context.Context, network *api.MarketNetwork, app api.NetworkAppStatus) error {
	account, err := s.markets.Get(domainOf(network.Name)).Account(ctx, pdsOf(app), app.Name)
	if err == nil {
		err = s.Vault.Create(ctx, passwordPath(network, app), []byte(account.Password))
	}
	if err != nil && !errors.Is(err, vault.ErrExists) {
		return fmt.Errorf("store its password: %w", err)
	}
	return nil
}

// DeletePassword leaves the account, so an app that is listed again has the same DID.
func (s *Services) DeletePassword(ctx context.Context, network *api.MarketNetwork, app api.NetworkAppStatus) error {
	return s.Vault.Delete(ctx, passwordPath(network, app))
}

// Probe asks each service of a running market, the way that a peer reaches it.
func (s *Services) Probe(ctx context.Context, network *api.MarketNetwork) []api.NetworkComponent {
	m := s.markets.Get(domainOf(network.Name))
	ctx, cancel := context.WithTimeout(ctx, probeTimeout)
	defer cancel()
	const health = "/xrpc/_health"
	checks := [][2]string{
		{localmarket.PLC, "/health"}, {localmarket.Relay, health}, {localmarket.Alice, health}, {localmarket.Bob, health},
		{localmarket.Dispatcher, "/.well-known/did.json"},
	}
	components := make([]api.NetworkComponent, len(checks))
	var probes sync.WaitGroup
	for i, check := range checks {
		probes.Go(func() {
			components[i] = api.NetworkComponent{Name: check[0], URL: m.URL(check[0])}
			if err := m.check(ctx, components[i].URL+check[1]); err != nil {
				components[i].Problem = err.Error()
			}
		})
	}
	probes.Wait()
	return components
}

func (m *market) check(ctx context.Context, url string) error {
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, url, nil)
	if err != nil {
		return err
	}
	response, err := m.client.Do(request)
	if err != nil {
		return err
	}
	defer response.Body.Close()
	if _, err = io.Copy(io.Discard, response.Body); response.StatusCode/100 != 2 {
		return errors.New("it answers " + response.Status)
	}
	return err
}

func (s *Services) loadSecrets(ctx context.Context, network *api.MarketNetwork, create bool) (localmarket.Secrets, error) {
	var stored struct {
		Version int `json:"version"`
		localmarket.Secrets
	}
	path := vaultPath(network, "secrets")
	text, err := s.Vault.Get(ctx, path)
	if errors.Is(err, vault.ErrNotFound) && create {
		stored.Version = secretsVersion
		if stored.Secrets, err = localmarket.NewSecrets(); err == nil {
			text, _ = json.Marshal(stored) // nothing in it can fail
			err = s.Vault.Create(ctx, path, text)
		}
	} else if err == nil {
		if err = json.Unmarshal(text, &stored); stored.Version > secretsVersion {
			err = fmt.Errorf("it has format %d: run the newer Berth that wrote it", stored.Version)
		}
	}
	if err != nil {
		return localmarket.Secrets{}, fmt.Errorf("use %s in the vault: %w", path, err)
	}
	return stored.Secrets, nil
}
