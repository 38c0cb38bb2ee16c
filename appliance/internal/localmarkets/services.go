//go:build linux

// Package localmarkets runs the services of each MarketNetwork inside the daemon, and keeps their database and secrets.
// The controller in controller/marketnetwork decides which ones run.
package localmarkets

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"net/http"

	"k8s.io/apimachinery/pkg/types"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/appliance/internal/running"
	"github.com/berth/berth/components/ingress"
	"github.com/berth/berth/components/link"
	"github.com/berth/berth/components/localmarket"
	"github.com/berth/berth/components/postgres"
	"github.com/berth/berth/components/vault"
)

const secretsVersion = 1

// Services has the running local markets of one appliance. Calls that change one market must not overlap.
type Services struct {
	Appliance string
	Vault     vault.Vault
	Postgres  *postgres.Server
	Fronts    *ingress.Fronts
	// Link returns the machine's node, and opens it at the first call.
	Link func(context.Context) (*link.Node, error)
	// Changed is told of a market to which another machine has connected, or no longer is. It must not block.
	Changed func(types.NamespacedName)
	Log     *slog.Logger

	// markets has them by their domain.
	markets running.Set[string, *market]
}

type market struct {
	*localmarket.Market
	instance string
	db       *postgres.Pool
	client   *http.Client
	routes   map[route]openRoute
	// authority has the certificates of ingress.caFile.
	authority string
}

func (m *market) caBundle() string { return m.CABundle() + m.authority }

func (m *market) Close() {
	m.closeRoutes(nil)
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
	key := types.NamespacedName{Namespace: network.Namespace, Name: network.Name}
	options := localmarket.Options{Domain: domainOf(network.Name), Listener: listener, Changed: func() { s.Changed(key) }, Log: s.Log.With("market", network.Name)}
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
	m := &market{Market: started, instance: network.Status.InstanceID, db: options.DB, client: started.Client(), routes: map[route]openRoute{}}
	// Its apps may need the ingress as soon as they find the market. Expose reports what has failed.
	s.apply(ctx, m, network)
	s.markets.Add(options.Domain, m)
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
	for _, m := range s.markets.List() {
		if m.Domain() == ingressHost {
			return m.Site(app)
		}
	}
	return nil, fmt.Errorf("no local market of this machine serves %s now: look at its status, or give the app an endpoint", ingressHost)
}

// Access says how this machine's apps reach a running market. They need neither DNS nor a router for a public URL.
func (s *Services) Access(network *api.MarketNetwork) (access api.MarketAccess, bidderPDS string) {
	m := s.markets.Get(domainOf(network.Name))
	access = api.MarketAccess{
		PLCURL: m.URL(localmarket.PLC), Relays: []string{m.URL(localmarket.Relay)}, IngressHost: m.Domain(), CABundle: m.caBundle(), Hosts: m.Hosts(),
	}
	if published := m.Published(); published != m.Own() {
		access.Hosts[published.Domain] = ingressAddress(network.Spec.Ingress, published)
	}
	return access, m.URL(localmarket.Bob)
}

func pdsOf(kind api.AppKind) string {
	if kind == api.KindBidder {
		return localmarket.Bob
	}
	return localmarket.Alice
}

func passwordPath(network *api.MarketNetwork, app api.NetworkAppStatus) string {
	return vaultPath(network, pdsOf(app.Kind)+"/"+app.Name)
}

// Account returns an app's account on a running market, and creates it at the first call.
func (s *Services) Account(ctx context.Context, network *api.MarketNetwork, app api.NetworkAppStatus) (_ api.MarketAccount, did string, err error) {
	account, err := s.markets.Get(domainOf(network.Name)).Account(ctx, pdsOf(app.Kind), app.Name)
	return api.MarketAccount{Handle: account.Handle, PDS: account.PDS, PasswordRef: passwordPath(network, app)}, account.DID, err
}

// StorePassword puts the password of an app's account where its PasswordRef points, unless one is there.
func (s *Services) StorePassword(ctx context.Context, network *api.MarketNetwork, app api.NetworkAppStatus) error {
	account, err := s.markets.Get(domainOf(network.Name)).Account(ctx, pdsOf(app.Kind), app.Name)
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
