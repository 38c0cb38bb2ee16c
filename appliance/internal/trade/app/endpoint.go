//go:build linux

package app

import (
	"context"
	"fmt"
	"net/http"
	"time"

	"github.com/berth/berth/components/atproto/market"
	"github.com/berth/berth/internal/sleep"
)

const (
	endpointProblem = "endpoint"
	// probeEvery is long because each call by iroh starts a process. After a failure the next call comes after reprobeAfter.
	probeEvery, reprobeAfter = 5 * time.Minute, 30 * time.Second
)

// CallSelf makes a request through the app's own endpoint, as a peer would. Any answer will do.
func (a *App) CallSelf(ctx context.Context) error {
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, a.Origin+"/xrpc/_health", nil)
	if err != nil {
		return err
	}
	response, err := a.HTTP.Do(request)
	if err != nil {
		return err
	}
	return response.Body.Close()
}

// WatchEndpoint notices when an iroh endpoint has lost its relay, which dumbpipe does not say. One failure is not yet a problem.
func (a *App) WatchEndpoint(ctx context.Context) {
	for pause := probeEvery; market.IsIroh(a.Origin) && sleep.For(ctx, pause); {
		switch err := a.CallSelf(ctx); {
		case err == nil:
			pause = probeEvery
			a.Report(endpointProblem, nil)
		case pause == probeEvery:
			pause = reprobeAfter
		default:
			a.Report(endpointProblem, fmt.Errorf("peers cannot reach its endpoint: %w", err))
		}
	}
}

// Unreachable reports whether WatchEndpoint has found a problem.
func (a *App) Unreachable() bool {
	a.mu.Lock()
	defer a.mu.Unlock()
	return a.problems[endpointProblem] != ""
}
