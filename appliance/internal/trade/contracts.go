//go:build linux

package trade

import (
	"context"
	"errors"
	"fmt"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/appliance/internal/trade/app"
	"github.com/berth/berth/appliance/internal/trade/requester"
)

func (m *Market) reconcileContract(ctx context.Context, request reconcile.Request) (reconcile.Result, error) {
	c := new(api.ComputeContract)
	if err := m.Objects.Get(ctx, request.NamespacedName, c); err != nil {
		return reconcile.Result{}, client.IgnoreNotFound(err)
	}
	err := m.hold(ctx, c)
	var again time.Duration
	if err == nil && !c.Status.Phase.Finished() {
		again, err = m.advance(ctx, c)
	}
	if err == nil && c.Status.Phase.Finished() {
		again, err = m.clear(ctx, c)
	}
	if apierrors.IsConflict(err) || errors.Is(err, context.Canceled) {
		return reconcile.Result{RequeueAfter: firstRetry}, nil
	} else if err != nil {
		return reconcile.Result{}, client.IgnoreNotFound(err)
	}
	return reconcile.Result{RequeueAfter: again}, nil
}

func requesterOf(c *api.ComputeContract) types.NamespacedName {
	return types.NamespacedName{Namespace: c.Namespace, Name: c.Spec.Requester}
}

func (m *Market) advance(ctx context.Context, c *api.ComputeContract) (time.Duration, error) {
	phase := c.Status.Phase
	save := func(ctx context.Context) error {
		err := m.Objects.Status().Update(ctx, c)
		if err == nil && phase != c.Status.Phase {
			phase = c.Status.Phase
			m.Log.Info("a contract changed", "contract", client.ObjectKeyFromObject(c).String(), "phase", phase, "message", c.Status.Message)
		}
		return err
	}
	if in := m.instance(appKey{requesterOf(c), api.KindRequester}); in != nil {
		return app.Do(ctx, in.App, func(ctx context.Context) (time.Duration, error) { return in.requester.Advance(ctx, c, save) })
	}
	var owner api.MarketRequester
	err := m.Objects.Get(ctx, requesterOf(c), &owner)
	gone := apierrors.IsNotFound(err)
	if err != nil && !gone {
		return 0, err
	}
	status, ending := &c.Status, c.Spec.Release || c.DeletionTimestamp != nil
	before := status.Message
	switch {
	case ending && status.Round.Number == 0 && status.Contract.Receipt.URI == "" && (c.Spec.Adopt == "" || !c.Spec.Release):
		status.Phase, status.Message = api.ContractReleased, "released"
	case ending && gone:
		status.Phase, status.Message = api.ContractFailed, "the requester is gone, so the release is not confirmed: a guest may run until its contract expires"
	case gone:
		status.Message = fmt.Sprintf("there is no MarketRequester %s in this namespace", c.Spec.Requester)
	default:
		status.Message = app.Brief("waiting for the requester: " + owner.Status.Message)
	}
	if status.Phase.Finished() {
		status.Contract.FinishedAt = new(metav1.NowMicro())
	} else if status.Phase == "" {
		status.Phase = api.ContractPending
	}
	if status.Message == before {
		return startRetry, nil
	}
	return startRetry, save(ctx)
}

// clear removes a finished contract's secrets at once, and the object when it is deleted or its time is up.
func (m *Market) clear(ctx context.Context, c *api.ComputeContract) (time.Duration, error) {
	if err := m.dropSecrets(ctx, client.ObjectKeyFromObject(c)); err != nil {
		return 0, err
	}
	var owner api.MarketRequester
	if err := m.Objects.Get(ctx, requesterOf(c), &owner); client.IgnoreNotFound(err) != nil {
		return 0, err
	}
	if err := requester.Forget(ctx, m.ledgers.Of(string(owner.UID)), c); err != nil {
		return 0, err
	}
	ttl, finished := c.Spec.TTLSecondsAfterFinished, c.Status.Contract.FinishedAt
	switch {
	case c.DeletionTimestamp != nil:
		return 0, m.letGo(ctx, c)
	case ttl == nil || finished == nil:
		return 0, nil
	}
	if left := finished.Add(time.Duration(*ttl) * time.Second).Sub(m.Clock.Now()); left > 0 {
		return left, nil
	}
	return 0, m.Objects.Delete(ctx, c, client.Preconditions{UID: &c.UID})
}
