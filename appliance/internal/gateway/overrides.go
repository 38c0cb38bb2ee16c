//go:build linux

package gateway

import (
	"context"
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

// tryOverrides has the control API judge each patch's values, so that the operator hears of a bad one before a tenant does.
func (p *pass) tryOverrides(ctx context.Context) error {
	for _, component := range slices.Sorted(maps.Keys(p.g.Spec.Overrides)) {
		meta := metav1.ObjectMeta{Namespace: p.g.Namespace, GenerateName: "trial-"}
		var trial client.Object
		var err error
		if component == quota.Clusters {
			c := &api.Cluster{ObjectMeta: meta}
			trial, err = c, quota.Override(p.g, component, &c.Spec)
		} else {
			r := &api.MarketRequester{ObjectMeta: meta}
			r.Spec.Account = api.MarketAccount{Handle: "trial.invalid", GrantRef: "trial"}
			trial, err = r, quota.Override(p.g, component, &r.Spec)
		}
		if err == nil {
			err = p.Objects.Create(ctx, trial, client.DryRunAll)
		}
		if apierrors.IsInvalid(err) {
			return failure{fmt.Errorf("overrides.%s: %s", component, causesOf(err))}
		} else if err != nil {
			return fmt.Errorf("try overrides.%s: %w", component, err)
		}
	}
	return nil
}

// causesOf leaves out the name of the trial, which is another each time.
func causesOf(invalid error) string {
	_, causes, _ := strings.Cut(invalid.Error(), "is invalid: ")
	return causes
}
