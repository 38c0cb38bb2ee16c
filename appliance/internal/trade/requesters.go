//go:build linux

package trade

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"

	"k8s.io/apimachinery/pkg/types"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/appliance/internal/trade/app"
	"github.com/berth/berth/appliance/internal/trade/requester"
	"github.com/berth/berth/components/atproto"
	"github.com/berth/berth/components/atproto/market"
	"github.com/berth/berth/components/atproto/xrpc"
	"github.com/berth/berth/components/vault"
)

// maxSubmission bounds a bid or an event, which is read before anyone knows who sent it.
const maxSubmission = 64 << 10

// Requesters starts and stops the requesters. It implements marketapp.Apps, which describes the methods.
type Requesters struct {
	*Launcher
	// Objects reads without a cache.
	Objects client.Client
	// Downloads serves the programs for nodes on each requester's origin, where a guest finds them before it has a link.
	Downloads http.Handler
	// Queue gets a requester whose status has changed, and Contracts a contract that can make progress.
	Queue, Contracts Queue
}

func requesterKey(namespace, name string) appKey {
	return appKey{types.NamespacedName{Namespace: namespace, Name: name}, api.KindRequester}
}

// Observe reports on the running requester.
func (r *Requesters) Observe(ctx context.Context, object *api.MarketRequester) app.State {
	return r.observe(ctx, requesterKey(object.Namespace, object.Name), object, object.Spec.Account)
}

// Prepare has nothing to do for a requester.
func (*Requesters) Prepare(context.Context, *api.MarketRequester) (string, error) { return "", nil }

// Start logs in, and enqueues the requester's contracts.
func (r *Requesters) Start(ctx context.Context, object *api.MarketRequester) error {
	spec, namespace := object.Spec.MarketAppSpec, object.Namespace
	spec.Suspend = spec.Suspend || object.DeletionTimestamp != nil
	contractKey := func(name string) types.NamespacedName { return types.NamespacedName{Namespace: namespace, Name: name} }
	options := requester.Options{
		Name:    namespace + "/" + object.Name,
		Bidders: object.Spec.BidderDIDs,
		Wake:    func(name string) { r.Contracts.Enqueue(contractKey(name)) },
		Bundle: func(ctx context.Context, name string) ([]byte, error) {
			bundle, err := r.Vault.Get(ctx, bundlePath(contractKey(name)))
			if errors.Is(err, vault.ErrNotFound) {
				err = requester.ErrNoBundle
			}
			return bundle, err
		},
	}
	in := &instance{key: requesterKey(namespace, object.Name), uid: object.UID, generation: object.Generation}
	var err error
	if options.Options, _, err = r.join(ctx, in, spec, &object.Status, r.Queue); err == nil {
		options.Contracts, err = app.ContractsOf(ctx, r.Objects, object)
	}
	if err == nil {
		in.requester, err = requester.Start(ctx, options)
	}
	if err != nil {
		in.Close()
		return err
	}
	if in.App = in.requester.App; in.site != nil {
		mux := http.NewServeMux()
		mux.Handle("/", in.requester.Handler)
		mux.Handle("/downloads/", r.Downloads)
		in.site.Serve(mux)
		in.Go(in.WatchEndpoint)
	}
	r.Registry.Add(in.key, in)
	for _, c := range options.Contracts {
		options.Wake(c.Name)
	}
	return nil
}

// Stop leaves the requester's contracts as they are.
func (r *Requesters) Stop(_ context.Context, object *api.MarketRequester) {
	r.Registry.Stop(requesterKey(object.Namespace, object.Name))
}

// EndContracts deletes the requester's contracts, which the contract controller then releases.
func (r *Requesters) EndContracts(ctx context.Context, object *api.MarketRequester) (open int, err error) {
	contracts, err := app.ContractsOf(ctx, r.Objects, object)
	for _, c := range contracts {
		if c.DeletionTimestamp == nil {
			err = errors.Join(err, client.IgnoreNotFound(r.Objects.Delete(ctx, &c)))
		}
		r.Contracts.Enqueue(client.ObjectKeyFromObject(&c))
	}
	return len(contracts), err
}

// Erase deletes the requester's ledger and keys.
func (r *Requesters) Erase(ctx context.Context, object *api.MarketRequester) error {
	return r.erase(ctx, object.UID)
}

// Session returns the session of a running requester.
func (r *Requesters) Session(ref api.RequesterRef) (*atproto.Session, error) {
	in := r.Registry.Get(requesterKey(ref.Namespace, ref.Name))
	if in == nil {
		return nil, fmt.Errorf("the requester %s/%s is not running", ref.Namespace, ref.Name)
	}
	return in.Session, nil
}

// Share adds to a gateway's routes those of the requesters whose sharedOrigin is origin.
func (r *Requesters) Share(mux *http.ServeMux, origin string) {
	forward := func(w http.ResponseWriter, request *http.Request, matches func(*requester.Requester) bool) {
		for _, in := range r.Registry.List() {
			if in.requester != nil && in.Spec.SharedOrigin == origin && matches(in.requester) {
				in.requester.Handler.ServeHTTP(w, request)
				return
			}
		}
		xrpc.WriteError(w, http.StatusNotFound, "NotFound", "the request is not about an open contract")
	}
	// A token's audience may name only the host, so the record selects the requester. That requester verifies the request.
	submit := func(w http.ResponseWriter, request *http.Request) {
		var input struct {
			Record struct{ RFP, Receipt atproto.Ref }
		}
		body, err := io.ReadAll(http.MaxBytesReader(w, request.Body, maxSubmission))
		if err != nil || json.Unmarshal(body, &input) != nil {
			xrpc.WriteError(w, http.StatusBadRequest, "InvalidRequest", fmt.Sprintf("expected a JSON object of at most %d bytes", maxSubmission))
			return
		}
		request.Body = io.NopCloser(bytes.NewReader(body))
		forward(w, request, func(one *requester.Requester) bool {
			return one.Expects(input.Record.RFP.URI, input.Record.Receipt.URI)
		})
	}
	mux.HandleFunc("POST /xrpc/"+market.SubmitBid, submit)
	mux.HandleFunc("POST /xrpc/"+market.SubmitEvent, submit)
	mux.HandleFunc("GET /xrpc/"+market.GetSecrets+"/{contract}", func(w http.ResponseWriter, request *http.Request) {
		forward(w, request, func(one *requester.Requester) bool { return one.Holds(request.PathValue("contract")) })
	})
	mux.Handle("GET /downloads/", r.Downloads)
}
