//go:build linux

package marketnetwork

import (
	"context"
	cryptorand "crypto/rand"
	"encoding/hex"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"net/http"
	"slices"
	"strconv"
	"sync"
	"syscall"
	"time"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/components/localmarket"
	"github.com/berth/berth/components/postgres"
	"github.com/berth/berth/components/vault"
	"github.com/berth/berth/internal/tcpmss"
)

const (
	// The markets' ports are below those that appliances claim and those that the kernel gives to outgoing connections.
	firstPort = 19000
	portCount = 1000

	probeTimeout   = 5 * time.Second
	secretsVersion = 1
)

// services are one market's, running.
type services struct {
	*localmarket.Market
	instance string
	db       *postgres.Pool
	client   *http.Client
}

func (s *services) close() {
	s.client.CloseIdleConnections()
	s.Close()
	s.db.Close()
}

func (s *services) access() (access api.MarketAccess, bidderPDS string) {
	return api.MarketAccess{
		PLCURL: s.URL(localmarket.PLC), Relays: []string{s.URL(localmarket.Relay)}, IngressHost: s.Domain(), CABundle: s.CABundle(), Hosts: s.Hosts(),
	}, s.URL(localmarket.Bob)
}

// probe asks each service, the way that a peer reaches it.
func (s *services) probe(ctx context.Context) []api.NetworkComponent {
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
			components[i] = api.NetworkComponent{Name: check[0], URL: s.URL(check[0])}
			if err := s.get(ctx, components[i].URL+check[1]); err != nil {
				components[i].Problem = err.Error()
			}
		})
	}
	probes.Wait()
	return components
}

func (s *services) get(ctx context.Context, url string) error {
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, url, nil)
	if err != nil {
		return err
	}
	response, err := s.client.Do(request)
	if err != nil {
		return err
	}
	defer response.Body.Close()
	if _, err = io.Copy(io.Discard, response.Body); response.StatusCode/100 != 2 {
		return errors.New("it answers " + response.Status)
	}
	return err
}

// provisioned is true once the database and the secrets exist. From then on neither is ever made anew.
func (p *pass) provisioned() bool { return p.network.Status.Network.PLCURL != "" }

func (p *pass) database() string {
	return "berth_" + p.Appliance + "_market_" + p.network.Status.InstanceID
}

func (p *pass) vaultPath(name string) string {
	return "markets/" + p.network.Status.InstanceID + "/" + name
}

// start sets p.market, and starts the services unless they run.
func (p *pass) start(ctx context.Context) error {
	domain := domainOf(p.network.Name)
	if s := p.find(domain); s != nil && s.instance == p.network.Status.InstanceID {
		p.market = s
		return nil
	}
	p.stop(domain)
	if err := p.Vault.Check(ctx); err != nil {
		return fmt.Errorf("the vault is not ready: %w", err)
	}
	listener, err := p.lease(ctx)
	if err != nil {
		return err
	}
	options := localmarket.Options{Domain: domain, Listener: listener, Log: p.Log.With("market", p.network.Name)}
	if options.Secrets, err = p.secrets(ctx); err == nil {
		options.DB, err = p.Postgres.Open(ctx, postgres.Database{Name: p.database(), Create: !p.provisioned(), Connections: 4})
	}
	if err != nil {
		_ = listener.Close()
		if errors.Is(err, vault.ErrNotFound) || errors.Is(err, postgres.ErrNoDatabase) {
			return fmt.Errorf("%w: restore it, or remove the market with `berth market down`", err)
		}
		return err
	}
	market, err := localmarket.Start(ctx, options)
	if err != nil {
		options.DB.Close()
		return err
	}
	p.market = &services{Market: market, instance: p.network.Status.InstanceID, db: options.DB, client: market.Client()}
	p.mu.Lock()
	defer p.mu.Unlock()
	p.running[domain] = p.market
	return nil
}

// lease opens the market's port. For a new market it chooses one and an instance id, and records both.
func (p *pass) lease(ctx context.Context) (net.Listener, error) {
	status := &p.network.Status
	listen := func(port int32) (net.Listener, error) {
		listener, err := tcpmss.Listen(net.JoinHostPort(p.network.Spec.BindAddress, strconv.Itoa(int(port))))
		if errors.Is(err, syscall.EADDRINUSE) {
			return nil, fmt.Errorf("open the market's port: %w; stop the program that has it", err)
		} else if err != nil {
			return nil, fmt.Errorf("open the market's port: %w; bindAddress must be an address of this machine", err)
		}
		return listener, nil
	}
	if status.InstanceID != "" {
		return listen(status.Port)
	}
	p.leasing.Lock()
	defer p.leasing.Unlock()
	var others api.MarketNetworkList
	if err := p.Objects.List(ctx, &others); err != nil {
		return nil, fmt.Errorf("list the local markets: %w", err)
	}
	// A random order makes it unlikely to take the port of another appliance's market while that is stopped.
	for _, offset := range rand.Perm(portCount) {
		port := int32(firstPort + offset)
		if slices.ContainsFunc(others.Items, func(other api.MarketNetwork) bool { return other.Status.Port == port }) {
			continue
		}
		listener, err := listen(port)
		if errors.Is(err, syscall.EADDRINUSE) {
			continue
		} else if err != nil {
			return nil, err
		}
		var id [8]byte
		cryptorand.Read(id[:])
		status.InstanceID, status.Port, status.Phase, status.Message = hex.EncodeToString(id[:]), port, api.NetworkPending, "starting the services"
		if err := p.save(ctx); err != nil {
			_ = listener.Close()
			return nil, err
		}
		return listener, nil
	}
	return nil, fmt.Errorf("every port from %d to %d is taken: free one", firstPort, firstPort+portCount-1)
}

func (p *pass) secrets(ctx context.Context) (localmarket.Secrets, error) {
	var stored struct {
		Version int `json:"version"`
		localmarket.Secrets
	}
	path := p.vaultPath("secrets")
	text, err := p.Vault.Get(ctx, path)
	if errors.Is(err, vault.ErrNotFound) && !p.provisioned() {
		stored.Version = secretsVersion
		if stored.Secrets, err = localmarket.NewSecrets(); err == nil {
			text, _ = json.Marshal(stored) // nothing in it can fail
			err = p.Vault.Create(ctx, path, text)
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
