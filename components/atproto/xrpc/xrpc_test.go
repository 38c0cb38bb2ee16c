package xrpc_test

import (
	"errors"
	"fmt"
	"log/slog"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"

	"github.com/bluesky-social/indigo/atproto/atclient"

	"github.com/berth/berth/components/atproto/xrpc"
	"github.com/berth/berth/internal/refusal"
)

func TestOnlyOurOwnRefusalsReachTheCaller(t *testing.T) {
	const internal = `500 {"error":"InternalServerError","message":"the daemon's log has the cause"}`
	for name, test := range map[string]struct {
		err  error
		want string
	}{
		"a refusal":             {fmt.Errorf("private: %w", xrpc.Forbidden("no")), `403 {"error":"Forbidden","message":"no"}`},
		"a peer's refusal":      {&atclient.APIError{StatusCode: http.StatusForbidden, Name: "Forbidden", Message: "private"}, internal},
		"another API's refusal": {refusal.New(http.StatusConflict, "private"), internal},
		"any other error":       {errors.New("private"), internal},
	} {
		mux, answer := xrpc.NewMux(slog.New(slog.DiscardHandler)), httptest.NewRecorder()
		mux.Route("/call", func(*http.Request) (any, error) { return nil, test.err })
		mux.ServeHTTP(answer, httptest.NewRequest(http.MethodGet, "/call", nil))
		if got := fmt.Sprint(answer.Code, " ", strings.TrimSpace(answer.Body.String())); got != test.want {
			t.Errorf("%s: got %s, want %s", name, got, test.want)
		}
	}
}
