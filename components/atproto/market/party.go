package market

import (
	"context"
	"fmt"
	"log/slog"
	"net/http"
	"net/url"
	"strings"

	"github.com/bluesky-social/indigo/atproto/atcrypto"
	"github.com/bluesky-social/indigo/atproto/identity"
	"github.com/bluesky-social/indigo/atproto/syntax"

	"github.com/berth/berth/components/atproto"
	"github.com/berth/berth/components/atproto/xrpc"
)

// The methods.
const (
	SubmitRFP    = prefix + "market.submitRfp"
	SubmitBid    = prefix + "market.submitBid"
	SubmitAccept = prefix + "market.submitAccept"
	SubmitEvent  = prefix + "market.submitEvent"
	GetSecrets   = prefix + "compute.secrets.getSecrets"
)

// Fragment follows a bidder's DID in the audience of a requester's calls.
const Fragment = "#pdr_temp_market"

// RFPInput is the body of submitRfp.
type RFPInput struct {
	URI atproto.URI `json:"rfpUri"`
	CID string      `json:"rfpCid"`
}

// RFPOutput is the answer of submitRfp.
type RFPOutput struct {
	OK       bool      `json:"ok"`
	Name     string    `json:"name"`
	Phase    string    `json:"phase"`
	Declined *Declined `json:"declined,omitempty"`
}

// Declined says why no bid comes.
type Declined struct {
	Kind   string `json:"kind"`
	Reason string `json:"reason"`
}

// The kinds of Declined: full for now, and never.
const (
	DeclinedCapacity   = "capacity"
	DeclinedUnservable = "unservable"
)

// AcceptInput is the body of submitAccept.
type AcceptInput struct {
	URI atproto.URI `json:"acceptUri"`
	CID string      `json:"acceptCid"`
}

// AcceptOutput is the answer of submitAccept. The older generation needs the last three fields.
type AcceptOutput struct {
	OK bool   `json:"ok"`
	ID string `json:"id"`
	AcceptInput
	ReceiptURI  atproto.URI `json:"uri,omitempty"`
	ReceiptCID  string      `json:"cid,omitempty"`
	SubmitEvent string      `json:"submitEvent,omitempty"`
}

// RecordInput is the body of submitBid and submitEvent. A receiver fetches the record instead of trusting this copy.
type RecordInput struct {
	URI    atproto.URI   `json:"uri"`
	CID    string        `json:"cid"`
	Record atproto.Value `json:"record"`
}

// OK is the answer of submitBid and submitEvent.
type OK struct {
	OK bool `json:"ok"`
}

// Party is a bidder's or a requester's account, with the key that signs its records.
type Party struct {
	*atproto.Session
	// Origin is where peers reach the party. It is empty if they cannot.
	Origin string

	key    atcrypto.PrivateKey
	public atcrypto.PublicKey
	host   *url.URL
	// service is the role that the key is bound for.
	service string
}

// Join binds a signing key to the account. service is bidder_attestation or market_requester.
func Join(ctx context.Context, session *atproto.Session, key atcrypto.PrivateKey, service, origin string) (p *Party, err error) {
	p = &Party{Session: session, Origin: origin, key: key, service: service}
	if origin != "" && !IsIroh(origin) {
		if p.host, err = atproto.ParseOrigin(origin); err != nil {
			return nil, err
		}
	}
	if p.public, err = key.PublicKey(); err != nil {
		return nil, fmt.Errorf("load the signing key: %w", err)
	}
	name := p.public.DIDKey()
	// A start that fails later is tried again and again, and must not use up the account's writes.
	var found atproto.KeyBinding
	recordKey := atproto.KeyBindingURI(p.DID, name).Key()
	_, err = p.Own(ctx, atproto.KeyBindingNSID, recordKey, &found)
	if err == nil && found.KeyID == name && found.Challenge == p.DID && found.Service == service || !atproto.Settled(err) {
		return p, err
	}
	_, err = p.Put(ctx, atproto.KeyBindingNSID, recordKey, atproto.KeyBinding{KeyID: name, Challenge: p.DID, Service: service, CreatedAt: atproto.Now()})
	return p, err
}

// NewServer returns the party's XRPC server. It takes each audience that either generation sends.
func (p *Party) NewServer(log *slog.Logger) *atproto.Server {
	names := []string{p.DID}
	if p.host != nil {
		names = append(names, atproto.WebDID(p.host.Host), "did:web:"+p.host.Host, "did:web:"+p.host.Hostname())
	}
	var audiences []string
	for _, name := range names {
		audiences = append(audiences, name, name+Fragment, name+"#pdr_temp_compute_event")
	}
	server := p.Network.NewServer(audiences, log)
	if p.host != nil {
		did := atproto.WebDID(p.host.Host)
		server.Route("GET /.well-known/did.json", http.StatusOK, func(*http.Request) (any, error) {
			return identity.DIDDocument{DID: syntax.DID(did), VerificationMethod: []identity.DocVerificationMethod{
				{ID: did + "#attestation", Type: "Multikey", Controller: did, PublicKeyMultibase: p.public.Multibase()},
			}}, nil
		})
	}
	return server
}

