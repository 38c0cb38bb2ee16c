//go:build linux

package localmarket_test

import (
	"context"
	"io"
	"log/slog"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"
	"time"

	"github.com/bluesky-social/indigo/atproto/syntax"
	"k8s.io/apimachinery/pkg/util/wait"

	"github.com/berth/berth/components/ingress"
	"github.com/berth/berth/components/link"
	"github.com/berth/berth/components/localmarket"
)

func invitations(t *testing.T, m *localmarket.Market) {
	key := link.Key{1}
	join := func(account localmarket.Account) (*ingress.Site, error) {
		return localmarket.Join(t.Context(), localmarket.Membership{
			Dispatcher: m.URL(localmarket.Dispatcher), Address: m.Hosts()[m.Domain()], CABundle: m.CABundle(),
			Handle: account.Handle, Password: account.Password, LinkKey: key,
		}, slog.Default())
	}
	refused := func(what string, account localmarket.Account) {
		t.Helper()
		if _, err := join(account); err == nil || !strings.Contains(err.Error(), "401") {
			t.Errorf("a tunnel with %s gives %v", what, err)
		}
	}
	own := login(t, m, localmarket.Bob, "far")
	refused("the account's own password", own.Account)
	first := loginAs(t, m, localmarket.Bob, must(m.Invite(t.Context(), localmarket.Bob, "far")))
	must(first.write("putRecord", "k", nil))
	second := loginAs(t, m, localmarket.Bob, must(m.Invite(t.Context(), localmarket.Bob, "far")))
	refused("a replaced invitation", first.Account)

	site := must(join(second.Account))
	defer site.Close()
	site.Serve(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) { _, _ = io.WriteString(w, r.RemoteAddr) }))
	// The market notes the tunnel just after it has answered.
	must(0, wait.PollUntilContextTimeout(t.Context(), time.Millisecond, time.Minute, true, func(context.Context) (bool, error) { return m.Connected("far"), nil }))
	if caller := must(io.ReadAll(fetch(t, m, site.Origin))); site.Origin != m.URL("far") || string(caller) != "127.0.0.1:0" || !m.HasMember(key) {
		t.Errorf("%s sees the caller %q, and its link is known: %t", site.Origin, caller, m.HasMember(key))
	}

	must(0, m.KeepInvitations(t.Context(), nil))
	refused("a withdrawn invitation", second.Account)
	for _, ended := range []user{first, second} {
		if _, err := ended.write("putRecord", "k", nil); name(err) != "InvalidToken" {
			t.Errorf("the session of an ended invitation gives %v", err)
		}
	}
	if must(own.write("putRecord", "k", nil)); m.HasMember(key) {
		t.Error("the removed machine's link is still known")
	}
}

// A market can move more often than a stranger can change a DID.
func moves(t *testing.T, m *localmarket.Market) {
	u := login(t, m, localmarket.Alice, "mover")
	defer m.Publish(m.Own())
	for i := range 102 {
		if m.Publish(m.Own()); i%2 == 1 {
			m.Publish(localmarket.Origin{Domain: "example.org", Port: "443"})
		}
		if moved := must(m.Account(t.Context(), localmarket.Alice, "mover")); moved.DID != u.DID || moved.Password != u.Password {
			t.Fatalf("the account became %+v", moved)
		}
	}
	m.Publish(m.Own())
	if got := must(directory(m).LookupDID(t.Context(), syntax.DID(u.DID))).PDSEndpoint(); got != "https://alice.example.org" {
		t.Errorf("the DID leads to %s", got)
	}
}

func strangers(t *testing.T, m *localmarket.Market) {
	m.SetLimits(localmarket.Alice, localmarket.Limits{CallsPerSecond: 1, LoginsPerMinute: 2, OpenCalls: 1})
	// until asks until it is refused, and returns the refusal.
	until := func(from, service, method, path string) string {
		for range 100 {
			request, answer := httptest.NewRequest(method, path, strings.NewReader("{}")), httptest.NewRecorder()
			request.RemoteAddr = from
			m.Outside(context.Background(), service).ServeHTTP(answer, request)
			if answer.Code == http.StatusTooManyRequests && answer.Header().Get("Retry-After") != "" || answer.Code == http.StatusForbidden {
				return answer.Body.String()
			}
		}
		return "never"
	}
	const health, logIn = "/xrpc/_health", "/xrpc/com.atproto.server.createSession"
	for _, test := range [][5]string{
		{"192.0.2.1:1", localmarket.Alice, http.MethodPost, logIn, "2 logins"},
		{"192.0.2.2:1", localmarket.Alice, http.MethodGet, health, "1 calls a second"},
		{"127.0.0.1:1", localmarket.Alice, http.MethodPost, logIn, "never"},
		{"192.0.2.2:1", localmarket.Bob, http.MethodGet, health, "never"},
		{"192.0.2.3:1", localmarket.PLC, http.MethodPost, "/did:plc:x", "no operation from another machine"},
	} {
		if got := until(test[0], test[1], test[2], test[3]); !strings.Contains(got, test[4]) {
			t.Errorf("%v is refused with: %s", test, got)
		}
	}
}
