//go:build linux

package requester

import (
	"context"
	"errors"
	"fmt"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/appliance/internal/trade/app"
	"github.com/berth/berth/components/atproto"
	"github.com/berth/berth/components/atproto/market"
)

const (
	// heldPoll is how often the bidder's repo is looked at for the end of a guest that is held.
	heldPoll = time.Minute
	// terminationPatience is how long vm.terminated is waited for once the bidder has taken vm.delete.
	terminationPatience = 30 * time.Second
)

// absorb copies what was heard into the status. Every so often it first looks in the bidder's repo.
func (p *pass) absorb(ctx context.Context, every time.Duration, kinds ...string) error {
	var unread error
	if p.Now().Sub(p.polledAt) >= every {
		p.polledAt, unread = p.Now(), p.poll(ctx, kinds)
	}
	heard, err := app.Load[news](ctx, p.Ledger, newsPrefix(receiptURI(p.c)))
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
	if unread != nil {
		p.Log.Debug("a bidder's repo could not be read", "contract", p.c.Name, "err", unread)
	}
	return nil
}

func (p *pass) poll(ctx context.Context, kinds []string) (failures error) {
	for _, nsid := range kinds {
		_, key := market.EventKeys(nsid, receiptURI(p.c))
		event, err := p.Read(ctx, atproto.NewURI(p.contract.Winner, market.EventNSID, key), nil)
		if err == nil {
			err = p.takeEvent(ctx, event.Ref())
		}
		if !errors.Is(err, atproto.ErrNotFound) {
			failures = errors.Join(failures, err)
		}
	}
	return failures
}

func (p *pass) follow(ctx context.Context) error {
	every, kinds := heldPoll, []string{market.TerminatedNSID}
	if p.status.Phase != api.ContractHeld {
		every = retryAfter
	}
	if p.contract.VMAddress == "" {
		kinds = append(kinds, market.OnNetworkNSID)
	}
	if p.contract.HostKeys == nil {
		kinds = append(kinds, market.HostKeysNSID)
	}
	if err := p.absorb(ctx, every, kinds...); err != nil || p.contract.Termination != nil {
		return err
	}
	timeout := seconds(p.c.Spec.VMReadyTimeoutSec)
	if p.contract.VMAddress == "" || p.contract.HostKeys == nil {
		if p.left(p.contract.ReceiptAt, timeout) <= 0 {
			return p.fail(api.OutcomeNetworkTimeout, "the guest did not report its address and host keys within %s of the receipt", timeout)
		}
		p.wait(retryAfter, "the guest is booting at %s", p.contract.Winner)
		return nil
	}
	if p.contract.ReportedAt == nil {
		p.contract.ReportedAt = p.stamp()
	}
	if p.c.Spec.Secrets && p.status.SecretsFetchedAt == nil && p.c.Spec.Adopt == "" {
		if p.left(p.contract.ReportedAt, timeout) <= 0 {
			return p.fail(api.OutcomeNetworkTimeout, "the guest did not fetch its secrets from %s within %s", p.Origin, timeout)
		}
		p.wait(retryAfter, "waiting for the guest to fetch its secrets")
		return nil
	}
	if p.status.Phase != api.ContractHeld {
		p.status.Phase, p.contract.Outcome, p.contract.HeldAt = api.ContractHeld, api.OutcomeComplete, p.stamp()
	}
	p.wait(heldPoll, "the guest runs at %s", p.contract.Winner)
	return nil
}

// release never gives up while the guest may run, since only the bidder's word or the contract's expiry ends it.
func (p *pass) release(ctx context.Context) (err error) {
	if err := p.absorb(ctx, time.Second, market.TerminatedNSID); err != nil || p.contract.Termination != nil {
		return err
	}
	if !p.toldAt.IsZero() {
		if p.Now().Sub(p.toldAt) >= terminationPatience {
			return p.finish(ctx)
		}
		p.wait(time.Second, "the bidder is destroying the guest")
		return nil
	}
	if p.deleteEvent.URI == "" {
		if p.deleteEvent, err = p.PublishEvent(ctx, ref(p.contract.Receipt), market.DeleteNSID, market.Payload{Reason: "released"}); err != nil {
			return err
		}
	}
	origin, err := p.origin(ctx, p.contract.Winner)
	if origin != "" {
		if err = p.Submit(ctx, origin, p.contract.Winner+market.Fragment, market.SubmitEvent, p.deleteEvent); err == nil {
			p.toldAt = p.Now()
			return nil
		}
	}
	if expiry := p.c.Spec.ExpiresAt; p.left(p.contract.ReceiptAt, market.Lifetime+market.Grace) <= 0 && (expiry == nil || p.Now().Sub(expiry.Time) > market.Grace) {
		_ = p.fail(p.contract.Outcome, "%s never confirmed the release, and the contract has expired", p.contract.Winner)
		return p.finish(ctx)
	}
	pause := min(time.Second<<min(p.releaseTries, 5), 30*time.Second)
	if p.releaseTries++; err != nil {
		p.wait(pause, "vm.delete is published, and the bidder has not taken it: %v", err)
	} else {
		p.wait(pause, "vm.delete is published: waiting for the bidder to hear it")
	}
	return nil
}

// finish keeps the records of a deal that was closed, and withdraws those of one that was not.
func (p *pass) finish(ctx context.Context) error {
	if p.contract.Receipt.URI == "" {
		if err := p.withdraw(ctx); err != nil {
			return err
		}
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

// adopt holds a guest that this account rented before. A failure leaves that guest alone.
func (p *pass) adopt(ctx context.Context) error {
	found, err := p.inspect(ctx, atproto.URI(p.c.Spec.Adopt))
	if !atproto.Settled(err) {
		return err
	} else if err != nil {
		return p.fail(api.OutcomeReceiptInvalid, "the guest cannot be adopted: %v", err)
	}
	p.status.Phase, *p.contract = api.ContractRequesting, found
	return nil
}

func (p *pass) inspect(ctx context.Context, uri atproto.URI) (found api.Contract, err error) {
	var receipt market.Receipt
	record, err := p.Read(ctx, uri, &receipt)
	if err != nil {
		return found, err
	}
	if uri.Collection() != market.ReceiptNSID || receipt.Accept.URI.Repo() != p.DID || receipt.Bid.URI.Repo() != uri.Repo() {
		return found, atproto.Invalid("%s is not a bidder's receipt for %s", uri, p.DID)
	}
	if other := p.withReceipt(uri); other != nil {
		return found, atproto.Invalid("the contract %s holds it", other.Name)
	}
	if err := p.checkReceipt(ctx, record, receipt.Accept); err != nil {
		return found, err
	}
	for nsid, author := range map[string]string{market.DeleteNSID: p.DID, market.TerminatedNSID: uri.Repo()} {
		_, key := market.EventKeys(nsid, uri)
		if _, err := p.Read(ctx, atproto.NewURI(author, market.EventNSID, key), nil); err == nil {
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
		heard, err := p.readNews(ctx, record.Ref(), nsid)
		if err != nil {
			return found, fmt.Errorf("the guest has not reported: %w", err)
		}
		found.HostKeys, found.VMAddress = append(found.HostKeys, heard.HostKeys...), heard.Address
	}
	return found, nil
}
