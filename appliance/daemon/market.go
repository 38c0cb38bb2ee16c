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
	"github.com/berth/berth/internal/bounded"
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
		Clock: d.clock, Size: api.Capacity{CPUs: int64(runtime.NumCPU()), MemoryMiB: int64(system.Totalram) * int64(system.Unit) >> 20},
		Guests: qemu.Options{
			Dir: d.state().Guests(), Cache: programs.Cache(d.CacheDir), Group: d.group.Child("guests"), Fabric: d.fabric,
			Range: d.claim.Range, FirstUser: d.claim.FirstUser + firstClusterUser, Program: program, Log: d.Log,
		},
	})
	if err == nil {
		d.onStop(d.market.Close)
		d.onStatus(d.describeGuests)
	}
	return err
}

// describeGuests adds the guests that do not run and, on a machine with a bidder, whether KVM works.
func (d *daemon) describeGuests(_ context.Context, status *api.Status) {
	status.Alerts = append(status.Alerts, d.market.Alerts()...)
	if len(status.Bidders) > 0 {
		status.Checks = append(status.Checks, d.checkKVM(d.cfg.Load()))
	}
}

// followMarket moves the configuration's passwords to the vault, and gives its apps and its gateway their specs.
func (d *daemon) followMarket(ctx context.Context, cfg *config.Config) (err error) {
	m := cfg.Market
	var authorities []byte
	if m.CAFile != "" {
		if authorities, err = bounded.File(m.CAFile); err != nil {
			return fmt.Errorf("market.caFile: %w", err)
		}
	}
	configureApp := func(party *config.Party, object client.Object, spec *api.MarketAppSpec, rest func()) error {
		setting, path := "market."+object.GetName(), "market/passwords/"+object.GetName()
		if party != nil && party.Password != config.InVault {
			if err := d.vault.Put(ctx, path, []byte(party.Password)); err != nil {
				return fmt.Errorf("store the password of %s: %w", setting, err)
			}
		}
		defer d.market.Retry(client.ObjectKeyFromObject(object))
		return d.configure(ctx, setting, object, &spec.Suspend, party != nil, func() {
			*spec = m.Spec(*party, path, string(authorities))
			rest()
		})
	}
	bidder := &api.MarketBidder{ObjectMeta: metav1.ObjectMeta{Namespace: api.OperatorNamespace, Name: "bidder"}}
	requester := &api.MarketRequester{ObjectMeta: metav1.ObjectMeta{Namespace: api.OperatorNamespace, Name: "requester"}}
	var seller *config.Party
	if m.Bidder != nil {
		seller = &m.Bidder.Party
	}
	return errors.Join(
		configureApp(seller, bidder, &bidder.Spec.MarketAppSpec, func() { bidder.Spec.Sell = m.Bidder.Sell.Spec() }),
		configureApp(m.Requester, requester, &requester.Spec.MarketAppSpec, func() {}),
		d.followGateway(ctx, cfg.Gateway, m.Access(string(authorities))))
}

// configure has describe give an object its spec, if a setting asks for it. An object whose setting has gone is
// suspended, since deleting it would end its contracts.
func (d *daemon) configure(ctx context.Context, setting string, object client.Object, suspend *bool, wanted bool, describe func()) error {
	if !wanted {
		if err := d.objects.Get(ctx, client.ObjectKeyFromObject(object), object); err != nil || object.GetLabels()[configuredLabel] == "" {
			return client.IgnoreNotFound(err)
		}
	}
	_, err := controllerutil.CreateOrPatch(ctx, d.objects, object, func() error {
		if *suspend = true; wanted {
			object.SetLabels(map[string]string{configuredLabel: "true"})
			describe()
		}
		return nil
	})
	if err != nil {
		return fmt.Errorf("apply %s: %w", setting, err)
	}
	return nil
}
