//go:build linux

package gateway

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/appliance/internal/quota"
)

// facts are what one reconcile has read. Each error stops only the steps that need what could not be read.
type facts struct {
	specErr, vaultErr error
	// referenced is the requester that spec.requesterRef names, or nil.
	referenced *api.MarketRequester

	accounts      []string
	requesters    map[api.RequesterRef]*api.MarketRequester
	requestersErr error

	clusters      []api.Cluster
	openContracts map[api.RequesterRef]int64
	allContracts  int64
	usageErr      error
}

func (r *Reconciler) observe(ctx context.Context, g *api.Gateway) (f facts) {
	if f.specErr = r.validate(ctx, g); f.specErr != nil || isStopped(g) {
		return f
	}
	if g.Spec.Profile == api.ProfileRequester {
		referenced := new(api.MarketRequester)
		if err := r.Objects.Get(ctx, client.ObjectKey{Namespace: g.Namespace, Name: g.Spec.RequesterRef.Name}, referenced); err != nil {
			return facts{specErr: client.IgnoreNotFound(err)}
		}
		// The requester's DID decides which clusters are the gateway's.
		g = g.DeepCopy()
		f.referenced, g.Status.DID = referenced, cmp.Or(referenced.Status.DID, g.Status.DID)
	}
	var errAccounts, errRequesters, errClusters, errContracts error
	f.vaultErr = r.Vault.Check(ctx)
	f.accounts, errAccounts = r.Servers.Accounts(ctx, g)
	f.requesters, errRequesters = requestersOf(ctx, r.Cache, g)
	f.clusters, errClusters = quota.ClustersOf(ctx, r.Cache, g)
	f.openContracts, f.allContracts, errContracts = quota.OpenContracts(ctx, r.Cache, g.UID)
	f.requestersErr, f.usageErr = errors.Join(errAccounts, errRequesters), errors.Join(errClusters, errContracts)
	return f
}

func (r *Reconciler) validate(ctx context.Context, g *api.Gateway) error {
	if err := quota.CheckGateway(g); err != nil {
		return quota.Invalid(err)
	}
	for _, name := range slices.Sorted(maps.Keys(g.Spec.Overrides)) {
		if err := r.dryRunOverride(ctx, g, name); apierrors.IsInvalid(err) {
			// The object's name is left out, because it differs each time.
			_, causes, _ := strings.Cut(err.Error(), "is invalid: ")
			return quota.Invalid(fmt.Errorf("overrides.%s: %s", name, causes))
		} else if err != nil {
			return fmt.Errorf("validate overrides.%s: %w", name, err)
		}
	}
	if dir := g.Spec.Options["downloads-dir"]; dir != "" {
		if _, err := r.Downloads.AgentIn(dir); err != nil {
			return quota.Invalid(fmt.Errorf("the option downloads-dir: %w", err))
		}
	}
	return nil
}

// dryRunOverride has the control API validate a patch's values, so that the operator learns of a bad one before a tenant does.
func (r *Reconciler) dryRunOverride(ctx context.Context, g *api.Gateway, name string) (err error) {
	meta := metav1.ObjectMeta{Namespace: g.Namespace, GenerateName: "trial-"}
	var trial client.Object
	if name == quota.Clusters {
		c := &api.Cluster{ObjectMeta: meta}
		trial, err = c, quota.Override(g, name, &c.Spec)
	} else {
		requester := &api.MarketRequester{ObjectMeta: meta}
		requester.Spec.Account = api.MarketAccount{Handle: "trial.invalid", GrantRef: "trial"}
		trial, err = requester, quota.Override(g, name, &requester.Spec)
	}
	if err != nil {
		return err
	}
	return r.Objects.Create(ctx, trial, client.DryRunAll)
}

func requestersOf(ctx context.Context, from client.Reader, g *api.Gateway) (map[api.RequesterRef]*api.MarketRequester, error) {
	var list api.MarketRequesterList
	if err := from.List(ctx, &list, client.MatchingLabels{api.GatewayLabel: string(g.UID)}); err != nil {
		return nil, fmt.Errorf("list the gateway's requesters: %w", err)
	}
	found := map[api.RequesterRef]*api.MarketRequester{}
	for i, r := range list.Items {
		found[api.RequesterRef{Namespace: r.Namespace, Name: r.Name}] = &list.Items[i]
	}
	return found, nil
}
