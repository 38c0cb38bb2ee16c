//go:build linux

package iroh

import (
	"bufio"
	"bytes"
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	_ "embed"
	"encoding/json"
	"io"
	"net/http"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/go-jose/go-jose/v4"
	"github.com/go-jose/go-jose/v4/jwt"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/components/atproto/market"
	"github.com/berth/berth/components/iroh"
	"github.com/berth/berth/tests/internal/rig"
	"github.com/berth/berth/tests/interop/peer"
)

//go:embed dialler/call.mjs
var dialler string

// get calls an endpoint from a host through n0's npm package, which shares no code with Berth and has a later iroh than dumbpipe.
func get(from *rig.Host, ticket iroh.Ticket, path, token string) (status int, body string) {
	t := from.T
	t.Helper()
	request, err := http.NewRequestWithContext(t.Context(), http.MethodGet, "http://"+ticket.String()+path, nil)
	rig.Check(t, err)
	if request.Close = true; token != "" {
		request.Header.Set("Authorization", "Bearer "+token)
	}
	var sent bytes.Buffer
	rig.Check(t, request.Write(&sent))
	node := peer.Node(from, dialler, ticket.String())
	node.Dir, node.Stdin = filepath.Dir(from.IrohTool("installed")), &sent
	response, err := http.ReadResponse(bufio.NewReader(strings.NewReader(from.Output(node))), request)
	rig.Check(t, err)
	defer response.Body.Close()
	text, err := io.ReadAll(response.Body)
	rig.Check(t, err)
	return response.StatusCode, string(text)
}

// unsignedByIssuer returns a token with all that a grant asks for but its issuer's signature.
func unsignedByIssuer(t testing.TB, grant api.Grant, keyID string) string {
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	rig.Check(t, err)
	signer, err := jose.NewSigner(jose.SigningKey{Algorithm: jose.ES256, Key: jose.JSONWebKey{Key: key, KeyID: keyID}}, nil)
	rig.Check(t, err)
	token, err := jwt.Signed(signer).Claims(jwt.Claims{
		Issuer: grant.Issuer, Subject: grant.Subject, Audience: jwt.Audience{grant.Audience},
		IssuedAt: jwt.NewNumericDate(time.Now()), Expiry: jwt.NewNumericDate(time.Now().Add(time.Hour)),
	}).Serialize()
	rig.Check(t, err)
	return token
}

// checkCalls makes a deal for a guest that never boots, and ends it after the bidder's restart.
func (w world) checkCalls(p parties, sellerRoute, buyerRoute string) {
	t := w.T
	seller, buyer := p.tickets()
	wantRoute(t, seller, sellerRoute)
	wantRoute(t, buyer, buyerRoute)
	p.buyer.Berth("vm", "rent", "blank", "--memory", "256M", "--secret", "/root/token="+p.buyer.File("hidden"), "--wait=false")
	grant := p.buyer.AwaitVM("blank", func(s api.ComputeContractStatus) bool { return s.Contract.ReceiptAt != nil }).Grant

	stranger := w.BehindNAT()
	path, ok := strings.CutPrefix(grant.Issuer, iroh.Ticket{Key: seller.Key}.Origin())
	if !ok {
		t.Fatalf("the issuer %s is not named by the bidder's key", grant.Issuer)
	}
	var keys jose.JSONWebKeySet
	if status, body := get(stranger, seller, path+"/.well-known/keys", ""); json.Unmarshal([]byte(body), &keys) != nil || len(keys.Keys) != 1 {
		t.Fatalf("the bidder's keys are %d %s", status, body)
	}
	// The requester can say this only once it has fetched those keys.
	_, refusal := get(stranger, buyer, "/xrpc/"+market.GetSecrets+"/blank", unsignedByIssuer(t, grant, keys.Keys[0].KeyID))
	rig.Contains(t, refusal, "no key of its issuer has signed it")

	p.seller.Stop()
	p.seller = p.seller.Serve("")
	if again, _ := p.tickets(); again.String() != seller.String() {
		t.Errorf("after a restart the ticket is %+v, want %+v", again, seller)
	}
	p.buyer.Berth("vm", "release", "blank")
	p.seller.AwaitMarket(rig.Market.Idle)
}

func TestCallsOverStockDumbpipe(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	w.checkCalls(w.serve(w.Connect(rig.NewHost(t).WithBlankImage()), w.Connect(rig.NewHost(t)), ""), "11.0.2.2", "11.0.3.2")
}

func TestCallsThroughTheRelay(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	w.StartIrohRelay()
	w.checkCalls(w.serve(w.BehindNAT().WithBlankImage(), w.BehindNAT(), w.StandIn()), rig.IrohRelay, rig.IrohRelay)
}

func TestAnEndpointWithNoRelayNamesThem(t *testing.T) {
	t.Parallel()
	h := rig.NewInternet(t).BehindNAT()
	h.Serve(configuration("requester: {handle: buyer.test, password: unused, pds: %q, endpoint: {iroh: true}}", peer.PDS))
	h.AwaitMarket(func(m rig.Market) bool {
		return len(m.Requesters) > 0 && strings.Contains(m.Requesters[0].Status.Message, iroh.ErrNoRelay.Error())
	})
}
