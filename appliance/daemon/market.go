//go:build linux

package daemon

import (
	"context"
	"errors"
	"fmt"
	"os"
	"runtime"

	"golang.org/x/sys/unix"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/controller/controllerutil"
	"sigs.k8s.io/controller-runtime/pkg/manager"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/appliance/config"
	"github.com/berth/berth/appliance/internal/grants"
	"github.com/berth/berth/appliance/internal/trade"
	"github.com/berth/berth/components/programs"
	"github.com/berth/berth/components/qemu"
)

// configuredLabel marks the apps that the configuration describes.
const configuredLabel = api.Group + "/configured"

func (d *daemon) startMarket(ctx context.Context, mgr manager.Manager) error {
	var system unix.Sysinfo_t
	program, err := os.Executable()
	if err := errors.Join(err, unix.Sysinfo(&system)); err != nil {
		return fmt.Errorf("look at this machine: %w", err)
	}
	d.grants = &grants.Store{Vault: d.vault}
	d.market, err = trade.New(ctx, mgr, trade.Host{
		Objects: d.objects, DB: d.database, Vault: d.vault, Grants: d.grants, Endpoints: d.endpoints, Downloads: d.downloads, Log: d.Log,
		Size: api.Capacity{CPUs: int64(runtime.NumCPU()), MemoryMiB: int64(system.Totalram) * int64(system.Unit) >> 20},
		Guests: qemu.Options{
			Dir: d.state().Guests(), Cache: programs.Cache(d.CacheDir), Group: d.group.Child("guests"), Fabric: d.fabric,
			Range: d.claim.Range, FirstUser: d.claim.FirstUser + firstClusterUser, Program: program, Log: d.Log,
		},
	})
	if err == nil {
		d.onStop(d.market.Close)
	}
	return err
}

// followMarket moves the configuration's passwords to the vault, and gives its apps their specs.
func (d *daemon) followMarket(ctx context.Context, m config.Market) error {
	bidder := &api.MarketBidder{ObjectMeta: metav1.ObjectMeta{Namespace: api.OperatorNamespace, Name: "bidder"}}
	requester := &api.MarketRequester{ObjectMeta: metav1.ObjectMeta{Namespace: api.OperatorNamespace, Name: "requester"}}
	var seller *config.Party
	if m.Bidder != nil {
		seller = &m.Bidder.Party
	}
	if err := d.configureApp(ctx, m, seller, bidder, &bidder.Spec.MarketAppSpec, func() { bidder.Spec.Sell = m.Bidder.Sell.Spec() }); err != nil {
		return err
	}
	return d.configureApp(ctx, m, m.Requester, requester, &requester.Spec.MarketAppSpec, func() {})
}

// configureApp suspends an app that is no longer configured. Deleting it would end its contracts.
func (d *daemon) configureApp(ctx context.Context, m config.Market, party *config.Party, object client.Object, spec *api.MarketAppSpec, rest func()) error {
	key, path := client.ObjectKeyFromObject(object), "market/passwords/"+object.GetName()
	var authorities []byte
	if m.CAFile != "" {
		var err error
		if authorities, err = os.ReadFile(m.CAFile); err != nil {
			return fmt.Errorf("market.caFile: %w", err)
		}
	}
	if party == nil {
		if err := d.objects.Get(ctx, key, object); err != nil || object.GetLabels()[configuredLabel] == "" {
			return client.IgnoreNotFound(err)
		}
	} else if err := d.storePassword(ctx, path, party.Password); err != nil {
		return fmt.Errorf("store the password of market.%s: %w", key.Name, err)
	}
	_, err := controllerutil.CreateOrPatch(ctx, d.objects, object, func() error {
		if spec.Suspend = true; party != nil {
			object.SetLabels(map[string]string{configuredLabel: "true"})
			*spec = m.Spec(*party, path, string(authorities))
			rest()
		}
		return nil
	})
	if err != nil {
		return fmt.Errorf("apply market.%s: %w", key.Name, err)
	}
	d.market.Retry(key)
	return nil
}

func (d *daemon) storePassword(ctx context.Context, path, password string) error {
	if password == config.InVault {
		return nil
	}
	return d.vault.Put(ctx, path, []byte(password))
}
