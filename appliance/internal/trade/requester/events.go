//go:build linux

package requester

import (
	"context"
	"encoding/base64"
	"slices"
	"time"

	"golang.org/x/crypto/ssh"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/appliance/internal/trade/app"
	"github.com/berth/berth/components/atproto"
	"github.com/berth/berth/components/atproto/market"
	"github.com/berth/berth/components/atproto/xrpc"
	"github.com/berth/berth/components/iroh"
	"github.com/berth/berth/components/link"
)

const maxHostKeys = 8

// news is a checked event. It goes into the ledger before its sender is answered, and from there into the status.
type news struct {
	Address  string    `json:"address,omitempty"`
	HostKeys []string  `json:"hostKeys,omitempty"`
	Reason   string    `json:"reason,omitempty"`
	ExitCode *int64    `json:"exitCode,omitempty"`
	At       time.Time `json:"at"`
}

func newsPrefix(receipt atproto.URI) string { return "news/" + string(receipt) + "/" }

func checkPayload(nsid string, payload market.Payload, now time.Time) (news, error) {
	n := news{At: now}
	switch nsid {
	case market.OnNetworkNSID:
		_, notLink := link.ParseTicket(payload.Address)
		if _, notIroh := iroh.ParseTicket(payload.Address); payload.Tag != "" || notLink != nil && notIroh != nil {
			return n, atproto.Invalid("the guest's address is tagged, or is not a ticket")
		}
		n.Address = payload.Address
	case market.HostKeysNSID:
		var types []string
		for _, reported := range payload.Keys {
			blob, _ := base64.StdEncoding.DecodeString(reported.PublicKey)
			key, err := ssh.ParsePublicKey(blob)
			if err != nil || key.Type() != reported.Type || ssh.FingerprintSHA256(key) != reported.Fingerprint || slices.Contains(types, key.Type()) || len(blob) > 4096 {
				return n, atproto.Invalid("a host key does not match its type and fingerprint, or its type is there twice")
			}
			types, n.HostKeys = append(types, key.Type()), append(n.HostKeys, key.Type()+" "+base64.StdEncoding.EncodeToString(blob))
		}
		if len(types) > maxHostKeys || !slices.Contains(types, ssh.KeyAlgoED25519) {
			return n, atproto.Invalid("expected at most %d host keys, with ssh-ed25519 among them", maxHostKeys)
		}
	default:
		n.Reason, n.ExitCode = app.Brief(payload.Reason), payload.ExitCode
		if at := atproto.ParseTime(payload.ObservedAt); !at.IsZero() && at.Before(now) && at.Unix() > 0 {
			n.At = at
		}
	}
	return n, nil
}

// takeEvent reads nothing for a stranger, or for an event that says what is known already. The record's value is not verified.
func (r *Requester) takeEvent(ctx context.Context, record atproto.Record) error {
	author := record.URI.Repo()
	if r.find(func(c *api.ComputeContract) bool { return c.Status.Contract.Winner == author }) == nil {
		return xrpc.Forbidden("%s is no party to an open contract", author)
	}
	var hint market.Event
	if record.Value.Decode(&hint) == nil {
		if c := r.withReceipt(hint.Receipt.URI); c != nil && c.Status.Contract.Winner == author && r.knows(ctx, c, hint.Payload.URI.Collection()) {
			return nil
		}
	}
	return r.Peers.Serve(ctx, author, func(ctx context.Context) (bool, error) { return r.fetchEvent(ctx, record) })
}

// fetchEvent reports whether the event is new.
func (r *Requester) fetchEvent(ctx context.Context, record atproto.Record) (bool, error) {
	var event market.Event
	if _, err := r.FetchSigned(ctx, record.Ref(), market.EventNSID, &event); err != nil {
		return false, err
	}
	c, nsid := r.withReceipt(event.Receipt.URI), event.Payload.URI.Collection()
	switch {
	case c == nil || c.Status.Contract.Receipt.CID != "" && c.Status.Contract.Receipt.CID != event.Receipt.CID:
		return false, atproto.Invalid("the event names no receipt of an open contract")
	case record.URI.Repo() != c.Status.Contract.Winner:
		return false, xrpc.Forbidden("%s is no party to this contract", record.URI.Repo())
	case nsid != market.OnNetworkNSID && nsid != market.HostKeysNSID && nsid != market.TerminatedNSID:
		return false, atproto.Invalid("events of the kind %.100q are not supported", nsid)
	case r.knows(ctx, c, nsid):
		return false, nil
	}
	heard, err := r.fetchNews(ctx, event)
	if err != nil {
		return false, err
	}
	return true, r.remember(ctx, c, nsid, heard)
}

// knows reports whether news of a kind is in the ledger.
func (r *Requester) knows(ctx context.Context, c *api.ComputeContract, kind string) bool {
	key := newsPrefix(receiptURI(c)) + kind
	known, _ := r.Ledger.Read(ctx, key) // the news is then read again, and storing it reports the fault
	return known[key] != nil
}

func (r *Requester) fetchNews(ctx context.Context, event market.Event) (news, error) {
	payload, err := r.FetchPayload(ctx, event.Receipt.URI.Repo(), event)
	if err != nil {
		return news{}, err
	}
	return checkPayload(event.Payload.URI.Collection(), payload, r.Now())
}

// readNews reads a bidder's event of a kind from its derived key.
func (r *Requester) readNews(ctx context.Context, receipt atproto.Ref, nsid string) (news, error) {
	var event market.Event
	_, key := market.EventKeys(nsid, receipt.URI)
	record, err := r.Read(ctx, atproto.NewURI(receipt.URI.Repo(), market.EventNSID, key), &event)
	if err == nil {
		err = r.Verify(ctx, record)
	}
	if err != nil {
		return news{}, err
	}
	if event.Receipt != receipt || event.Payload.URI.Collection() != nsid {
		return news{}, atproto.Invalid("%s is about something else", record.URI)
	}
	return r.fetchNews(ctx, event)
}

// remember keeps the first news of a kind. A later address or host key never replaces it.
func (r *Requester) remember(ctx context.Context, c *api.ComputeContract, kind string, heard news) error {
	r.noting.Lock()
	defer r.noting.Unlock()
	key := newsPrefix(receiptURI(c)) + kind
	if known, err := r.Ledger.Read(ctx, key); err != nil || len(known) > 0 {
		return err
	}
	defer r.wake(c.Name)
	return r.Ledger.Write(ctx, map[string]any{key: heard})
}
