//go:build linux

package daemon

import (
	"cmp"
	"context"
	"crypto/ed25519"
	"crypto/rand"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"net/netip"
	"reflect"
	"slices"
	"sync"
	"time"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/appliance/config"
	"github.com/berth/berth/appliance/internal/ingresses"
	"github.com/berth/berth/components/ingress"
	"github.com/berth/berth/components/link"
	"github.com/berth/berth/components/vault"
)

const (
	firstLinkPort = 18000
	linkPortCount = 100
	linkVersion   = 1
)

// links is the appliance's node. It is opened when the configuration or an app first needs it.
type links struct {
	fronts *ingress.Fronts
	// shared and ingresses are nil unless there is a shared port.
	shared    *ingress.Domain
	ingresses *ingresses.Controller

	mu   sync.Mutex
	node *link.Node
	stop func()
}

// linkIdentity is kept in the vault, because tickets that were given out hold both the key and the port.
type linkIdentity struct {
	Version int    `json:"version"`
	Seed    []byte `json:"seed"`
	Port    int    `json:"port"`
}

func (d *daemon) openLinks(ctx context.Context) error {
	d.links.fronts = ingress.NewFronts(d.vault, d.Log)
	d.onStatus(func(_ context.Context, status *api.Status) {
		status.Alerts = append(status.Alerts, d.links.fronts.Alerts()...)
	})
	d.onStop(func() error {
		d.links.mu.Lock()
		defer d.links.mu.Unlock()
		if d.links.node == nil {
			return nil
		}
		d.links.stop()
		return d.links.node.Close()
	})
	if err := d.followLinks(ctx, d.cfg.Load()); err != nil {
		return err
	}
	return d.openSharedPort(ctx)
}

// followLinks opens the node if a configuration asks for it.
func (d *daemon) followLinks(ctx context.Context, cfg *config.Config) error {
	if reflect.ValueOf(cfg.Links).IsZero() {
		return nil
	}
	_, err := d.link(ctx)
	return err
}

// checkLinks refuses what package config cannot judge.
func checkLinks(cfg config.Links) error {
	if cfg.Dispatcher.URL != "" {
		if err := ingress.Public(cfg.Dispatcher).Check(); err != nil {
			return fmt.Errorf("links.dispatcher: %w", err)
		}
	}
	if cfg.Relay != "" {
		if _, err := link.ParseTicket(cfg.Relay); err != nil {
			return fmt.Errorf("links.relay: %w", err)
		}
	}
	return nil
}

// link returns the appliance's node. It is relay and dispatcher for links.peers, and relay for its own guests.
func (d *daemon) link(ctx context.Context) (*link.Node, error) {
	d.links.mu.Lock()
	defer d.links.mu.Unlock()
	if d.links.node != nil {
		return d.links.node, nil
	}
	serves := func(key link.Key) bool { return slices.Contains(d.cfg.Load().Links.Peers, key.String()) }
	options := link.Options{Serves: serves, Announce: d.linkAddresses, Log: d.Log}
	if relay, err := link.ParseTicket(d.cfg.Load().Links.Relay); err == nil {
		options.Relay = &relay.Peer
	}
	node, err := d.openNode(ctx, options)
	if err != nil {
		return nil, err
	}
	dispatcher := &ingress.Dispatcher{
		Fronts: d.links.fronts, Link: node, Serves: serves, Public: func() ingress.Public { return ingress.Public(d.cfg.Load().Links.Dispatcher) },
	}
	if d.links.stop, err = dispatcher.Start(); err != nil {
		return nil, errors.Join(err, node.Close())
	}
	d.links.node = node
	return node, nil
}

func (d *daemon) openNode(ctx context.Context, options link.Options) (*link.Node, error) {
	path, configured := "links/"+d.stamp.Appliance, d.cfg.Load().Links.Port
	open := func(identity linkIdentity) (*link.Node, error) {
		options.Key = ed25519.NewKeyFromSeed(identity.Seed)
		options.Listen = netip.AddrPortFrom(netip.IPv4Unspecified(), uint16(cmp.Or(configured, identity.Port)))
		node, err := link.Open(options)
		if err != nil {
			return nil, fmt.Errorf("%w; stop the program that has it, or set links.port", err)
		}
		return node, nil
	}
	var identity linkIdentity
	switch text, err := d.vault.Get(ctx, path); {
	case errors.Is(err, vault.ErrNotFound):
	case err != nil:
		return nil, fmt.Errorf("read the link's key: %w", err)
	case json.Unmarshal(text, &identity) != nil || identity.Version > linkVersion || len(identity.Seed) != ed25519.SeedSize:
		return nil, fmt.Errorf("%s in the vault is damaged or has a newer format: run the Berth that wrote it", path)
	default:
		return open(identity)
	}

	identity = linkIdentity{Version: linkVersion, Seed: make([]byte, ed25519.SeedSize), Port: firstLinkPort}
	rand.Read(identity.Seed)
	node, err := open(identity)
	for err != nil && configured == 0 && identity.Port < firstLinkPort+linkPortCount {
		identity.Port++
		node, err = open(identity)
	}
	if err != nil {
		return nil, err
	}
	text, _ := json.Marshal(identity) // nothing in it can fail
	if err := d.vault.Create(ctx, path, text); err != nil {
		return nil, errors.Join(fmt.Errorf("store the link's key: %w", err), node.Close())
	}
	return node, nil
}

// linkAddresses has loopback among them for the sake of a local market on a host with no network.
func (d *daemon) linkAddresses() (addrs []netip.Addr) {
	for _, text := range d.cfg.Load().Links.Addresses {
		addrs = append(addrs, netip.MustParseAddr(text))
	}
	if addrs != nil {
		return addrs
	}
	return append([]netip.Addr{netip.AddrFrom4([4]byte{127, 0, 0, 1})}, d.fabric.Host().Addresses...)
}

func (d *daemon) postLink(r *http.Request) (api.Link, error) {
	node, err := d.link(r.Context())
	if err != nil {
		return api.Link{}, err
	}
	ticket := node.Ticket()
	shown := api.Link{Key: ticket.Key.String(), Ticket: ticket.String()}
	for _, addr := range ticket.Addrs {
		shown.Addresses = append(shown.Addresses, addr.String())
	}
	if ticket.Relay != nil {
		shown.Relay = &api.Check{Name: "relay", OK: true, Detail: fmt.Sprintf("%s keeps a place for this machine", ticket.Relay.Key)}
		ctx, cancel := context.WithTimeout(r.Context(), time.Second)
		defer cancel()
		if err := node.Reachable(ctx); err != nil {
			shown.Relay.OK, shown.Relay.Detail = false, err.Error()
		}
	}
	return shown, nil
}
