//go:build linux

package trust_test

import (
	"encoding/json"
	"errors"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/bluesky-social/indigo/atproto/identity"

	"github.com/berth/berth/components/atproto"
	"github.com/berth/berth/components/atproto/market"
	"github.com/berth/berth/components/atproto/trust"
	"github.com/berth/berth/components/localmarket"
	"github.com/berth/berth/components/localmarket/markettest"
)

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func TestPolicies(t *testing.T) {
	ctx, m := t.Context(), markettest.Start(t, markettest.Options(t))
	// A local market's DID documents name no operators, so this directory adds them.
	var claims sync.Map
	directory := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		response := must(m.Client().Get(m.URL(localmarket.PLC) + r.URL.Path)) //nolint:bodyclose // it is, on the next line
		defer response.Body.Close()
		var document identity.DIDDocument
		must(0, json.NewDecoder(response.Body).Decode(&document))
		if operator, ok := claims.Load(document.DID.String()); ok {
			document.AlsoKnownAs = append(document.AlsoKnownAs, trust.AgentOf+operator.(string))
		}
		_ = json.NewEncoder(w).Encode(document)
	}))
	defer directory.Close()
	network := must(atproto.NewNetwork(atproto.Access{PLCURL: directory.URL, Hosts: m.Hosts(), CABundle: m.CABundle()}))
	account := func(name string) *atproto.Session {
		made := must(m.Account(ctx, localmarket.Alice, name))
		return must(network.Login(ctx, atproto.Account{Handle: made.Handle, PDS: made.PDS, Password: made.Password}))
	}
	type fields = map[string]any
	agent := func(name string, operator *atproto.Session, association fields) *atproto.Session {
		s := account(name)
		claims.Store(s.DID, operator.DID)
		if association != nil {
			association["agent"] = s.DID
			must(operator.Put(ctx, trust.AssociationNSID, s.DID, association))
			must(operator.Put(ctx, trust.EndorsementNSID, s.DID, fields{"agent": s.DID}))
		}
		return s
	}
	ann, ben, cy := account("ann"), account("ben"), account("cy")
	rack := agent("rack", ann, fields{})
	box, shop := agent("box", rack, fields{}), agent("shop", ben, fields{})
	must(0, trust.Vouch(ctx, ann, ben.DID))
	must(ann.Put(ctx, trust.VouchNSID, cy.DID, fields{"kind": "denounce"}))
	for i, pair := range [][2]*atproto.Session{{ann, ben}, {ben, ann}, {ann, cy}} {
		must(pair[0].Put(ctx, trust.FollowNSID, strings.Repeat("k", i+1), fields{"subject": pair[1].DID}))
	}
	soon := atproto.Timestamp(time.Now().Add(time.Hour))
	contract := func(key string) atproto.Ref {
		return must(ann.Put(ctx, market.AcceptNSID, key, market.Accept{Bid: atproto.Ref{URI: atproto.NewURI(cy.DID, market.BidNSID, key)}})).Ref()
	}
	ended := contract("ended")
	_, key := market.EventKeys(market.DeleteNSID, market.ReceiptURI(cy.DID, ended))
	must(ann.Put(ctx, market.EventNSID, key, fields{}))
	ring := account("ring")
	loop := agent("loop", ring, fields{})
	agent("ring", loop, fields{})

	for name, test := range map[string]struct {
		policy     string
		self, peer *atproto.Session
		allowed    bool
	}{
		"a vouch": {"", ann, ben, true}, "the other way": {"", ben, ann, false}, "denounced": {"bidder-tangled-vouch", ann, cy, false},
		"operators vouch": {"requester-tangled-vouch", box, shop, true}, "one line": {"", ann, box, true},
		"one root": {"only-me", box, rack, true}, "two roots": {"only-me", box, shop, false}, "a cycle": {"", ann, loop, false},
		"mutuals": {"mutuals", box, shop, true}, "one follows": {"mutuals", box, cy, false},
		"a mere claim":       {"", ann, agent("liar", ann, nil), false},
		"expired":            {"", ann, agent("late", ann, fields{"expiresAt": "2020-01-01T00:00:00Z"}), false},
		"a running contract": {"", ann, agent("guest", ann, fields{"expiresAt": soon, "contract": contract("open")}), true},
		"an ended contract":  {"", ann, agent("gone", ann, fields{"expiresAt": soon, "contract": ended}), false},
		"an endless one":     {"", ann, agent("ever", ann, fields{"contract": contract("ever")}), false},
		"open":               {"open", cy, ben, true}, "unknown": {"friends", ann, ben, false},
		"CPUs": {"under-4-cpus", cy, ben, false}, "payload": {"bid-payload", cy, ben, true},
	} {
		policy := trust.Policy{Name: test.policy, Args: map[string]string{"maxCpus": "2", "allowedPayloadNsids": `["a.b.c", "` + market.FreeNSID + `"]`}}
		err := policy.Check(ctx, network, trust.Deal{Self: test.self.DID, Peer: test.peer.DID, CPUs: 3, Payload: market.FreeNSID})
		if test.allowed && err != nil || !test.allowed && !errors.Is(err, trust.ErrDenied) {
			t.Errorf("%s: got %v, want allowed %t", name, err, test.allowed)
		}
	}
	for peer, allowed := range map[*atproto.Session]bool{ben: true, box: true, shop: false} {
		if err := (trust.Policy{}).Check(ctx, network, trust.Deal{Self: ann.DID, Peer: peer.DID, InPerson: true}); allowed != (err == nil) {
			t.Errorf("%s in person: got %v, want allowed %t", peer.DID, err, allowed)
		}
	}

	m.Close()
	if err := (trust.Policy{}).Check(ctx, network, trust.Deal{Self: ann.DID, Peer: ben.DID}); err == nil {
		t.Error("a deal was allowed while the vouch could not be read")
	}
}
