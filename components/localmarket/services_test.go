//go:build linux

package localmarket_test

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"strings"
	"testing"
	"time"

	"github.com/bluesky-social/indigo/api/atproto"
	"github.com/bluesky-social/indigo/atproto/atclient"
	"github.com/bluesky-social/indigo/atproto/atcrypto"
	"github.com/bluesky-social/indigo/atproto/auth"
	"github.com/bluesky-social/indigo/atproto/syntax"

	"github.com/berth/berth/components/localmarket"
	"github.com/berth/berth/components/localmarket/internal/plc"
	"github.com/berth/berth/components/localmarket/markettest"
)

// name returns the protocol's name for an error.
func name(err error) string {
	if refusal, ok := errors.AsType[*atclient.APIError](err); ok {
		return refusal.Name
	}
	return fmt.Sprint(err)
}

func TestServices(t *testing.T) {
	t.Parallel()
	m := markettest.Start(t, markettest.Options(t))
	for name, test := range map[string]func(*testing.T, *localmarket.Market){
		"sessions": sessions, "bad writes": badWrites, "directory": plcDirectory, "dispatcher": dispatcher,
		"invitations": invitations, "moves": moves, "strangers": strangers,
	} {
		t.Run(name, func(t *testing.T) { test(t, m) })
	}
}

func sessions(t *testing.T, m *localmarket.Market) {
	u, other, ctx := login(t, m, localmarket.Alice, "Carol"), login(t, m, localmarket.Bob, "carol"), t.Context()
	for _, wrong := range [][2]string{{u.Handle, ""}, {u.Handle, other.Password}, {other.Handle, other.Password}, {"' OR ''='", u.Password}} {
		_, err := atproto.ServerCreateSession(ctx, client(m, localmarket.Alice), &atproto.ServerCreateSession_Input{Identifier: wrong[0], Password: wrong[1]})
		if name(err) != "AuthenticationRequired" {
			t.Errorf("a wrong login as %s gives %v", wrong[0], err)
		}
	}
	session := u.Auth.(*atclient.PasswordAuth)
	must(0, session.Refresh(ctx, u.Client, ""))
	_, refresh := session.GetTokens()
	foreign, _ := other.Auth.(*atclient.PasswordAuth).GetTokens()
	for header, want := range map[string]string{"": "AuthMissing", "Bearer " + refresh: "InvalidToken", "Bearer " + foreign: "InvalidToken"} {
		stranger := user{client(m, localmarket.Alice), u.Account, t}
		stranger.Headers = http.Header{"Authorization": {header}}
		if _, err := stranger.write("putRecord", "k", nil); name(err) != want {
			t.Errorf("a write with the wrong token gives %v, want %s", err, want)
		}
	}

	method, audience := syntax.NSID("org.example.call"), other.DID+"#service"
	token := must(atproto.ServerGetServiceAuth(ctx, u, audience, time.Now().Add(5*time.Minute).Unix(), method.String())).Token
	if did, err := (&auth.ServiceAuthValidator{Audience: audience, Dir: directory(m)}).Validate(ctx, token, &method); did.String() != u.DID {
		t.Errorf("indigo takes the service token for %q: %v", did, err)
	}
	if _, err := atproto.ServerGetServiceAuth(ctx, u, audience, time.Now().Add(2*time.Hour).Unix(), method.String()); name(err) != "BadExpiration" {
		t.Errorf("a token for two hours gives %v", err)
	}
	if did := must(io.ReadAll(fetch(t, m, "https://carol.alice.test/.well-known/atproto-did"))); string(did) != u.DID {
		t.Errorf("the handle's host names %q, want %s", did, u.DID)
	}
	if did := must(atproto.IdentityResolveHandle(ctx, u, other.Handle)).Did; did != other.DID {
		t.Errorf("%s resolves to %s, want %s", other.Handle, did, other.DID)
	}
	if who := must(directory(m).LookupDID(ctx, syntax.DID(u.DID))); who.PDSEndpoint() != u.PDS || must(who.DeclaredHandle()) != "carol.alice.test" {
		t.Errorf("the DID document is %+v", who)
	}
}

