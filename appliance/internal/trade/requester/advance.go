//go:build linux

package requester

import (
	"context"
	"fmt"
	"time"

	"k8s.io/apimachinery/pkg/api/equality"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/appliance/internal/trade/app"
	"github.com/berth/berth/components/atproto"
)

// retryAfter is the pause after a step that failed, and between looks for a receipt. It grows to maxRetryAfter while that lasts.
const retryAfter, maxRetryAfter = 2 * time.Second, 15 * time.Second

// progress is the state of one call of Advance. Each step changes the status, or sets rest, the time to the next call.
type progress struct {
	*watch
	r        *Requester
	c        *api.ComputeContract
	status   *api.ComputeContractStatus
	contract *api.Contract
	rest     time.Duration
}

type step int

const (
	adopt step = iota
	standBy
	openRound
	publish
	collect
	accept
	awaitReceipt
	follow
	release
	finish
)

// ending reports whether the contract is to be given up.
func ending(c *api.ComputeContract) bool {
	return c.Spec.Release || c.DeletionTimestamp != nil || c.Status.Phase == api.ContractReleasing
}

// next picks an open contract's step. Once a bid is chosen, even a contract that is to end must learn
// whether a receipt came of it, or a guest could be left behind.
func next(c *api.ComputeContract, suspended bool) step {
	switch contract := c.Status.Contract; {
	case contract.Termination != nil:
		return finish
	case contract.Receipt.URI != "" && ending(c):
		return release
	case contract.Receipt.URI != "":
		return follow
	case contract.Accept.URI != "":
		return awaitReceipt
	case contract.Bid.URI != "":
		return accept
	case c.Spec.Adopt != "" && c.Spec.Release && contract.Failure == "":
		return adopt // in order to release it
	case ending(c):
		return finish
	case c.Spec.Adopt != "":
		return adopt
	case suspended:
		return standBy
	case c.Status.Round.Key == "":
		return openRound
	case contract.RFP.URI == "":
		return publish
	}
	return collect
}

// Advance takes a contract as far as it goes now, and returns when to call again; zero means never.
// save stores c's status. Calls for one contract must not overlap, and each must get the status as it is stored.
func (r *Requester) Advance(ctx context.Context, c *api.ComputeContract, save func(context.Context) error) (time.Duration, error) {
	p := &progress{r: r, watch: r.track(c), c: c, status: &c.Status, contract: &c.Status.Contract}
	for !c.Status.Phase.Finished() {
		before := c.Status.DeepCopy()
		if ending(c) {
			c.Status.Phase = api.ContractReleasing
		}
		p.rest = 0
		step := next(c, r.Spec.Suspend)
		err := p.perform(ctx, step)
		if ctx.Err() != nil {
			return retryAfter, ctx.Err()
		} else if err != nil {
			c.Status = *before
			p.wait(retryAfter, "trying again: %v", err)
		}
		p.slowDown(step, err != nil || step == awaitReceipt && p.rest > 0)
		if !equality.Semantic.DeepEqual(*before, c.Status) {
			if err := save(ctx); err != nil {
				return retryAfter, err
			}
			r.track(c)
		}
		if p.rest > 0 {
			return p.rest, nil
		}
	}
	return 0, nil
}

// slowDown lengthens the pause of a step that is stuck, since each try costs requests of a PDS's limit.
func (p *progress) slowDown(step step, stuck bool) {
	if now := p.r.Now(); !stuck {
		p.stuckSince = time.Time{}
	} else if p.stuckSince.IsZero() || p.stuckAt != step {
		p.stuckAt, p.stuckSince = step, now
	} else {
		p.rest = max(p.rest, min(now.Sub(p.stuckSince)/4, maxRetryAfter))
	}
}

func (p *progress) perform(ctx context.Context, step step) error {
	// From the choice of a bid on, a guest may depend on each step. That of a held contract only looks for its end.
	if step >= accept && (step != follow || p.status.Phase != api.ContractHeld) {
		ctx = atproto.Essential(ctx)
	}
	return [...]func(context.Context) error{
		adopt: p.adopt, standBy: p.standBy, openRound: p.openRound, publish: p.publish, collect: p.collect, accept: p.accept,
		awaitReceipt: p.awaitReceipt, follow: p.follow, release: p.release, finish: p.finish,
	}[step](ctx)
}

func (p *progress) say(format string, args ...any) {
	p.status.Message = app.Brief(fmt.Sprintf(format, args...))
}

func (p *progress) wait(rest time.Duration, format string, args ...any) {
	p.rest = max(rest, time.Millisecond)
	p.say(format, args...)
}

// fail makes the contract end as Failed, once what it holds is given back.
func (p *progress) fail(outcome, format string, args ...any) error {
	p.say(format, args...)
	p.status.Phase, p.contract.Outcome, p.contract.Failure = api.ContractReleasing, outcome, p.status.Message
	return nil
}

func (p *progress) stamp() *metav1.MicroTime {
	return new(metav1.NewMicroTime(p.r.SafeNow().Truncate(time.Microsecond)))
}

// left returns how much remains of a span that began at a time.
func (p *progress) left(since *metav1.MicroTime, span time.Duration) time.Duration {
	if since == nil {
		return 0
	}
	return since.Add(span).Sub(p.r.SafeNow())
}

func seconds(n int64) time.Duration { return time.Duration(n) * time.Second }
