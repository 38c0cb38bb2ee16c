//go:build linux

package trade

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"k8s.io/apimachinery/pkg/types"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/appliance/internal/trade/requester"
	"github.com/berth/berth/components/vault"
)

func (m *Market) reconcileRequester(ctx context.Context, request reconcile.Request) (reconcile.Result, error) {
	r := new(api.MarketRequester)
	o := object{Object: r, kind: api.KindRequester, spec: &r.Spec.MarketAppSpec, status: &r.Status, waker: &m.requesters}
	contract := func(name string) types.NamespacedName {
		return types.NamespacedName{Namespace: request.Namespace, Name: name}
	}
	// Once the requester has started or gone, each of its contracts can go on.
	var waiting []api.ComputeContract
	defer func() {
		for _, c := range waiting {
			m.contracts.wake(contract(c.Name))
		}
	}()
	o.start = func(ctx context.Context, in *instance, _ func(string) error) error {
		options, _, err := m.join(ctx, in, o)
		if err != nil {
			return err
		}
		if waiting, err = m.contractsOf(ctx, r); err != nil {
			return err
		}
		in.requester, err = requester.Start(ctx, requester.Options{
			Options: options, Bidders: r.Spec.BidderDIDs, Contracts: waiting,
			Wake: func(name string) { m.contracts.wake(contract(name)) },
			Bundle: func(ctx context.Context, name string) ([]byte, error) {
				bundle, err := m.Vault.Get(ctx, bundlePath(contract(name)))
				if errors.Is(err, vault.ErrNotFound) {
					err = requester.ErrNoBundle
				}
				return bundle, err
			},
		})
		if err != nil {
			return err
		}
		if in.App = in.requester.App; in.site != nil {
			in.site.Serve(m.withDownloads(in.requester.Handler))
		}
		return nil
	}
	o.describe = func(*instance) {}
	o.retire = func(ctx context.Context, _ *instance) (_ int, err error) {
		waiting, err = m.contractsOf(ctx, r)
		for _, c := range waiting {
			if c.DeletionTimestamp == nil {
				err = errors.Join(err, client.IgnoreNotFound(m.Objects.Delete(ctx, &c)))
			}
		}
		return len(waiting), err
	}
	o.forget = func(context.Context) error { return nil }
	return m.reconcileApp(ctx, request, o)
}

func (m *Market) contractsOf(ctx context.Context, r *api.MarketRequester) ([]api.ComputeContract, error) {
	var list api.ComputeContractList
	if err := m.Objects.List(ctx, &list, client.InNamespace(r.Namespace)); err != nil {
		return nil, fmt.Errorf("list the contracts: %w", err)
	}
	return slices.DeleteFunc(list.Items, func(c api.ComputeContract) bool { return c.Spec.Requester != r.Name }), nil
}
