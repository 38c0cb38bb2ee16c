//go:build linux

// Package settings loads the daemon's configuration, and applies a new one while the daemon runs.
package settings

import (
	"cmp"
	"context"
	"errors"
	"log/slog"
	"net/netip"
	"os"
	"reflect"
	"sync"
	"sync/atomic"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/appliance/config"
	"github.com/berth/berth/appliance/internal/state"
)

// Load returns the named file's configuration, or else the one that was last in force, or else the default.
func Load(file string, dir state.Dir) (config.Document, error) {
	if file != "" {
		return config.LoadDocument(file)
	}
	if _, err := os.Stat(dir.Config()); err != nil {
		return config.Document{Config: config.Default()}, nil //nolint:nilerr // locking the state directory says what is wrong with it
	}
	return config.LoadDocument(dir.Config())
}

// Allowed returns the networks that network.allow opens in the fence.
func Allowed(cfg *config.Config) (prefixes []netip.Prefix) {
	for _, prefix := range cfg.Network.Allow {
		prefixes = append(prefixes, prefix.Prefix)
	}
	return prefixes
}

// Applier applies one configuration at a time.
type Applier struct {
	// Current is the configuration in force. It differs from that of the start only in settings that need no restart.
	Current *atomic.Pointer[config.Config]
	// StartupFile is the file that the daemon was started with, if any.
	StartupFile string
	State       state.Dir
	Objects     Objects
	Preflight   interface {
		Check(context.Context, *config.Config) error
	}
	Fence interface{ Allow([]netip.Prefix) error }
	Links interface {
		Follow(context.Context, *config.Config) error
	}
	// Changed is called after Current has changed.
	Changed func()
	Log     *slog.Logger

	mu sync.Mutex
}

// Start saves the configuration that the daemon was started with, and makes the objects that it describes.
func (a *Applier) Start(ctx context.Context, doc config.Document) error {
	return errors.Join(a.save(ctx, doc), a.Objects.createClusters(ctx, doc.Config))
}

// Apply checks a configuration, saves it for the next start, and puts in force the settings that need no restart.
func (a *Applier) Apply(ctx context.Context, next config.Document) (api.ConfigResult, error) {
	a.mu.Lock()
	defer a.mu.Unlock()
	merged, result := merge(a.Current.Load(), next.Config)
	result.StartupFile = a.StartupFile
	if err := cmp.Or(a.Preflight.Check(ctx, next.Config), a.Objects.checkManifests(ctx, next.Config)); err != nil {
		return result, err
	}
	if err := a.save(ctx, next); err != nil {
		return result, err
	}
	a.Current.Store(merged)
	a.Log.Info("applied a configuration", "applied", result.Applied, "needRestart", result.NeedRestart)
	defer a.Changed()
	return result, errors.Join(a.Fence.Allow(Allowed(merged)), a.Objects.createClusters(ctx, merged), a.Links.Follow(ctx, merged))
}

// save writes the file last, because it leaves out the market's passwords, which must be in the vault by then.
func (a *Applier) save(ctx context.Context, doc config.Document) error {
	if err := a.Objects.applyMarket(ctx, doc.Config); err != nil {
		return err
	}
	doc.Config = new(*doc.Config)
	doc.Config.Market = doc.Config.Market.Redacted()
	return state.WriteJSON(a.State.Config(), doc)
}

// merge returns the configuration in force with the settings of next that need no restart, and names what differs.
func merge(running, next *config.Config) (*config.Config, api.ConfigResult) {
	merged, result := *running, api.ConfigResult{Applied: []string{}, NeedRestart: []string{}}
	apply(&result.Applied, "publicNames", &merged.PublicNames, next.PublicNames)
	apply(&result.Applied, "hostname", &merged.Hostname, next.Hostname)
	apply(&result.Applied, "fqdn", &merged.FQDN, next.FQDN)
	apply(&result.Applied, "clusters", &merged.Clusters, next.Clusters)
	apply(&result.Applied, "spares", &merged.Spares, next.Spares)
	apply(&result.Applied, "kubernetes", &merged.Kubernetes, next.Kubernetes)
	apply(&result.Applied, "vault.program", &merged.Vault.Program, next.Vault.Program)
	apply(&result.Applied, "network.allow", &merged.Network.Allow, next.Network.Allow)
	apply(&result.Applied, "group.address", &merged.Group.Address, next.Group.Address)
	apply(&result.Applied, "group.maxClusters", &merged.Group.MaxClusters, next.Group.MaxClusters)
	apply(&result.Applied, "market", &merged.Market, next.Market)
	apply(&result.Applied, "gateway", &merged.Gateway, next.Gateway)
	apply(&result.Applied, "backups", &merged.Backups, next.Backups)
	apply(&result.Applied, "dailyBackups", &merged.DailyBackups, next.DailyBackups)
	apply(&result.Applied, "nodes", &merged.Nodes, next.Nodes)
	apply(&result.Applied, "volumes.limit", &merged.Volumes.Limit, next.Volumes.Limit)
	apply(&result.Applied, "volumes.rate", &merged.Volumes.Rate, next.Volumes.Rate)
	apply(&result.Applied, "limits", &merged.Limits, next.Limits)
	apply(&result.Applied, "certificates", &merged.Certificates, next.Certificates)
	apply(&result.Applied, "links.addresses", &merged.Links.Addresses, next.Links.Addresses)
	apply(&result.Applied, "links.peers", &merged.Links.Peers, next.Links.Peers)
	apply(&result.Applied, "links.dispatcher", &merged.Links.Dispatcher, next.Links.Dispatcher)

	restarted := merged
	apply(&result.NeedRestart, "listen", &restarted.Listen, next.Listen)
	apply(&result.NeedRestart, "postgres", &restarted.Postgres, next.Postgres)
	apply(&result.NeedRestart, "vault", &restarted.Vault, next.Vault)
	apply(&result.NeedRestart, "network.range", &restarted.Network.Range, next.Network.Range)
	apply(&result.NeedRestart, "network.ports", &restarted.Network.Ports, next.Network.Ports)
	apply(&result.NeedRestart, "network.bind", &restarted.Network.Bind, next.Network.Bind)
	apply(&result.NeedRestart, "volumes.dir", &restarted.Volumes.Dir, next.Volumes.Dir)
	apply(&result.NeedRestart, "links.port", &restarted.Links.Port, next.Links.Port)
	apply(&result.NeedRestart, "links.relay", &restarted.Links.Relay, next.Links.Relay)
	apply(&result.NeedRestart, "sharedPort", &restarted.SharedPort, next.SharedPort)
	return &merged, result
}

func apply[T any](changed *[]string, name string, setting *T, next T) {
	if !reflect.DeepEqual(*setting, next) {
		*setting, *changed = next, append(*changed, name)
	}
}
