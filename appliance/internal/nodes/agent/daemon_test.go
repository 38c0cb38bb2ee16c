//go:build linux

package agent

import (
	"fmt"
	"io"
	"net/http"
	"strings"
	"testing"
	"time"

	"github.com/berth/berth/appliance/internal/nodes/wire"
)

// answer is a daemon that gives every request one status.
type answer int

func (a answer) RoundTrip(*http.Request) (*http.Response, error) {
	return &http.Response{StatusCode: int(a), Body: io.NopCloser(strings.NewReader("100% refused\n"))}, nil
}

func TestRefusals(t *testing.T) {
	for status, want := range map[answer]struct{ final, released bool }{
		http.StatusForbidden: {final: true}, http.StatusGone: {final: true, released: true}, http.StatusTooManyRequests: {}, http.StatusServiceUnavailable: {},
	} {
		_, err := call[wire.State](t.Context(), &daemon{http: &http.Client{Transport: status}}, time.Minute, wire.SyncPath, nil)
		if fmt.Sprint(err) != "100% refused" || final(err) != want.final || released(err) != want.released {
			t.Errorf("%d gives %q, final: %v, released: %v", status, err, final(err), released(err))
		}
	}
}
