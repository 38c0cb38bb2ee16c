//go:build linux

package trade

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"golang.org/x/sync/errgroup"
	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/appliance/internal/trade/app"
	"github.com/berth/berth/components/atproto/trust"
)

// The bounds on looking up the handles in one app's list of vouches.
const (
	maxHandlesShown = 256
	handlesTimeout  = 5 * time.Second
)

// Trust reads and writes the vouches of the running apps, for `berth market trust`.
type Trust struct{ Registry *Registry }

// operatorsOwn reports whether an app has a name, as named takes it, and an account of the operator's. A tenant's grant is only for renting.
func operatorsOwn(key appKey, spec api.MarketAppSpec, name string) bool {
	return spec.Account.GrantRef == "" && (name == "" || key.Name == name || key.String() == name)
}

// named returns the running apps that have a name or a namespace/name, or all of them for "".
func (t Trust) named(name string) ([]*instance, error) {
	apps := slices.DeleteFunc(t.Registry.List(), func(in *instance) bool { return !operatorsOwn(in.key, in.Spec, name) })
	if len(apps) == 0 {
		return nil, apierrors.NewBadRequest("no such bidder or requester is running: `berth market status` lists them")
	}
	slices.SortFunc(apps, func(a, b *instance) int { return strings.Compare(a.key.String(), b.key.String()) })
	return apps, nil
}

// Vouches lists whom the named apps vouch for.
func (t Trust) Vouches(ctx context.Context, name string) (list api.VouchList, err error) {
	apps, err := t.named(name)
	list.Items = []api.Vouch{}
	for _, in := range apps {
		dids, unread := trust.Vouched(ctx, in.Network, in.DID)
		handles, unloaded := in.Handles(ctx)
		if err := errors.Join(unread, unloaded); err != nil {
			return list, fmt.Errorf("%s: %w", in.key, err)
		}
		vouches := make([]api.Vouch, len(dids))
		for i, did := range dids {
			vouches[i] = in.vouch(did, handles)
		}
		in.addHandles(ctx, vouches[:min(len(vouches), maxHandlesShown)])
		list.Items = append(list.Items, vouches...)
	}
	return list, err
}

// vouch takes the accounts that handles mean to the app.
func (in *instance) vouch(did string, handles map[string]string) api.Vouch {
	listed := slices.ContainsFunc(in.Spec.Trust, func(account string) bool { return account == did || handles[account] == did })
	return api.Vouch{App: in.key.String(), Account: in.DID, Subject: did, Listed: listed}
}

// addHandles fills in the handles that can be verified in time.
func (in *instance) addHandles(ctx context.Context, vouches []api.Vouch) {
	ctx, cancel := context.WithTimeout(ctx, handlesTimeout)
	defer cancel()
	var verifying errgroup.Group
	verifying.SetLimit(32)
	for i := range vouches {
		verifying.Go(func() error {
			vouches[i].Handle = in.HandleOf(ctx, vouches[i].Subject)
			return nil
		})
	}
	_ = verifying.Wait() // none returns an error
}

// SetVouch makes the named apps vouch for a DID or a handle, or no longer, and returns the vouches in question.
func (t Trust) SetVouch(ctx context.Context, name, subject string, vouch bool) (list api.VouchList, err error) {
	if subject, err = api.ParseAccount(subject); err != nil {
		return list, apierrors.NewBadRequest(err.Error())
	}
	apps, err := t.named(name)
	for _, in := range apps {
		changed, err := in.setVouch(ctx, subject, vouch)
		if err != nil {
			return list, fmt.Errorf("%s: %w", in.key, err)
		}
		if vouch {
			in.Peers.Welcome(changed.Subject)
		}
		if list.Items = append(list.Items, changed); in.requester != nil {
			in.requester.Rediscover()
		}
	}
	return list, err
}

// setVouch adds a vouch for whoever has a handle now. It removes that of the account that had the handle when it got its vouch.
func (in *instance) setVouch(ctx context.Context, subject string, vouch bool) (changed api.Vouch, err error) {
	handles, err := in.Handles(ctx)
	if err != nil {
		return changed, err
	}
	did, former := subject, handles[subject]
	if former != "" && !vouch {
		did = former
	} else if api.IsHandle(subject) {
		if did, err = in.ResolveHandle(ctx, subject); err != nil {
			return changed, apierrors.NewBadRequest(app.Brief(fmt.Sprintf("resolve %s: %.300v; check the handle, or give the account's DID", subject, err)))
		}
		handles[subject] = did
	}
	if vouch {
		err = trust.Vouch(ctx, in.Session, did)
	} else {
		err = in.Delete(ctx, trust.VouchNSID, did)
	}
	if changed = in.vouch(did, handles); err != nil || !api.IsHandle(subject) {
		return changed, err
	}
	if changed.Handle = subject; former != did {
		changed.Former = former
	}
	// A removal must not bind the handle, or the next start would vouch for its account.
	if !vouch && former == "" {
		return changed, nil
	}
	// A handle that stays under trust must not come to mean another account at the next start.
	if !vouch && !slices.Contains(in.Spec.Trust, subject) {
		did = ""
	}
	return changed, in.BindHandle(ctx, subject, did)
}