func badWrites(t *testing.T, m *localmarket.Market) {
	u, other := login(t, m, localmarket.Alice, "dan"), login(t, m, localmarket.Alice, "eve")
	record := object{"$type": notes, "bytes": object{"$bytes": "AAEC"}, "null": nil, "list": []any{1, "\x00'"}}
	id := must(u.write("createRecord", "kept", object{"record": record}))
	for _, bad := range []struct {
		method string
		fields object
		want   string
	}{
		{"createRecord", nil, "InvalidSwap"},
		{"putRecord", object{"swapRecord": "bafyother"}, "InvalidSwap"},
		{"deleteRecord", object{"swapCommit": id}, "InvalidSwap"},
		{"putRecord", object{"repo": other.DID}, "Forbidden"},
		{"putRecord", object{"rkey": "../x"}, "InvalidRequest"},
		{"putRecord", object{"collection": nil}, "InvalidRequest"},
		{"putRecord", object{"swapRecord": 1}, "InvalidRequest"},
		{"putRecord", object{"record": nil}, "InvalidRequest"},
		{"putRecord", object{"record": object{"$type": "org.example.other"}}, "InvalidRequest"},
		{"putRecord", object{"record": object{"$type": notes, "n": 1.5}}, "InvalidRequest"},
		{"putRecord", object{"record": object{"$type": notes, "a": strings.Repeat("a", 600<<10), "b": strings.Repeat("b", 600<<10)}}, "InvalidRequest"},
		{"putRecord", object{"record": strings.Repeat("a", 2<<20)}, "PayloadTooLarge"},
		{"applyWrites", nil, "MethodNotImplemented"},
	} {
		if _, err := u.write(bad.method, "kept", bad.fields); name(err) != bad.want {
			t.Errorf("%s with %.80v gives %v, want %s", bad.method, fmt.Sprint(bad.fields), err, bad.want)
		}
	}
	var got struct {
		CID   string
		Value object
	}
	params := object{"repo": u.DID, "collection": notes, "rkey": "kept"}
	must(0, u.Get(t.Context(), "com.atproto.repo.getRecord", params, &got))
	if got.CID != id || !bytes.Equal(must(json.Marshal(got.Value)), must(json.Marshal(record))) {
		t.Errorf("the record came back as %v, want %v", got.Value, record)
	}
	must(u.write("deleteRecord", "kept", object{"swapRecord": id}))
	if err := u.Get(t.Context(), "com.atproto.repo.getRecord", params, &got); name(err) != "RecordNotFound" {
		t.Errorf("a deleted record gives %v", err)
	}
}

func plcDirectory(t *testing.T, m *localmarket.Market) {
	owner, stranger := must(atcrypto.GeneratePrivateKeyK256()), must(atcrypto.GeneratePrivateKeyP256())
	signed := func(key atcrypto.PrivateKey, prev *string, alias string) plc.Operation {
		op := plc.Operation{
			Type: plc.OperationType, RotationKeys: []string{must(key.PublicKey()).DIDKey()}, AlsoKnownAs: []string{alias}, Prev: prev,
			VerificationMethods: map[string]string{}, Services: map[string]plc.Service{},
		}
		must(0, op.Sign(key))
		return op
	}
	first := signed(owner, nil, "at://first.test")
	did, prev := must(first.DID()), new(must(first.CID()))
	changed := signed(owner, prev, "at://second.test")
	changed.AlsoKnownAs = []string{"at://changed.test"}
	for i, step := range []struct {
		op   plc.Operation
		want int
	}{
		{signed(stranger, nil, "at://first.test"), 400}, {first, 200}, {first, 400},
		{signed(stranger, prev, "at://stolen.test"), 400}, {changed, 400}, {signed(owner, prev, strings.Repeat("a", 8000)), 400},
		{signed(owner, prev, "at://second.test"), 200}, {signed(owner, prev, "at://fork.test"), 400},
	} {
		response, err := m.Client().Post(m.URL(localmarket.PLC)+"/"+did.String(), "application/json", bytes.NewReader(must(json.Marshal(step.op))))
		must(0, err)
		if response.Body.Close(); response.StatusCode != step.want {
			t.Errorf("operation %d gets %s, want %d", i, response.Status, step.want)
		}
	}
	if doc := must(directory(m).ResolveDID(t.Context(), did)); doc.AlsoKnownAs[0] != "at://second.test" {
		t.Errorf("the document has %v", doc.AlsoKnownAs)
	}
}

func dispatcher(t *testing.T, m *localmarket.Market) {
	expect := func(want int) {
		t.Helper()
		response, err := m.Client().Get(m.URL("app"))
		must(0, err)
		if response.Body.Close(); response.StatusCode != want {
			t.Errorf("the app's origin answers %s, want %d", response.Status, want)
		}
	}
	expect(http.StatusNotFound)
	site := must(m.Site("app"))
	expect(http.StatusServiceUnavailable)
	site.Serve(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { w.WriteHeader(http.StatusAccepted) }))
	expect(http.StatusAccepted)
	for _, taken := range []string{"app", localmarket.PLC} {
		if _, err := m.Site(taken); err == nil {
			t.Errorf("a second site got the name %s", taken)
		}
	}
	site.Close()
	expect(http.StatusNotFound)
}
