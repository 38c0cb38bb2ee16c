//go:build linux

package server

import (
	"cmp"
	"errors"
	"fmt"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"

	"github.com/berth/berth/internal/refusal"
)

func TestClassify(t *testing.T) {
	for _, c := range []struct {
		method, path string
		want         action
		refused      int
	}{
		{method: "GET", path: "/v1/secret/data/a/b"},
		{method: "LIST", path: "/v1/secret/metadata/"},
		{method: "GET", path: "/v1/sys/internal/ui/mounts/secret"},
		{method: "GET", path: "/v1/sys/internal/ui/mounts/secret/a"},
		{method: "GET", path: "/v1/sys/seal-status"},
		{method: "PATCH", path: "/v1/secret/data/a/b", want: action{changes: true, grows: true, key: "a/b"}},
		{method: "DELETE", path: "/v1/secret/metadata/a", want: action{changes: true, key: "a"}},
		{method: "PUT", path: "/v1/secret/destroy/a", want: action{changes: true, key: "a"}},
		{method: "PUT", path: "/v1/sys/rekey/init", refused: 403},
		{method: "PUT", path: "/v1/sys/seal-status", refused: 403},
		{method: "GET", path: "/v1/sys/internal/ui/mounts/secrets", refused: 403},
		{method: "GET", path: "/v1/auth/token/lookup-self", refused: 403},
		{method: "PUT", path: "/v1/secret/../sys/seal", refused: 400},
		{method: "PUT", path: "/v1/secret/data/a//b", refused: 400},
		{method: "PUT", path: "/v1/secret/data/" + strings.Repeat("a", maxPath), refused: 414},
		{method: "PUT", path: "/v1/secret/data" + strings.Repeat("/a", maxSegments), refused: 414},
	} {
		got, err := classify(c.method, c.path)
		if refused := cmp.Or(refusal.As(err), new(refusal.Error)); got != c.want || refused.Status != c.refused {
			t.Errorf("%s %.60s gives %+v, %v; want %+v, %d", c.method, c.path, got, err, c.want, c.refused)
		}
	}
}

func TestKeysAndDataMustMatch(t *testing.T) {
	const pending, complete = `{"format": 1}`, `{"format": 1, "unsealKey": "hush", "rootToken": "hush"}`
	for _, c := range []struct {
		secret  []byte
		hasData bool
		want    string
	}{
		{nil, false, "<nil>"},
		{nil, true, "its keys are gone"},
		{[]byte(pending), false, "<nil>"},
		{[]byte(pending), true, "<nil>"},
		{[]byte(complete), true, "<nil>"},
		{[]byte(complete), false, "its data is gone"},
		{[]byte(`{"format": 2, "unsealKey": []}`), true, "newer Berth"},
		{[]byte(`{"format": 1, "rootToken": "hush"}`), true, "damaged"},
		{[]byte(`{}`), true, "damaged"},
		{[]byte(complete[:35]), true, "damaged"},
	} {
		found, err := parseKeys(c.secret)
		if err == nil {
			err = match(found, c.hasData)
		}
		if got := fmt.Sprint(err); !strings.Contains(got, c.want) || strings.Contains(got, "hush") {
			t.Errorf("%s with data %v gives %s, want %s", c.secret, c.hasData, got, c.want)
		}
	}
}

func TestLimits(t *testing.T) {
	for used, fits := range map[usage]bool{{maxRows - 1, maxBytes - 10}: true, {1, maxBytes - 9}: false, {maxRows, 1}: false} {
		if err := used.roomFor(10); (err == nil) != fits {
			t.Errorf("with %+v a write gives %v", used, err)
		}
	}
	s := New(Options{})
	s.requests.SetLimit(0)
	s.state.Store(&State{Err: errors.New("a cause that names the host")})
	for i := range requestBurst + 1 {
		answer, want := httptest.NewRecorder(), http.StatusServiceUnavailable
		if i == requestBurst {
			want = http.StatusTooManyRequests
		}
		if s.ServeHTTP(answer, httptest.NewRequest("GET", "/v1/secret/data/a", nil)); answer.Code != want || strings.Contains(answer.Body.String(), "host") {
			t.Fatalf("request %d gets %d %s, want %d", i, answer.Code, answer.Body, want)
		}
	}
}
