//go:build linux

// Package app is what a running bidder and a running requester have in common: an account, a ledger,
// the streams that they follow, and duties that end with them.
package app

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"net/http"
	"slices"
	"strings"
	"sync"
	"time"
	"unicode"

	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/components/atproto"
	"github.com/berth/berth/components/atproto/market"
	"github.com/berth/berth/components/atproto/stream"
	"github.com/berth/berth/components/atproto/trust"
)

// Options are what an app is made from.
type Options struct {
	*market.Party
	Spec   api.MarketAppSpec
	Ledger Ledger
	// Streams are shared by the apps of a machine.
	Streams *stream.Hub
	// Now is the clock of the protocol's windows, and SafeNow the one by which a guest is given up. Unset, that is Now.
	Now, SafeNow func() time.Time
	// Changed is called when the app's status has changed. It must not block.
	Changed func()
	Log     *slog.Logger
}

// App is a party to the market for as long as its spec stays the same.
type App struct {
	Options
	Peers *Peers

	life   context.Context
	cancel context.CancelFunc
	duties sync.WaitGroup

	mu       sync.Mutex
	problems map[string]string
}

// New returns an app with no duties.
func New(options Options) *App {
	a := &App{Options: options, Peers: newPeers(), problems: map[string]string{}}
	if a.SafeNow == nil {
		a.SafeNow = a.Now
	}
	a.life, a.cancel = context.WithCancel(context.Background())
	return a
}

// Go runs a duty until the app is closed. After that it does nothing.
func (a *App) Go(duty func(context.Context)) {
	a.mu.Lock()
	defer a.mu.Unlock()
	if a.life.Err() == nil {
		a.duties.Go(func() { duty(a.life) })
	}
}

// Do runs work as a duty and waits for it. A caller that hangs up does not cut the work short, and none outlasts Close.
func Do[T any](ctx context.Context, a *App, work func(context.Context) (T, error)) (T, error) {
	var result, none T
	done := make(chan error, 1)
	a.Go(func(ctx context.Context) {
		var err error
		result, err = work(ctx)
		done <- err
	})
	select {
	case err := <-done:
		return result, err
	case <-ctx.Done():
		return none, ctx.Err()
	case <-a.life.Done():
		return none, a.life.Err()
	}
}

// Submissions returns the procedure by which a peer submits one of its own records. The record's value is not verified.
func (a *App) Submissions(take func(context.Context, atproto.Record) error) func(context.Context, string, market.RecordInput) (market.OK, error) {
	return func(ctx context.Context, caller string, input market.RecordInput) (market.OK, error) {
		if err := market.CheckAuthor(caller, input.URI); err != nil {
			return market.OK{}, err
		}
		return Do(ctx, a, func(ctx context.Context) (market.OK, error) {
			return market.OK{OK: true}, take(ctx, atproto.Record{URI: input.URI, CID: input.CID, Value: input.Record})
		})
	}
}

// Close ends the duties and waits for them. It publishes nothing, so it leaves what a crash would.
func (a *App) Close() {
	a.mu.Lock()
	a.cancel()
	a.mu.Unlock()
	a.duties.Wait()
}

// Calls reports whether the app calls its peers, or leaves all to the firehose.
func (a *App) Calls() bool { return a.Spec.Comms != api.CommsFirehose }

// Follows reports whether the app listens to a stream.
func (a *App) Follows() bool {
	return a.Spec.Comms != api.CommsXRPC && len(a.Spec.Network.FollowedStreams()) > 0
}

// Report notes that something lasting is wrong with a part of the app or, with nil, no longer is.
func (a *App) Report(part string, err error) {
	a.mu.Lock()
	before, had := a.problems[part]
	if delete(a.problems, part); err != nil {
		a.problems[part] = err.Error()
	}
	a.mu.Unlock()
	if err != nil && !had && a.life.Err() == nil {
		a.Log.Warn("a market app has a problem", "err", err)
	}
	if err != nil && err.Error() != before || err == nil && had {
		a.Changed()
	}
}

// Problems returns what has been reported, or "".
func (a *App) Problems() string {
	a.mu.Lock()
	defer a.mu.Unlock()
	return strings.Join(slices.Sorted(maps.Values(a.problems)), "; ")
}

// WelcomeVouched makes familiar those whom the account vouches for, so that a flood from strangers does not keep them out.
func (a *App) WelcomeVouched(ctx context.Context) {
	vouched, err := trust.Vouched(atproto.Optional(ctx), a.Network, a.DID)
	if err != nil && ctx.Err() == nil {
		a.Log.Debug("cannot list the account's vouches", "err", err)
	}
	for _, did := range vouched {
		a.Peers.Welcome(did)
	}
}

// Brief bounds a text that may quote a stranger, and makes it one line that cannot control a terminal.
func Brief(text string) string {
	text = strings.ReplaceAll(text, "\n", "; ")
	text = strings.ToValidUTF8(text[:min(len(text), 600)], "")
	return strings.Map(func(r rune) rune {
		if !unicode.IsPrint(r) {
			return ' '
		}
		return r
	}, text)
}

// Service is the URL at which peers call, or "" if there is none.
func (a *App) Service() string {
	if a.Calls() && !market.IsIroh(a.Origin) {
		return a.Origin
	}
	return ""
}

// Endpoints are where peers call if that is no URL.
func (a *App) Endpoints() []market.Endpoint {
	if a.Calls() && market.IsIroh(a.Origin) {
		return []market.Endpoint{market.EndpointAt(a.Origin)}
	}
	return nil
}

// TurnedDown reports whether a peer has refused a call for good. A 404 is its front's answer while the peer restarts.
func TurnedDown(err error) bool {
	return atproto.Refused(err) && atproto.Status(err) != http.StatusNotFound
}

// ErrNoRequester reports that the requester which a contract names is not running.
var ErrNoRequester = errors.New("the contract's requester is not running")

// State is what a controller observes of an app.
type State struct {
	// UpToDate is true if the app was started with its object's current spec and credential.
	Running, UpToDate bool
	// Suspended is true if the app makes no new contracts, for whatever reason.
	Suspended bool
	// Deaf is true if the app takes no calls, and none of its streams can be read. Unreachable is true if calls do not arrive.
	Deaf, Unreachable bool
	Origin, Problems  string
}

// ContractsOf lists the contracts that name a requester.
func ContractsOf(ctx context.Context, from client.Reader, requester client.Object) ([]api.ComputeContract, error) {
	var list api.ComputeContractList
	if err := from.List(ctx, &list, client.InNamespace(requester.GetNamespace())); err != nil {
		return nil, fmt.Errorf("list the contracts: %w", err)
	}
	return slices.DeleteFunc(list.Items, func(c api.ComputeContract) bool { return c.Spec.Requester != requester.GetName() }), nil
}
