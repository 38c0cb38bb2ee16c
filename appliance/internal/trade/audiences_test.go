//go:build linux

package trade_test

import (
	"bytes"
	"encoding/json"
	"io"
	"net/http"
	"testing"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/components/atproto"
	"github.com/berth/berth/components/atproto/market"
)

// withTokenPath makes a bidder's configuration records look like those of the Go implementation.
type withTokenPath struct{ http.RoundTripper }

func (w withTokenPath) RoundTrip(r *http.Request) (*http.Response, error) {
	if r.Body != nil {
		body := bytes.Replace(must(io.ReadAll(r.Body)), []byte(`"issuer_uri":`), []byte(`"token_path":"/root/token","issuer_uri":`), 1)
		r = r.Clone(r.Context())
		r.Body, r.ContentLength = io.NopCloser(bytes.NewReader(body)), int64(len(body))
	}
	return w.RoundTripper.RoundTrip(r)
}

func TestAudiencesAreListedWhileTheContractLasts(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	s := w.seller(t, api.CommsXRPC, api.Sale{})
	s.running.HTTP.Transport = withTokenPath{s.running.HTTP.Transport}
	b := w.buyer(t, api.CommsXRPC, s)
	b.want(api.ComputeContractSpec{Secrets: true, NodeJoin: &api.NodeJoin{Audience: "api://node?actx=a/b"}})
	eventually(t, "the receipt", func() bool { return b.step().Contract.ReceiptAt != nil })

	status := b.contract.Status
	key := "node." + atproto.URI(status.Contract.Accept.URI).Key()
	var got struct {
		Roles map[string]struct{ Definition map[string]json.RawMessage }
	}
	must(b.Read(t.Context(), atproto.NewURI(b.DID, market.RolesNSID, key), &got))
	for role, audience := range map[string]string{"web": status.Grant.Audience, "web-node": "api://node?actx=a/b"} {
		for claim, want := range map[string]string{"iss": status.Grant.Issuer, "sub": status.Grant.Subject, "aud": audience} {
			if text := string(got.Roles[role].Definition[claim]); text != `"`+want+`"` {
				t.Errorf("%s of %s is %s, want %s", claim, role, text, want)
			}
		}
	}
	b.contract.Spec.Release = true
	if b.until(api.ContractReleased); b.count(market.RolesNSID) != 0 {
		t.Error("the record outlasts its contract")
	}
}
