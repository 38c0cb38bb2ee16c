//go:build linux

package daemon

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"net/netip"
	"os"
	"reflect"
	"runtime"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/appliance/config"
)

// stateReadable is false for a user other than root, who may still install programs or run the doctor.
func (o Options) stateReadable() bool {
	_, err := os.Stat(o.state().Config())
	return !errors.Is(err, fs.ErrPermission)
}

// loadDocument returns the named file's configuration, or else the one that was last in force, or else the default.
func (o Options) loadDocument() (config.Document, error) {
	if o.ConfigFile != "" {
		return config.LoadDocument(o.ConfigFile)
	}
	if _, err := os.Stat(o.state().Config()); err != nil {
		return config.Document{Config: config.Default()}, nil //nolint:nilerr // taking the state directory says what is wrong with it
	}
	return config.LoadDocument(o.state().Config())
}

func (o Options) loadConfig() (*config.Config, error) {
	doc, err := o.loadDocument()
	return doc.Config, err
}

// saveConfig stores no defaults, and keeps the market's passwords in the vault alone.
func (d *daemon) saveConfig(ctx context.Context, doc config.Document) error {
	if err := d.followMarket(ctx, doc.Config); err != nil {
		return err
	}
	doc.Config = new(*doc.Config)
	doc.Config.Market = doc.Config.Market.Redacted()
	return writeJSON(d.state().Config(), doc)
}

func allowed(cfg *config.Config) (prefixes []netip.Prefix) {
	for _, prefix := range cfg.Network.Allow {
		prefixes = append(prefixes, prefix.Prefix)
	}
	return prefixes
}

// wantedSpares is zero in a group, where a cluster has its instance before it has an appliance. On a single
// processor, a spare's start would hold up the clusters that run.
func (d *daemon) wantedSpares() int {
	if d.peers != nil || runtime.NumCPU() == 1 {
		return 0
	}
	return *cmp.Or(d.Spares, &d.cfg.Load().Spares)
}

// createConfigured makes the listed clusters that do not exist.
func (d *daemon) createConfigured(ctx context.Context, cfg *config.Config) error {
	for _, listed := range cfg.Clusters {
		cluster := api.NewCluster(listed.Name, listed.Owner)
		cluster.Spec.Version, cluster.Spec.Nodes.Min, cluster.Spec.Vault = listed.Version, int32(listed.MinNodes), listed.Vault
		if listed.SleepAfter != 0 {
			cluster.Spec.SleepAfter = &metav1.Duration{Duration: time.Duration(listed.SleepAfter)}
		}
		if err := client.IgnoreAlreadyExists(d.objects.Create(ctx, cluster)); err != nil {
			return fmt.Errorf("create cluster %s: %w", listed.Name, err)
		}
	}
	return nil
}

// merge returns the configuration in force with the settings of next that can change live, and names what differs.
func merge(running, next *config.Config) (*config.Config, api.ConfigResult) {
	merged, result := *running, api.ConfigResult{Applied: []string{}, NeedRestart: []string{}}
	apply(&result, "publicNames", &merged.PublicNames, next.PublicNames)
	apply(&result, "hostname", &merged.Hostname, next.Hostname)
	apply(&result, "fqdn", &merged.FQDN, next.FQDN)
	apply(&result, "clusters", &merged.Clusters, next.Clusters)
	apply(&result, "spares", &merged.Spares, next.Spares)
	apply(&result, "kubernetes", &merged.Kubernetes, next.Kubernetes)
	apply(&result, "vault.program", &merged.Vault.Program, next.Vault.Program)
	apply(&result, "network.allow", &merged.Network.Allow, next.Network.Allow)
	apply(&result, "group.address", &merged.Group.Address, next.Group.Address)
	apply(&result, "group.maxClusters", &merged.Group.MaxClusters, next.Group.MaxClusters)
	apply(&result, "market", &merged.Market, next.Market)
	apply(&result, "gateway", &merged.Gateway, next.Gateway)
	apply(&result, "backups", &merged.Backups, next.Backups)
	apply(&result, "nodes", &merged.Nodes, next.Nodes)
	apply(&result, "limits", &merged.Limits, next.Limits)
	apply(&result, "certificates", &merged.Certificates, next.Certificates)
	apply(&result, "links.addresses", &merged.Links.Addresses, next.Links.Addresses)
	apply(&result, "links.peers", &merged.Links.Peers, next.Links.Peers)
	apply(&result, "links.dispatcher", &merged.Links.Dispatcher, next.Links.Dispatcher)
	for _, setting := range []struct {
		name string
		same bool
	}{
		{"listen", running.Listen == next.Listen},
		{"postgres", running.Postgres == next.Postgres},
		{"vault", merged.Vault == next.Vault},
		{"network.range", running.Network.Range == next.Network.Range},
		{"network.ports", running.Network.Ports == next.Network.Ports},
		{"network.bind", running.Network.Bind == next.Network.Bind},
		{"links.port", running.Links.Port == next.Links.Port},
		{"links.relay", running.Links.Relay == next.Links.Relay},
		{"sharedPort", running.SharedPort == next.SharedPort},
	} {
		if !setting.same {
			result.NeedRestart = append(result.NeedRestart, setting.name)
		}
	}
	return &merged, result
}

func apply[T any](result *api.ConfigResult, name string, setting *T, next T) {
	if !reflect.DeepEqual(*setting, next) {
		*setting, result.Applied = next, append(result.Applied, name)
	}
}

func (d *daemon) applyConfig(ctx context.Context, next config.Document) (api.ConfigResult, error) {
	d.applying.Lock()
	defer d.applying.Unlock()
	merged, result := merge(d.cfg.Load(), next.Config)
	result.StartupFile = d.ConfigFile
	if err := d.try(ctx, next.Config); err != nil {
		return result, err
	}
	if err := d.saveConfig(ctx, next); err != nil {
		return result, err
	}
	d.cfg.Store(merged)
	d.Log.Info("applied a configuration", "applied", result.Applied, "needRestart", result.NeedRestart)
	defer d.refresh()
	return result, errors.Join(d.fabric.Allow(allowed(merged)), d.createConfigured(ctx, merged), d.followLinks(ctx, merged))
}
