//go:build linux

// Package requester rents VMs on the compute market.
//
// A contract's status is all that it needs to go on: Advance stores each choice there before it publishes what
// follows from it, and every record has a key that the status gives. So a restart rents nothing twice.
package requester

import (
	"context"
	"net/http"
	"slices"
	"sync"
	"time"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/appliance/internal/trade/app"
	"github.com/berth/berth/components/atproto"
	"github.com/berth/berth/components/atproto/market"
)

// Options are what a requester is made from.
type Options struct {
	app.Options
	// Name is the namespace and the name of its object.
	Name string
	// Bidders are asked for every contract.
	Bidders []string
	// Contracts are the requester's as they are stored now.
	Contracts []api.ComputeContract
	// Bundle returns a contract's secrets, as JSON.
	Bundle func(ctx context.Context, contract string) ([]byte, error)
	// Wake asks for a call of Advance. It must not block.
	Wake func(contract string)
}

// Requester is a running requester.
type Requester struct {
	*app.App
	// Handler serves its origin.
	Handler http.Handler

	name      string
	bidders   []string
	bundle    func(ctx context.Context, contract string) ([]byte, error)
	wake      func(contract string)
	startedAt time.Time
	// strangers bounds the calls by iroh to bidders that nobody vouches for, whose silence would otherwise hold every dumbpipe.
	strangers turns

	mu      sync.Mutex
	watches map[string]*watch
	// noting makes the first event of a kind the one that counts.
	noting sync.Mutex

	discovering sync.Mutex
	search      *search
}

// A watch is what is known of an open contract beyond its status. A restart loses it, and that only costs time.
type watch struct {
	// contract and auction need mu. The contract is a copy that no one changes.
	contract *api.ComputeContract
	auction  *auction

	// The rest belongs to Advance.
	refusal, undelivered error
	withdrawnAt, toldAt  time.Time
	// polledAt and endPolledAt are the last looks for a guest's report and for its end.
	polledAt, endPolledAt time.Time
	// stuckAt is a step that has waited or failed since stuckSince.
	stuckAt      step
	stuckSince   time.Time
	releaseTries int
	deleteEvent  atproto.Record
}

// Start listens for the peers of the open contracts.
func Start(ctx context.Context, o Options) (*Requester, error) {
	r := &Requester{App: app.New(o.Options), name: o.Name, bidders: o.Bidders, bundle: o.Bundle, wake: o.Wake, watches: map[string]*watch{}}
	r.startedAt, r.strangers = r.SafeNow(), make(turns, 16)
	for i := range o.Contracts {
		r.track(&o.Contracts[i])
	}
	server := r.NewServer(r.Log)
	r.Handler = server
	server.Route("GET /xrpc/"+market.GetSecrets+"/{contract}", http.StatusOK, r.getSecrets)
	if r.Calls() {
		atproto.Procedure(server, market.SubmitBid, http.StatusOK, r.Submissions(r.hearBid))
		atproto.Procedure(server, market.SubmitEvent, http.StatusOK, r.Submissions(r.takeEvent))
	}
	if err := r.VouchForListed(atproto.Essential(ctx)); err != nil {
		r.Close()
		return nil, err
	}
	r.Go(r.WelcomeVouched)
	// Polls find whatever the streams miss.
	if err := r.Listen(ctx, app.Listener{Concerns: r.concerns, Hear: r.hear, Missed: func() {}}); err != nil {
		r.Close()
		return nil, err
	}
	return r, nil
}

// track makes a contract's stored state the one that peers' records are matched with.
func (r *Requester) track(c *api.ComputeContract) *watch {
	r.mu.Lock()
	defer r.mu.Unlock()
	w := r.watches[c.Name]
	if w == nil || w.contract.UID != c.UID {
		w = new(watch)
	}
	// A bidder that is no longer left out is asked at once.
	reask := w.contract != nil && !slices.Equal(w.contract.Spec.DenyBidderDIDs, c.Spec.DenyBidderDIDs)
	w.contract, r.watches[c.Name] = c.DeepCopy(), w
	if a := w.auction; a != nil && (reask || a.rfp != ref(c.Status.Contract.RFP) || c.Status.Contract.Receipt.URI != "" || c.Status.Phase.Finished()) {
		a.cancel()
		w.auction = nil
	}
	if c.Status.Phase.Finished() {
		delete(r.watches, c.Name)
	}
	return w
}

// find returns the open contract that matches, or nil.
func (r *Requester) find(match func(*api.ComputeContract) bool) *api.ComputeContract {
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, w := range r.watches {
		if match(w.contract) {
			return w.contract
		}
	}
	return nil
}

// Holds reports whether the requester has an open contract of a name.
func (r *Requester) Holds(contract string) bool {
	return r.find(func(c *api.ComputeContract) bool { return c.Name == contract }) != nil
}

// Expects reports whether the requester has an open contract with an RFP or with a receipt.
func (r *Requester) Expects(rfp, receipt atproto.URI) bool {
	return r.withRFP(rfp) != nil || r.withReceipt(receipt) != nil
}

func (r *Requester) withRFP(rfp atproto.URI) *api.ComputeContract {
	return r.find(func(c *api.ComputeContract) bool {
		return rfp == atproto.NewURI(r.DID, market.RFPNSID, c.Status.Round.Key)
	})
}

// withReceipt finds a contract also before its receipt has been seen.
func (r *Requester) withReceipt(receipt atproto.URI) *api.ComputeContract {
	return r.find(func(c *api.ComputeContract) bool {
		return c.Status.Contract.Accept.URI != "" && receipt == receiptURI(c)
	})
}

func receiptURI(c *api.ComputeContract) atproto.URI {
	if known := c.Status.Contract.Receipt.URI; known != "" {
		return atproto.URI(known)
	}
	return market.ReceiptURI(c.Status.Contract.Winner, ref(c.Status.Contract.Accept))
}

func ref(r api.RecordRef) atproto.Ref { return atproto.Ref{URI: atproto.URI(r.URI), CID: r.CID} }

func stored(r atproto.Ref) api.RecordRef { return api.RecordRef{URI: string(r.URI), CID: r.CID} }
