//go:build linux

package settings

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/berth/berth/appliance/internal/manifests"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/controller/controllerutil"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/appliance/config"
	"github.com/berth/berth/internal/bounded"
)

// configuredLabel marks the objects that the configuration describes.
const configuredLabel = api.Group + "/configured"

// Objects writes the objects that a configuration describes: clusters, a bidder, a requester and gateways.
type Objects struct {
	Client client.Client
	Vault  manifests.Vault
	// Market is told to try a bidder or a requester again, since a new password changes no object.
	Market interface{ Retry(client.ObjectKey) }
}

// createClusters makes the listed clusters that do not exist.
func (o Objects) createClusters(ctx context.Context, cfg *config.Config) error {
	for _, listed := range cfg.Clusters {
		cluster := api.NewCluster(listed.Name, listed.Owner)
		// The control API checks a new object before it sees that the name is taken, and may refuse a version that an earlier release took.
		if o.Client.Get(ctx, client.ObjectKeyFromObject(cluster), new(api.Cluster)) == nil {
			continue
		}
		cluster.Spec.Version, cluster.Spec.Nodes.Min, cluster.Spec.Vault = listed.Version, int32(listed.MinNodes), listed.Vault
		if listed.SleepAfter != 0 {
			cluster.Spec.SleepAfter = &metav1.Duration{Duration: time.Duration(listed.SleepAfter)}
		}
		cluster.Spec.Nodes.Local, cluster.Spec.SleepWorkloads = int32(listed.LocalNodes), listed.SleepWorkloads
		text, err := manifestsOf(listed)
		if err == nil {
			err = manifests.With(ctx, o.Vault, cluster, text, func() error { return o.Client.Create(ctx, cluster) })
		}
		if client.IgnoreAlreadyExists(err) != nil {
			return fmt.Errorf("create cluster %s: %w", listed.Name, err)
		}
	}
	return nil
}

// checkManifests refuses those of a cluster that does not exist yet. The files of the others need not be there any more.
func (o Objects) checkManifests(ctx context.Context, cfg *config.Config) error {
	for i, listed := range cfg.Clusters {
		if len(listed.Manifests) == 0 || o.Client.Get(ctx, client.ObjectKeyFromObject(api.NewCluster(listed.Name, listed.Owner)), new(api.Cluster)) == nil {
			continue
		}
		if _, err := manifestsOf(listed); err != nil {
			return fmt.Errorf("clusters[%d].manifests: %w", i, err)
		}
	}
	return nil
}

func manifestsOf(listed config.Cluster) (text string, err error) {
	pieces := slices.Clone(listed.Manifests)
	for i, piece := range pieces {
		if config.IsPath(piece) {
			if pieces[i], err = manifests.Read(piece); err != nil {
				return "", err
			}
		}
	}
	text = strings.Join(pieces, manifests.Separator)
	return text, manifests.Check(text, true)
}

// applyMarket moves the configuration's passwords to the vault, and gives its apps and its gateway their specs.
func (o Objects) applyMarket(ctx context.Context, cfg *config.Config) (err error) {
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
			if err := o.Vault.Put(ctx, path, []byte(party.Password)); err != nil {
				return fmt.Errorf("store the password of %s: %w", setting, err)
			}
		}
		defer o.Market.Retry(client.ObjectKeyFromObject(object))
		return o.configure(ctx, setting, object, &spec.Suspend, party != nil, func() {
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
		o.applyGateway(ctx, cfg.Gateway, m.Access(string(authorities))))
}

// applyGateway gives the configured gateway and its SSH gateway their specs.
func (o Objects) applyGateway(ctx context.Context, wanted *config.Gateway, network api.MarketAccess) error {
	g := &api.Gateway{ObjectMeta: metav1.ObjectMeta{Namespace: api.OperatorNamespace, Name: "gateway"}}
	ssh := &api.SshGateway{ObjectMeta: metav1.ObjectMeta{Namespace: api.OperatorNamespace, Name: "ssh"}}
	return errors.Join(
		o.configure(ctx, "gateway", g, &g.Spec.Suspend, wanted != nil, func() { g.Spec = wanted.Spec(network) }),
		o.configure(ctx, "gateway.ssh", ssh, &ssh.Spec.Suspend, wanted != nil && wanted.SSH != nil, func() { ssh.Spec = wanted.SSH.Spec(g.Name) }))
}

// configure creates or updates an object if its setting is present, and calls setSpec to fill it in. An object whose
// setting was removed is only suspended, since deleting it would end its contracts.
func (o Objects) configure(ctx context.Context, setting string, object client.Object, suspend *bool, wanted bool, setSpec func()) error {
	if !wanted {
		if err := o.Client.Get(ctx, client.ObjectKeyFromObject(object), object); err != nil || object.GetLabels()[configuredLabel] == "" {
			return client.IgnoreNotFound(err)
		}
	}
	_, err := controllerutil.CreateOrPatch(ctx, o.Client, object, func() error {
		*suspend = true // setSpec overwrites this
		if wanted {
			object.SetLabels(map[string]string{configuredLabel: "true"})
			setSpec()
		}
		return nil
	})
	if err != nil {
		return fmt.Errorf("apply %s: %w", setting, err)
	}
	return nil
}
