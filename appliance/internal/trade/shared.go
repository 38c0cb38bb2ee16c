//go:build linux

package trade

import (
	"bytes"
	"encoding/json"
	"fmt"
	"io"
	"net/http"

	"k8s.io/apimachinery/pkg/types"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/appliance/internal/trade/requester"
	"github.com/berth/berth/components/atproto"
	"github.com/berth/berth/components/atproto/market"
)

// This file has what a gateway needs of the requesters that share its origin.

// maxSubmission bounds a bid or an event, which is read before anyone knows who sent it.
const maxSubmission = 64 << 10

// Share adds to a gateway's routes those of the requesters whose sharedOrigin is origin.
func (m *Market) Share(mux *http.ServeMux, origin string) {
	pass := func(w http.ResponseWriter, r *http.Request, meant func(*requester.Requester) bool) {
		for _, in := range m.running() {
			if in.requester != nil && in.Spec.SharedOrigin == origin && meant(in.requester) {
				in.requester.Handler.ServeHTTP(w, r)
				return
			}
		}
		atproto.WriteError(w, http.StatusNotFound, "NotFound", "no open contract is meant")
	}
	// A token's audience may name only the host, so the record says who is meant. That requester then checks it all.
	submit := func(w http.ResponseWriter, r *http.Request) {
		var input struct {
			Record struct{ RFP, Receipt atproto.Ref }
		}
		body, err := io.ReadAll(http.MaxBytesReader(w, r.Body, maxSubmission))
		if err != nil || json.Unmarshal(body, &input) != nil {
			atproto.WriteError(w, http.StatusBadRequest, "InvalidRequest", fmt.Sprintf("expected a JSON object of at most %d bytes", maxSubmission))
			return
		}
		r.Body = io.NopCloser(bytes.NewReader(body))
		pass(w, r, func(one *requester.Requester) bool {
			return one.Expects(input.Record.RFP.URI, input.Record.Receipt.URI)
		})
	}
	mux.HandleFunc("POST /xrpc/"+market.SubmitBid, submit)
	mux.HandleFunc("POST /xrpc/"+market.SubmitEvent, submit)
	mux.HandleFunc("GET /xrpc/"+market.GetSecrets+"/{contract}", func(w http.ResponseWriter, r *http.Request) {
		pass(w, r, func(one *requester.Requester) bool { return one.Holds(r.PathValue("contract")) })
	})
	mux.Handle("GET /downloads/", m.Downloads)
}

// Session returns the session of a running requester.
func (m *Market) Session(ref api.RequesterRef) (*atproto.Session, error) {
	in := m.instance(appKey{types.NamespacedName(ref), api.KindRequester})
	if in == nil {
		return nil, fmt.Errorf("the requester %s/%s is not running", ref.Namespace, ref.Name)
	}
	return in.Session, nil
}
