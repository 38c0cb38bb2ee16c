//go:build linux

package hub

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"

	"github.com/berth/berth/appliance/internal/nodes/wire"
	"github.com/berth/berth/components/link"
	"github.com/berth/berth/internal/refusal"
)

// fakeJoins refuses every join with its error, and knows only the key whose first byte is 1.
type fakeJoins struct{ err error }

func (j fakeJoins) Join(context.Context, link.Key, wire.Join) (wire.Place, error) {
	return wire.Place{}, j.err
}
func (fakeJoins) Joined(_ context.Context, key link.Key) (bool, error) { return key[0] == 1, nil }

// Nodes of every release act on these statuses, and print the bodies.
func TestRefusals(t *testing.T) {
	for _, row := range []struct {
		key        byte
		path, body string
		errJoin    error
		want       string
	}{
		{0, wire.JoinPath, "{}", refusal.New(http.StatusForbidden, "wrong token"), "403 wrong token\n"},
		{0, wire.JoinPath, "{}", errors.New("not yet"), "503 not yet\n"},
		{0, wire.JoinPath, "{", nil, "400 expected JSON of up to 64 KiB\n"},
		{0, wire.SyncPath, "{}", nil, "410 this node was released\n"},
		{1, wire.SyncPath, "{}", nil, "503 the cluster is not serving this node yet\n"},
	} {
		h, answer := New(Options{Joins: fakeJoins{row.errJoin}, Log: slog.New(slog.DiscardHandler)}), httptest.NewRecorder()
		ctx := context.WithValue(t.Context(), peerKey{}, link.Key{row.key})
		h.newServer().Handler.ServeHTTP(answer, httptest.NewRequestWithContext(ctx, http.MethodPost, row.path, strings.NewReader(row.body)))
		if got := fmt.Sprint(answer.Code, " ", answer.Body); got != row.want {
			t.Errorf("%s is answered with %q, want %q", row.path, got, row.want)
		}
	}
}