// RenewBinding writes the binding of the signing key again, which shows that the account can write and leaves nothing behind.
func (p *Party) RenewBinding(ctx context.Context) error {
	binding := atproto.KeyBinding{KeyID: p.public.DIDKey(), Challenge: p.DID, Service: p.service, CreatedAt: atproto.Now()}
	_, err := p.Put(ctx, atproto.KeyBindingNSID, atproto.KeyBindingURI(p.DID, binding.KeyID).Key(), binding)
	return err
}

// Publish stores a struct as a record without a signature, or returns the record that has the key already.
func (p *Party) Publish(ctx context.Context, nsid, key string, fields any) (atproto.Record, error) {
	value, err := atproto.NewValue(nsid, fields)
	if err != nil {
		return atproto.Record{}, err
	}
	return p.Create(ctx, key, value)
}

// PublishSigned is Publish with a signature.
func (p *Party) PublishSigned(ctx context.Context, nsid, key string, fields any) (atproto.Record, error) {
	value, err := atproto.NewValue(nsid, fields)
	if err != nil {
		return atproto.Record{}, err
	}
	return p.createSigned(ctx, key, value)
}

func (p *Party) createSigned(ctx context.Context, key string, value atproto.Value) (atproto.Record, error) {
	issuers := []string{""}
	// The older generation knows no key bindings. It finds the key in the DID document of a second entry's issuer.
	if p.host != nil {
		issuers = append(issuers, atproto.WebDID(p.host.Host))
	}
	for _, issuer := range issuers {
		if err := atproto.Sign(value, p.key, p.DID, issuer); err != nil {
			return atproto.Record{}, err
		}
	}
	return p.Create(ctx, key, value)
}

// PublishReceipt stores the one receipt for an accept.
func (p *Party) PublishReceipt(ctx context.Context, receipt Receipt, accept atproto.Record) (atproto.Record, error) {
	value, err := atproto.NewValue(ReceiptNSID, receipt)
	if err != nil {
		return atproto.Record{}, err
	}
	if value["cid"], err = Binding(value, accept); err != nil {
		return atproto.Record{}, err
	}
	return p.createSigned(ctx, ReceiptURI(p.DID, accept.Ref()).Key(), value)
}

// PublishEvent stores a contract's one payload of a kind, and then the event that it returns.
func (p *Party) PublishEvent(ctx context.Context, receipt atproto.Ref, nsid string, payload Payload) (atproto.Record, error) {
	payloadKey, eventKey := EventKeys(nsid, receipt.URI)
	payload.CreatedAt = atproto.Now()
	stored, err := p.PublishSigned(ctx, nsid, payloadKey, payload)
	if err != nil {
		return atproto.Record{}, err
	}
	return p.PublishSigned(ctx, EventNSID, eventKey, Event{Receipt: receipt, Payload: stored.Ref(), CreatedAt: atproto.Now()})
}

// FetchPayload returns the payload of a verified event, once that is verified too.
func (p *Party) FetchPayload(ctx context.Context, author string, event Event) (payload Payload, err error) {
	if event.Payload.URI.Repo() != author {
		return payload, atproto.Invalid("the event's payload is not in the repo of %s", author)
	}
	_, err = p.FetchSigned(ctx, event.Payload, event.Payload.URI.Collection(), &payload)
	return payload, err
}

// Submit tells a peer of a bid or an event. service is an origin, or a service of a DID document as did#fragment.
func (p *Party) Submit(ctx context.Context, service, audience, method string, record atproto.Record) error {
	if did, fragment, ok := strings.Cut(service, "#"); ok && strings.HasPrefix(did, "did:") {
		peer, err := p.Identity(ctx, did)
		if err != nil {
			return err
		}
		service = peer.GetServiceEndpoint(fragment)
	}
	if EndpointAt(service).Origin() == "" {
		return atproto.Invalid("the peer's address %.100q is neither an origin like https://example.org nor an iroh ticket", service)
	}
	return p.Call(ctx, service, audience, method, RecordInput{URI: record.URI, CID: record.CID, Record: record.Value}, nil)
}

// CheckAuthor refuses a call about a record that is not the caller's own.
func CheckAuthor(caller string, uri atproto.URI) error {
	if err := uri.Check(); err != nil {
		return err
	}
	if uri.Repo() != caller {
		return xrpc.Forbidden("%s is not in the repo of the caller, %s", uri, caller)
	}
	return nil
}
