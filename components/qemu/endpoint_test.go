//go:build linux

package qemu

import (
	"net/http"
	"net/http/httptest"
	"os"
	"strings"
	"testing"
)

const hostKeyLine = "ssh-ed25519 AAAAC3NzaC1lZDI1NTE5AAAAIAEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEB root@guest\n"

func TestEndpoint(t *testing.T) {
	g := newSite(t).open(t).newGuest("a")
	must(t, os.Mkdir(g.file(""), 0o700))
	g.record.Secret = "secret"
	endpoint := g.endpoint(nil)
	call := func(method, target, secret, body string) *httptest.ResponseRecorder {
		request, answer := httptest.NewRequest(method, target, strings.NewReader(body)), httptest.NewRecorder()
		request.Header.Set("Authorization", "Bearer "+secret)
		endpoint.ServeHTTP(answer, request)
		return answer
	}
	for _, step := range []struct {
		method, target, secret, body string
		want                         int
	}{
		{"GET", TokenPath, "", "", http.StatusUnauthorized},
		{"POST", "/v1/address", "guess", "forged", http.StatusUnauthorized},
		{"POST", "/v1/address", "secret", "two words", http.StatusBadRequest},
		{"POST", "/v1/address", "secret", "long\n" + strings.Repeat("a", maxBody), http.StatusBadRequest},
		{"POST", "/v1/address", "secret", "first\n", http.StatusOK},
		{"POST", "/v1/address", "secret", "second\n", http.StatusOK},
		{"POST", "/v1/host-keys", "secret", "", http.StatusBadRequest},
		{"POST", "/v1/host-keys", "secret", hostKeyLine, http.StatusOK},
		{"GET", "/anything", "secret", "", http.StatusNotFound},
	} {
		if answer := call(step.method, step.target, step.secret, step.body); answer.Code != step.want {
			t.Errorf("%s %s with %.20q: got %d %s, want %d", step.method, step.target, step.body, answer.Code, answer.Body, step.want)
		}
	}
	var stored record
	must(t, load(g.file(recordFile), format, &stored))
	if stored.Status.Address != "first" || len(stored.Status.HostKeys) != 1 {
		t.Errorf("stored: %+v", stored.Status)
	}
	if token := call("GET", TokenPath+"?audience=b", "secret", "").Body.String(); token != "a for b" {
		t.Errorf("the token is %q", token)
	}
	for calls := 0; call("GET", TokenPath, "secret", "").Code != http.StatusTooManyRequests; calls++ {
		if calls > 10_000 {
			t.Fatal("calls are not limited")
		}
	}
}
