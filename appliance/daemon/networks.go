//go:build linux

package daemon

import (
	"context"

	"sigs.k8s.io/controller-runtime/pkg/manager"

	"github.com/berth/berth/appliance/internal/controller/marketnetwork"
	"github.com/berth/berth/appliance/internal/endpoint"
)

// startNetworks starts the local markets and sets d.endpoints. It comes before the market's apps, so that it stops after them.
func (d *daemon) startNetworks(ctx context.Context, mgr manager.Manager) error {
	networks, err := marketnetwork.New(mgr, marketnetwork.Host{Appliance: d.stamp.Appliance, Objects: d.objects, Vault: d.vault, Postgres: d.postgres, Log: d.Log})
	if err != nil {
		return err
	}
	d.onStop(func() error {
		networks.Close()
		return nil
	})
	d.endpoints = endpoint.Sources{Fronts: d.links.fronts, Link: d.link, Local: networks.Site, Shared: d.sharedSite, Log: d.Log}
	return networks.Resume(ctx)
}
