//go:build linux

package app

import (
	"errors"
	"log/slog"
	"net/http"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/berth/berth/components/atproto"
	"github.com/berth/berth/components/atproto/market"
	"github.com/berth/berth/components/iroh"
)

type faultyRelay struct{ away atomic.Bool }

func (r *faultyRelay) RoundTrip(*http.Request) (*http.Response, error) {
	if r.away.Load() {
		return nil, errors.New("the relay is away")
	}
	return &http.Response{StatusCode: http.StatusNotFound, Body: http.NoBody}, nil
}

func TestAnEndpointThatHasLostItsRelayIsAProblem(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		relay := new(faultyRelay)
		session := &atproto.Session{Network: &atproto.Network{HTTP: &http.Client{Transport: relay}}}
		a := New(Options{Party: &market.Party{Session: session, Origin: iroh.Ticket{}.Origin()}, Changed: func() {}, Log: slog.New(slog.DiscardHandler)})
		defer a.Close()
		a.Go(a.WatchEndpoint)
		after := func(wait time.Duration, want bool) {
			t.Helper()
			time.Sleep(wait)
			if synctest.Wait(); a.Unreachable() != want || strings.Contains(a.Problems(), "the relay is away") != want {
				t.Errorf("unreachable should be %t, and the problems are %q", want, a.Problems())
			}
		}
		after(probeEvery, false)
		relay.away.Store(true)
		after(probeEvery, false)
		after(reprobeAfter, true)
		relay.away.Store(false)
		after(reprobeAfter, false)
	})
}
