//go:build linux

package bidder

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"sync"
	"time"

	"github.com/berth/berth/appliance/internal/trade/app"
	"github.com/berth/berth/components/atproto"
	"github.com/berth/berth/components/atproto/market"
	"github.com/berth/berth/components/qemu"
	"github.com/berth/berth/internal/retry"
)

const (
	// lookEvery is how often a deal at rest is checked for its expiry.
	lookEvery   = 30 * time.Second
	maxAudience = 1024
)

// A tender is the goroutine of one deal.
type tender struct {
	wake chan struct{}
	// receipted is closed once the deal has its receipt, or never will.
	receipted chan struct{}
}

// Wake has a deal looked at now, as after a change in its guest. An id of another bidder's is ignored.
func (b *Bidder) Wake(id string) {
	b.Go(func(context.Context) {
		b.mu.Lock()
		defer b.mu.Unlock()
		if t := b.tenders[id]; t != nil && len(t.wake) == 0 {
			t.wake <- struct{}{}
			b.Changed()
		}
	})
}

// tend needs mu.
func (b *Bidder) tend(d deal) {
	for nsid, delivered := range d.Events {
		if !delivered {
			b.deliverEvent(d, nsid, atproto.Record{})
		}
	}
	if d.Closed {
		return
	}
	t := &tender{wake: make(chan struct{}, 1), receipted: make(chan struct{})}
	b.tenders[d.ID] = t
	b.Go(func(ctx context.Context) {
		b.run(atproto.Essential(ctx), d.ID, t)
		b.mu.Lock()
		defer b.mu.Unlock()
		delete(b.tenders, d.ID)
	})
}

func (b *Bidder) run(ctx context.Context, id string, t *tender) {
	receipted := sync.OnceFunc(func() { close(t.receipted) })
	defer receipted()
	defer b.Report(id, nil)
	delays := retry.Policy{First: 250 * time.Millisecond, Max: lookEvery}.Backoff()
	for ctx.Err() == nil {
		d, _ := b.deal(id)
		if d.Closed {
			return
		} else if d.Receipt.URI != "" {
			receipted()
		}
		var guest *qemu.Status
		if found, ok := b.machine.Get(id); ok {
			guest = &found
		}
		pause := lookEvery
		if step := d.next(guest, b.SafeNow()); step != wait {
			err := b.perform(ctx, d, guest, step)
			if err == nil {
				b.Report(id, nil)
				delays.Reset()
				continue
			}
			b.Report(id, fmt.Errorf("guest %s: %w", id, err))
			pause = delays.NextBackOff()
		}
		select {
		case <-ctx.Done():
		case <-t.wake:
		case <-time.After(pause):
		}
	}
}

func (b *Bidder) perform(ctx context.Context, d deal, guest *qemu.Status, step step) error {
	switch step {
	case noteEnd:
		if why := d.due(guest, b.SafeNow()); why != nil {
			return b.end(ctx, d.ID, *why)
		}
	case destroy:
		return b.free(ctx, d, guest)
	case writeReceipt:
		return b.writeReceipt(ctx, d)
	case reportEnd:
		return b.report(ctx, d, market.TerminatedNSID, market.Payload{Reason: d.End.Reason, Request: d.End.Request, ObservedAt: atproto.Timestamp(d.End.At)})
	case boot:
		return b.boot(ctx, d)
	case revive:
		return b.revive(ctx, d)
	case reportAddress:
		return b.report(ctx, d, market.OnNetworkNSID, market.Payload{Address: guest.Address})
	case reportKeys:
		payload := market.Payload{ObservedAt: atproto.Timestamp(b.Now())}
		for _, key := range guest.HostKeys {
			payload.Keys = append(payload.Keys, market.HostKey(key))
		}
		return b.report(ctx, d, market.HostKeysNSID, payload)
	}
	return nil
}

func (b *Bidder) free(ctx context.Context, d deal, guest *qemu.Status) (err error) {
	if d.keepsDisk(guest) {
		err = b.machine.Keep(d.ID, d.lastMoment())
	} else {
		err = b.machine.Destroy(d.ID)
	}
	if err != nil {
		return err
	}
	b.Log.Info("a guest has ended", "guest", d.ID, "reason", d.End.Reason)
	return b.update(ctx, d.ID, func(d *deal) { d.Freed = true })
}

// writeReceipt keeps a receipt that a crash left behind, and writes none for a requester that has given up.
func (b *Bidder) writeReceipt(ctx context.Context, d deal) error {
	receipt, err := b.Own(ctx, market.ReceiptNSID, market.ReceiptURI(b.DID, d.Accept).Key(), nil)
	if errors.Is(err, atproto.ErrNotFound) {
		if d.End != nil {
			return b.update(ctx, d.ID, (*deal).close)
		}
		if _, err = b.Fetch(ctx, d.Accept, market.AcceptNSID, nil); !atproto.Settled(err) {
			return err
		} else if err != nil || b.Now().Sub(d.AcceptedAt) > market.ReceiptWithin {
			return b.end(ctx, d.ID, ending{Reason: market.ReasonExpired})
		}
		receipt, err = b.PublishReceipt(ctx, market.Receipt{
			RFP: d.RFP, Bid: d.Bid, Accept: d.Accept, Payload: d.Papers.VM.Ref(), SubmitEvent: b.Service(), CreatedAt: atproto.Timestamp(b.Now()),
		}, d.Papers.Accept)
	}
	if err != nil {
		return err
	}
	return b.update(ctx, d.ID, func(d *deal) { d.Receipt = receipt.Ref() })
}

