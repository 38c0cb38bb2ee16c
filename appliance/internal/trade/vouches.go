//go:build linux

package trade

import (
	"context"
	"fmt"
	"slices"
	"strings"

	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/components/atproto/trust"
)

// Trust reads and writes the vouches of the running apps, for `berth market trust`.
type Trust struct{ Registry *Registry }

// named returns the running apps that have a name or a namespace/name, or all of them for "".
func (t Trust) named(name string) ([]*instance, error) {
	apps := slices.DeleteFunc(t.Registry.List(), func(in *instance) bool {
		// A tenant's grant is for renting, and not for the operator to vouch with.
		return in.Spec.Account.GrantRef != "" || name != "" && in.key.Name != name && in.key.String() != name
	})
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
		dids, err := trust.Vouched(ctx, in.Network, in.DID)
		if err != nil {
			return list, fmt.Errorf("%s: %w", in.key, err)
		}
		for _, did := range dids {
			list.Items = append(list.Items, in.vouch(did))
		}
	}
	return list, err
}

func (in *instance) vouch(did string) api.Vouch {
	return api.Vouch{App: in.key.String(), Account: in.DID, Subject: did, Listed: slices.Contains(in.Spec.Trust, did)}
}

// SetVouch makes the named apps vouch for a DID or a handle, or no longer, and returns the vouches in question.
func (t Trust) SetVouch(ctx context.Context, name, subject string, vouch bool) (list api.VouchList, err error) {
	apps, err := t.named(name)
	for _, in := range apps {
		did := subject
		if !strings.HasPrefix(subject, "did:") {
			found, err := in.Identity(ctx, strings.TrimPrefix(subject, "@"))
			if err != nil {
				return list, apierrors.NewBadRequest(err.Error() + "; give the account's DID")
			}
			did = found.DID.String()
		}
		if err := api.CheckDID(did); err != nil {
			return list, apierrors.NewBadRequest(err.Error())
		}
		if vouch {
			err = trust.Vouch(ctx, in.Session, did)
		} else {
			err = in.Delete(ctx, trust.VouchNSID, did)
		}
		if err != nil {
			return list, fmt.Errorf("%s: %w", in.key, err)
		}
		if list.Items = append(list.Items, in.vouch(did)); in.requester != nil {
			in.requester.Rediscover()
		}
	}
	return list, err
}
