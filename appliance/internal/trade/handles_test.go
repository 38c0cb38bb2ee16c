//go:build linux

package trade_test

import (
	"errors"
	"io"
	"net/http"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/components/atproto/trust"
	"github.com/berth/berth/components/localmarket"
)

func TestAHandleMeansTheAccountThatHadItFirst(t *testing.T) {
	t.Parallel()
	w, ctx := newWorld(t), t.Context()
	b := w.buyer(t, api.CommsXRPC)
	friend, former, successor := w.party(t, localmarket.Bob, api.CommsXRPC), w.party(t, localmarket.Bob, api.CommsXRPC), w.party(t, localmarket.Bob, api.CommsXRPC)
	expectVouches := func(words string, want ...string) {
		t.Helper()
		problems := errors.Join(b.running.ReviewHandles(ctx)...)
		if got := must(trust.Vouched(ctx, b.Network, b.DID)); !slices.Equal(got, slices.Sorted(slices.Values(want))) {
			t.Errorf("the vouches are %v, want %v", got, want)
		}
		if problems == nil || !strings.Contains(problems.Error(), words) || !strings.Contains(b.running.Problems(), words) {
			t.Errorf("got %v, and the status %q; want %q in both", problems, b.running.Problems(), words)
		}
	}
	must(0, b.running.BindHandle(ctx, successor.account.Handle, former.DID))
	b.spec.Trust = []string{"soon.bob.test", "typo.bob.test", friend.account.Handle, successor.account.Handle}
	b.restart()
	expectVouches("soon.bob.test under trust does not resolve", friend.DID, former.DID)
	expectVouches("has passed from "+former.DID+" to "+successor.DID, friend.DID, former.DID)

	soon := must(w.Account(ctx, localmarket.Bob, "soon"))
	expectVouches("typo.bob.test under trust does not resolve", friend.DID, former.DID, soon.DID)

	b.ahead.Store(int64(2 * time.Hour))
	must(w.Account(ctx, localmarket.Bob, "typo"))
	b.restart()
	expectVouches("run `berth market trust add typo.bob.test`", friend.DID, former.DID, soon.DID)
}

// A boaster is a domain that names one DID for every handle.
type boaster struct {
	http.RoundTripper
	did string
}

func (b boaster) RoundTrip(r *http.Request) (*http.Response, error) {
	if r.URL.Path != "/.well-known/atproto-did" {
		return b.RoundTripper.RoundTrip(r)
	}
	return &http.Response{StatusCode: http.StatusOK, Body: io.NopCloser(strings.NewReader(b.did))}, nil
}

func TestAHandleIsVerifiedInBothDirections(t *testing.T) {
	t.Parallel()
	w, ctx := newWorld(t), t.Context()
	p, other := w.party(t, localmarket.Bob, api.CommsXRPC), w.party(t, localmarket.Bob, api.CommsXRPC)
	if did, err := p.ResolveHandle(ctx, strings.ToUpper(other.account.Handle)); did != other.DID || p.HandleOf(ctx, did) != other.account.Handle {
		t.Fatalf("got %s, %v", did, err)
	}
	p.HTTP.Transport = boaster{p.HTTP.Transport, p.DID}
	if did, err := p.ResolveHandle(ctx, other.account.Handle); err == nil || !strings.Contains(err.Error(), "does not name it") {
		t.Errorf("a handle that its account does not name gave %s, %v", did, err)
	}
	if handle := p.HandleOf(ctx, other.DID); handle != "" {
		t.Errorf("%s is shown, although it leads to another account", handle)
	}
}