func (b *Bidder) boot(ctx context.Context, d deal) error {
	var vm market.VM
	if err := d.Papers.VM.Value.Decode(&vm); err != nil {
		return err
	}
	contract, err := json.Marshal(struct {
		Type   string         `json:"$type"`
		Accept atproto.Ref    `json:"accept"`
		RFP    atproto.Ref    `json:"rfp"`
		Bid    atproto.Ref    `json:"bid"`
		Config atproto.Record `json:"bid_config"`
		VM     atproto.Record `json:"vm"`
	}{market.AcceptNSID, d.Accept, d.RFP, d.Bid, d.Papers.Config, d.Papers.VM})
	if err != nil {
		return err
	}
	files, err := b.sponsor(d.lastMoment())
	if err != nil {
		return err
	}
	err = b.machine.Start(ctx, qemu.Spec{
		ID: d.ID, Hostname: d.Order.Role, CPUs: int(d.Order.CPUs), Memory: d.Order.MemoryMiB << 20, Disk: d.Order.DiskMiB << 20,
		UserData: []byte(vm.UserData), CA: []byte(b.Spec.Network.CABundle), ExpiresAt: d.lastMoment(),
		Files: append(files, qemu.File{Path: qemu.AcceptPath, Mode: 0o600, Content: contract}),
	})
	if errors.Is(err, qemu.ErrInvalid) {
		b.decline(d.Accept.URI, market.DeclinedUnservable, err.Error())
		return b.end(ctx, d.ID, ending{Reason: market.ReasonVMMExited})
	} else if err != nil {
		return err
	}
	b.Log.Info("a guest has started", "guest", d.ID, "requester", d.requester())
	return b.update(ctx, d.ID, func(d *deal) { d.StartedAt, d.Papers = b.SafeNow(), papers{} })
}

// releaseCheckTimeout bounds the look for a release, since a requester's PDS that is away must not keep its guest down.
const releaseCheckTimeout = 10 * time.Second

// revive starts a stopped guest again, unless its requester has released it while the bidder was away.
func (b *Bidder) revive(ctx context.Context, d deal) error {
	if err := b.takeWaitingRelease(ctx, d); err != nil && !errors.Is(err, atproto.ErrNotFound) {
		b.Log.Info("could not check whether a stopped guest was released", "guest", d.ID, "err", err)
	}
	if d, _ := b.deal(d.ID); d.End != nil {
		return nil
	}
	return b.machine.Revive(ctx, d.ID)
}

func (b *Bidder) takeWaitingRelease(ctx context.Context, d deal) error {
	ctx, cancel := context.WithTimeout(ctx, releaseCheckTimeout)
	defer cancel()
	_, key := market.EventKeys(market.DeleteNSID, d.Receipt.URI)
	event, err := b.Read(ctx, atproto.NewURI(d.requester(), market.EventNSID, key), nil)
	if err != nil {
		return err
	}
	return b.takeEvent(ctx, event)
}

// ReviveAll starts the stopped guests in the ledger of a bidder that does not run, unless their contracts are over.
func ReviveAll(ctx context.Context, ledger app.Ledger, machine *Machine, now time.Time) error {
	deals, err := app.Load[deal](ctx, ledger, dealPrefix)
	for id, d := range deals {
		if guest, ok := machine.Get(id); ok && d.next(&guest, now) == revive {
			err = errors.Join(err, machine.Revive(ctx, id))
		}
	}
	return err
}

func (b *Bidder) report(ctx context.Context, d deal, nsid string, payload market.Payload) error {
	event, err := b.PublishEvent(ctx, d.Receipt, nsid, payload)
	if err != nil {
		return err
	}
	err = b.update(ctx, d.ID, func(d *deal) {
		if d.Events[nsid] = false; nsid == market.TerminatedNSID {
			d.close()
		}
	})
	if err == nil {
		b.deliverEvent(d, nsid, event)
	}
	return err
}

// deliverEvent runs aside, so that a requester which is away delays nothing else. It reads an event that it is not given.
func (b *Bidder) deliverEvent(d deal, nsid string, event atproto.Record) {
	b.Go(func(ctx context.Context) {
		ctx = atproto.Essential(ctx)
		_, key := market.EventKeys(nsid, d.Receipt.URI)
		err := deliveryRetry().Do(ctx, 0, atproto.Settled, func() (err error) {
			if event.URI == "" {
				event, err = b.Own(ctx, market.EventNSID, key, nil)
			}
			return err
		})
		if err == nil {
			b.deliver(ctx, d.SubmitEvent, d.requester(), market.SubmitEvent, event)
			err = b.update(ctx, d.ID, func(d *deal) { d.Events[nsid] = true })
		}
		if err != nil && ctx.Err() == nil {
			b.Log.Warn("cannot deliver a published event; the bidder will try again when it restarts", "guest", d.ID, "err", err)
		}
	})
}

// ServeToken answers a guest's request for a workload token. It reports false if the guest is not this bidder's.
func (b *Bidder) ServeToken(id string, w http.ResponseWriter, r *http.Request) bool {
	d, ok := b.deal(id)
	switch audience := r.URL.Query().Get("audience"); {
	case !ok:
		return false
	case d.End != nil:
		http.Error(w, "the contract has ended", http.StatusForbidden)
	case audience == "" || len(audience) > maxAudience:
		http.Error(w, fmt.Sprintf("give an audience of 1 to %d bytes", maxAudience), http.StatusBadRequest)
	default:
		token, err := b.issuer.Issue(market.Subject(b.DID, d.requester(), d.Order.Role), audience, string(d.Accept.URI), b.Now())
		if err != nil {
			http.Error(w, "the token could not be signed", http.StatusInternalServerError)
			break
		}
		_, _ = io.WriteString(w, token) // the guest may have gone
	}
	return true
}
