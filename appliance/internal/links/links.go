//go:build linux

// Package links owns the appliance's end of its links to other machines, and the shared port, which a link may carry.
//
// That end is one libp2p node. It is opened when the configuration, a bidder, a requester or a cluster's node first needs it.
package links

import (
	"cmp"
	"context"
	"crypto/ed25519"
	"crypto/rand"
	"encoding/json"
	"errors"
	"fmt"
	"log/slog"
	"net/netip"
	"reflect"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/appliance/config"
	"github.com/berth/berth/components/ingress"
	"github.com/berth/berth/components/link"
	"github.com/berth/berth/components/vault"
	"github.com/berth/berth/netns"
)

const (
	firstLinkPort = 18000
	linkPortCount = 100
	linkVersion   = 1
)

// Links is safe for concurrent use once Open has returned.
type Links struct {
	Appliance string
	Config    func() *config.Config
	Vault     vault.Vault
	Network   interface{ Host() netns.Host }
	// Fronts has the appliance's public listeners.
	Fronts *ingress.Fronts
	Log    *slog.Logger
	// Shared is the shared port. Open sets it, if the configuration has one.
	Shared *ingress.Domain

	// Invited reports whether a key is that of a machine in one of the local markets. The node relays for those too.
	Invited func(link.Key) bool

	// errRedirect is why the port of plain HTTP is not open.
	errRedirect error

	mu             sync.Mutex
	node           *link.Node
	stopDispatcher func()
}

// linkIdentity is kept in the vault, because tickets that were given out hold both the key and the port.
type linkIdentity struct {
	Version int    `json:"version"`
	Seed    []byte `json:"seed"`
	Port    int    `json:"port"`
}

// Open opens what the configuration asks for. Close must follow, even if it fails.
func (l *Links) Open(ctx context.Context) error {
	if err := l.Follow(ctx, l.Config()); err != nil {
		return err
	}
	return l.openSharedPort(ctx)
}

// Close closes the shared port and the node.
func (l *Links) Close() error {
	if l.Shared != nil {
		l.Shared.Close()
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.node == nil {
		return nil
	}
	l.stopDispatcher()
	return l.node.Close()
}

// Follow opens the node if a configuration asks for it.
func (l *Links) Follow(ctx context.Context, cfg *config.Config) error {
	if reflect.ValueOf(cfg.Links).IsZero() {
		return nil
	}
	_, err := l.Node(ctx)
	return err
}

// Check refuses the settings of links that package config cannot validate.
func Check(cfg config.Links) error {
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

// Node returns the appliance's node. It is relay and dispatcher for links.peers, and relay for its own guests.
func (l *Links) Node(ctx context.Context) (*link.Node, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.node != nil {
		return l.node, nil
	}
	serves := func(key link.Key) bool { return slices.Contains(l.Config().Links.Peers, key.String()) }
	options := link.Options{Serves: func(key link.Key) bool { return serves(key) || l.Invited(key) }, Announce: l.addresses, Log: l.Log}
	if relay, err := link.ParseTicket(l.Config().Links.Relay); err == nil {
		options.Relay = &relay.Peer
	}
	node, err := l.openNode(ctx, options)
	if err != nil {
		return nil, err
	}
	dispatcher := &ingress.Dispatcher{
		Fronts: l.Fronts, Link: node, Serves: serves, Public: func() ingress.Public { return ingress.Public(l.Config().Links.Dispatcher) },
	}
	if l.stopDispatcher, err = dispatcher.Start(); err != nil {
		return nil, errors.Join(err, node.Close())
	}
	l.node = node
	return node, nil
}

func (l *Links) openNode(ctx context.Context, options link.Options) (*link.Node, error) {
	path, configured := "links/"+l.Appliance, l.Config().Links.Port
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
	switch text, err := l.Vault.Get(ctx, path); {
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
	if err := l.Vault.Create(ctx, path, text); err != nil {
		return nil, errors.Join(fmt.Errorf("store the link's key: %w", err), node.Close())
	}
	return node, nil
}

// addresses returns those that the node announces. They include loopback, for a local market on a host with no network.
func (l *Links) addresses() (addrs []netip.Addr) {
	for _, text := range l.Config().Links.Addresses {
		addrs = append(addrs, netip.MustParseAddr(text))
	}
	if addrs != nil {
		return addrs
	}
	return append([]netip.Addr{netip.AddrFrom4([4]byte{127, 0, 0, 1})}, l.Network.Host().Addresses...)
}

// Describe opens the node, and returns its key, its ticket and whether its relay answers.
func (l *Links) Describe(ctx context.Context) (api.Link, error) {
	node, err := l.Node(ctx)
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
		ctx, cancel := context.WithTimeout(ctx, time.Second)
		defer cancel()
		if err := node.Reachable(ctx); err != nil {
			shown.Relay.OK, shown.Relay.Detail = false, err.Error()
		}
	}
	return shown, nil
}

// MayUse reports whether a configuration lets the link or a public listener take a port, even if nothing listens there now.
func MayUse(cfg *config.Config, port int) bool {
	listeners := []string{cfg.SharedPort.Listen, redirectAddress(cfg.SharedPort), cfg.Links.Dispatcher.Listen}
	if cfg.Gateway != nil {
		listeners = append(listeners, cfg.Gateway.Endpoint.Listen)
	}
	return port == cfg.Links.Port || port >= firstLinkPort && port <= firstLinkPort+linkPortCount ||
		slices.ContainsFunc(listeners, func(address string) bool { return strings.HasSuffix(address, ":"+strconv.Itoa(port)) })
}
