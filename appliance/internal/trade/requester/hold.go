//go:build linux

package requester

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/appliance/internal/trade/app"
	"github.com/berth/berth/components/atproto"
	"github.com/berth/berth/components/atproto/market"
	"github.com/berth/berth/internal/retry"
)

const (
	// terminationTimeout is how long vm.terminated is waited for once the bidder has taken vm.delete.
	terminationTimeout = 30 * time.Second
)

// adopt holds a guest that this account rented before. A failure leaves that guest alone.
func (p *progress) adopt(ctx context.Context) error {
	found, err := p.inspect(ctx, atproto.URI(p.c.Spec.Adopt))
	if !atproto.Settled(err) {
		return err
	} else if err != nil {
		return p.fail(api.OutcomeReceiptInvalid, "the guest cannot be adopted: %v", err)
	}
	p.status.Phase, *p.contract = api.ContractRequesting, found
	return nil
}

func (p *progress) inspect(ctx context.Context, uri atproto.URI) (found api.Contract, err error) {
	var receipt market.Receipt
	record, err := p.r.Read(ctx, uri, &receipt)
	if err != nil {
		return found, err
	}
	if uri.Collection() != market.ReceiptNSID || receipt.Accept.URI.Repo() != p.r.DID || receipt.Bid.URI.Repo() != uri.Repo() {
		return found, atproto.Invalid("%s is not a bidder's receipt for %s", uri, p.r.DID)
	}
	if other := p.r.withReceipt(uri); other != nil {
		return found, atproto.Invalid("it belongs to the contract %s", other.Name)
	}
	if err := p.checkReceipt(ctx, record, receipt.Accept); err != nil {
		return found, err
	}
	for nsid, author := range map[string]string{market.DeleteNSID: p.r.DID, market.TerminatedNSID: uri.Repo()} {
		_, key := market.EventKeys(nsid, uri)
		if _, err := p.r.Read(ctx, atproto.NewURI(author, market.EventNSID, key), nil); err == nil {
			return found, atproto.Invalid("its contract has ended")
		} else if !errors.Is(err, atproto.ErrNotFound) {
			return found, err
		}
	}
	found = api.Contract{
		RFP: stored(receipt.RFP), Bid: stored(receipt.Bid), Accept: stored(receipt.Accept), Receipt: stored(record.Ref()),
		Winner: uri.Repo(), StartedAt: p.stamp(), ReceiptAt: p.stamp(),
	}
	if p.c.Spec.Release {
		return found, nil
	}
	for _, nsid := range []string{market.HostKeysNSID, market.OnNetworkNSID} {
		heard, err := p.r.readNews(ctx, record.Ref(), nsid)
		if err != nil {
			return found, fmt.Errorf("the guest has not reported: %w", err)
		}
		found.HostKeys, found.VMAddress = append(found.HostKeys, heard.HostKeys...), heard.Address
	}
	return found, nil
}

// absorb copies what was heard into the status.
func (p *progress) absorb(ctx context.Context) error {
	heard, err := app.Load[news](ctx, p.r.Ledger, newsPrefix(receiptURI(p.c)))
	if err != nil {
		return err
	}
	if address, ok := heard[market.OnNetworkNSID]; ok {
		p.contract.VMAddress = address.Address
	}
	if keys, ok := heard[market.HostKeysNSID]; ok {
		p.contract.HostKeys = keys.HostKeys
	}
	if end, ok := heard[market.TerminatedNSID]; ok {
		p.contract.Termination = &api.Termination{Reason: end.Reason, ExitCode: end.ExitCode, At: metav1.NewTime(end.At.Truncate(time.Second))}
	}
	if fetch, ok := heard[market.GetSecrets]; ok {
		p.status.SecretsFetchedAt = new(metav1.NewTime(fetch.At.Truncate(time.Second)))
	}
	return nil
}

func (p *progress) follow(ctx context.Context) error {
	timeout := seconds(p.c.Spec.VMReadyTimeoutSec)
	if p.status.Phase == api.ContractHeld {
		p.pollEnd(ctx, heldPoll)
	} else {
		p.pollReports(ctx, p.overdue(p.contract.ReceiptAt, timeout))
		p.pollEnd(ctx, bootingEndPoll)
	}
	if err := p.absorb(ctx); err != nil || p.contract.Termination != nil {
		return err
	}
	if p.contract.VMAddress == "" || p.contract.HostKeys == nil {
		if p.overdue(p.contract.ReceiptAt, timeout) {
			return p.fail(api.OutcomeNetworkTimeout, "the guest did not report its address and host keys within %s of the receipt", timeout)
		}
		p.wait(retryAfter, "the guest is booting at %s", p.contract.Winner)
		return nil
	}
	if p.contract.ReportedAt == nil {
		p.contract.ReportedAt = p.stamp()
	}
	if p.c.Spec.Secrets && p.status.SecretsFetchedAt == nil && p.c.Spec.Adopt == "" {
		if p.overdue(p.contract.ReportedAt, timeout) {
			return p.fail(api.OutcomeNetworkTimeout, "the guest did not fetch its secrets from %s within %s", p.r.Origin, timeout)
		}
		p.wait(retryAfter, "waiting for the guest to fetch its secrets")
		return nil
	}
	// The bidder ends the guest after one grace, and has another to say so.
	if p.expired(p.contract.ReceiptAt, 2*market.Grace) {
		return p.fail(p.contract.Outcome, "the contract has expired, and %s never reported the guest's end", p.contract.Winner)
	}
	if p.status.Phase != api.ContractHeld {
		p.status.Phase, p.contract.Outcome, p.contract.HeldAt = api.ContractHeld, api.OutcomeComplete, p.stamp()
	}
	p.wait(heldPoll, "the guest runs at %s", p.contract.Winner)
	return nil
}

