//go:build linux

package inventory

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/appliance/internal/quota"
)

var errNoRequester = errors.New("there is no requester to rent nodes")

// Requester returns the requester that rents the cluster's nodes. If there is none it returns nil, and s.NoRequester says why.
func (st *Store) Requester(ctx context.Context, s *Snapshot) (requester *api.MarketRequester, err error) {
	var list api.MarketRequesterList
	if err := st.Objects.List(ctx, &list, client.InNamespace(s.Quota.Nodes.Requester.Namespace)); err != nil {
		return nil, fmt.Errorf("list the requesters: %w", err)
	}
	requester, s.NoRequester = chooseRequester(s.Cluster, s.Quota, list.Items)
	return requester, nil
}

// chooseRequester returns the one that the cluster names. For the operator's cluster it is otherwise a local market's, or else the configured one.
func chooseRequester(cluster *api.Cluster, settings quota.Settings, all []api.MarketRequester) (*api.MarketRequester, error) {
	const unusable, suspended, configured, preferred = 0, 1, 2, 3
	named := settings.Nodes.Requester
	rank := func(r api.MarketRequester) int {
		switch ref := (api.RequesterRef{Namespace: r.Namespace, Name: r.Name}); {
		case r.Name == "" || r.DeletionTimestamp != nil || (named.Name != "" || r.Labels[api.GatewayLabel] != "") && ref != named:
			return unusable
		case r.Spec.Suspend || r.Spec.Stopped:
			return suspended
		case ref == named || r.Labels[api.NetworkLabel] != "":
			return preferred
		case r.Namespace == api.OperatorNamespace || r.Labels[api.JoinedLabel] != "":
			return configured
		}
		return unusable
	}
	// The empty one ranks lowest, and stands in when there is none.
	switch best := slices.MaxFunc(append(all, api.MarketRequester{}), func(a, b api.MarketRequester) int { return rank(a) - rank(b) }); {
	case settings.Blocked != nil:
		return nil, fmt.Errorf("%w: %w", errNoRequester, settings.Blocked)
	case named.Name == "" && !cluster.MadeByOperator():
		return nil, fmt.Errorf("%w for this account: its cluster names none in spec.nodes.requester", errNoRequester)
	case rank(best) == suspended:
		return nil, fmt.Errorf("%w: %s/%s is suspended or stopped", errNoRequester, best.Namespace, best.Name)
	case rank(best) != unusable:
		return &best, nil
	case settings.NeedsGrant:
		return nil, fmt.Errorf("%w: they are rented with the owner's grant, so sign in to the gateway once, in a browser or with `berth login`", errNoRequester)
	case named.Name != "":
		return nil, fmt.Errorf("%w: %s/%s, which the cluster or its gateway names, does not exist", errNoRequester, named.Namespace, named.Name)
	}
	return nil, fmt.Errorf("%w: run `berth market up`, configure market.requester, or add a machine with `berth node token %s`", errNoRequester, cluster.Name)
}

// BootTimeout returns how long a requester's guests may take to boot. On a local market they may be emulated.
//
// A MarketNetwork labels the requesters and gateways that it creates, and a gateway's own requester has that gateway's name.
func (st *Store) BootTimeout(ctx context.Context, s *Snapshot, requester api.RequesterRef) (time.Duration, error) {
	if s.Config.BootTimeout != 0 {
		return time.Duration(s.Config.BootTimeout), nil
	}
	for _, app := range []client.Object{new(api.MarketRequester), new(api.Gateway)} {
		if err := st.Cache.Get(ctx, client.ObjectKey(requester), app); client.IgnoreNotFound(err) != nil {
			return 0, fmt.Errorf("read the requester: %w", err)
		}
		if labels := app.GetLabels(); labels[api.NetworkLabel] != "" || labels[api.JoinedLabel] != "" {
			return 10 * time.Minute, nil
		}
	}
	return 2 * time.Minute, nil
}
