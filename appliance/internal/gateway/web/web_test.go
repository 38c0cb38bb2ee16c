//go:build linux

package web

import (
	"errors"
	"log/slog"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"

	"github.com/berth/berth/components/atproto/xrpc"
)

func TestAFaultGivesNoDetailAway(t *testing.T) {
	s := &server{Options: Options{Log: slog.New(slog.DiscardHandler)}, mux: http.NewServeMux(), addresses: xrpc.NewLimiter(100, 100)}
	s.route("/InternalError", func(http.ResponseWriter, *http.Request) (any, error) { panic("/var/lib/private") })
	s.route("/ClusterUnavailable", func(http.ResponseWriter, *http.Request) (any, error) { return nil, errors.New("/var/lib/private") })
	for name, status := range map[string]int{"InternalError": http.StatusInternalServerError, "ClusterUnavailable": http.StatusServiceUnavailable} {
		answer := httptest.NewRecorder()
		s.mux.ServeHTTP(answer, httptest.NewRequest(http.MethodGet, "/"+name, nil))
		if body := answer.Body.String(); answer.Code != status || !strings.Contains(body, name) || strings.Contains(body, "private") {
			t.Errorf("got %d %s, want %d %s", answer.Code, body, status, name)
		}
	}
}