// overdue reports whether a booting guest has missed its time. That starts anew with the requester, because
// a guest cannot reach a requester that is away, and one on the same machine is stopped with it.
func (p *progress) overdue(since *metav1.MicroTime, timeout time.Duration) bool {
	return p.left(since, timeout) <= 0 && p.r.SafeNow().Sub(p.r.startedAt) >= timeout
}

// expired reports whether a contract that began at some time has been over for a grace, by any bidder's reckoning.
func (p *progress) expired(began *metav1.MicroTime, grace time.Duration) bool {
	asked := p.c.Spec.ExpiresAt
	return p.left(began, market.Lifetime+grace) <= 0 && (asked == nil || p.r.SafeNow().Sub(asked.Time) > grace)
}

// release never gives up while the guest may run, since only the bidder's word or the contract's expiry ends it.
func (p *progress) release(ctx context.Context) (err error) {
	p.pollEnd(ctx, retryAfter)
	if err := p.absorb(ctx); err != nil || p.contract.Termination != nil {
		return err
	}
	if !p.toldAt.IsZero() {
		if p.r.Now().Sub(p.toldAt) >= terminationTimeout {
			return p.finish(ctx)
		}
		p.wait(time.Second, "the bidder is destroying the guest")
		return nil
	}
	if p.deleteEvent.URI == "" {
		if p.deleteEvent, err = p.r.PublishEvent(ctx, ref(p.contract.Receipt), market.DeleteNSID, market.Payload{Reason: "released"}); err != nil {
			return err
		}
	}
	bidder, event := p.contract.Winner, p.deleteEvent
	called, err := p.r.tell(ctx, bidder, func(ctx context.Context, origin string) error {
		return p.r.Submit(ctx, origin, bidder+market.Fragment, market.SubmitEvent, event)
	})
	p.noteAttempt(err)
	if called && err == nil {
		p.toldAt = p.r.Now()
		return nil
	}
	if p.expired(p.contract.ReceiptAt, market.Grace) {
		_ = p.fail(p.contract.Outcome, "%s never confirmed the release, and the contract has expired", p.contract.Winner)
		return p.finish(ctx)
	}
	p.releaseTries++
	pause := retry.Policy{First: time.Second, Max: 30 * time.Second}.Delay(p.releaseTries)
	if err != nil {
		p.wait(pause, "vm.delete is published, and cannot be delivered to the bidder: %v", err)
	} else {
		p.wait(pause, "vm.delete is published: waiting for the bidder to read it")
	}
	return nil
}

func (p *progress) noteAttempt(err error) {
	last := cmp.Or(p.status.Release, &api.Release{StartedAt: metav1.NewTime(p.r.Now())})
	p.status.Release = &api.Release{StartedAt: last.StartedAt, Attempts: last.Attempts + 1}
	if err != nil {
		p.status.Release.LastError = app.Brief(err.Error())
	}
}

// finish keeps the records of a deal that was closed, and withdraws those of one that was not.
func (p *progress) finish(ctx context.Context) error {
	if p.contract.Receipt.URI == "" {
		if err := p.withdraw(ctx); err != nil {
			return err
		}
	}
	if err := p.unlistAudiences(ctx); err != nil {
		return err
	}
	switch end := p.contract.Termination; {
	case p.contract.Failure != "":
		p.status.Phase, p.status.Message = api.ContractFailed, p.contract.Failure
	case end != nil && p.contract.HeldAt == nil && !ending(p.c):
		p.status.Phase = api.ContractFailed
		p.say("the guest ended before it was ready: %s", end.Reason)
	case end != nil:
		p.status.Phase = api.ContractReleased
		p.say("the guest is gone: %s", end.Reason)
	default:
		p.status.Phase, p.status.Message = api.ContractReleased, "released"
	}
	p.contract.FinishedAt = p.stamp()
	return nil
}

// Forget drops what was heard about a finished contract.
func Forget(ctx context.Context, ledger app.Ledger, c *api.ComputeContract) error {
	entries := map[string]any{}
	for _, kind := range []string{market.OnNetworkNSID, market.HostKeysNSID, market.TerminatedNSID, market.GetSecrets} {
		entries[newsPrefix(receiptURI(c))+kind] = nil
	}
	return ledger.Write(ctx, entries)
}
