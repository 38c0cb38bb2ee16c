//go:build linux

package app

import (
	"context"
	"fmt"
	"slices"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/components/atproto/trust"
	"github.com/berth/berth/internal/retry"
	"github.com/berth/berth/internal/sleep"
)

const (
	handlePrefix = "handle/"
	// handleWait is how long a start waits for handles to resolve.
	handleWait = 5 * time.Second
	// handlePatience is how long after it was first listed a handle may start to resolve. After that it is more likely
	// a mistake that a stranger has registered.
	handlePatience = time.Hour
)

// A binding is the account that a handle means to the app. A handle can pass to anyone, so only its operator changes that.
type binding struct {
	// DID is empty until the handle has resolved.
	DID      string    `json:"did,omitempty"`
	ListedAt time.Time `json:"listedAt,omitzero"`
}

// Handles returns the account that each handle has meant since the app vouched for it.
func (a *App) Handles(ctx context.Context) (map[string]string, error) {
	bindings, err := Load[binding](ctx, a.Ledger, handlePrefix)
	dids := map[string]string{}
	for handle, b := range bindings {
		if b.DID != "" {
			dids[handle] = b.DID
		}
	}
	return dids, err
}

// BindHandle makes a handle mean an account from now on or, with "", forgets it.
func (a *App) BindHandle(ctx context.Context, handle, did string) error {
	var entry any
	if did != "" {
		entry = binding{DID: did}
	}
	err := a.Ledger.Write(ctx, map[string]any{handlePrefix + handle: entry})
	if err == nil {
		a.Report(handlePrefix+handle, nil)
	}
	return err
}

func (a *App) listedHandles() []string {
	return slices.DeleteFunc(slices.Compact(slices.Sorted(slices.Values(a.Spec.Trust))), func(account string) bool { return !api.IsHandle(account) })
}

// VouchForListed vouches for the accounts under trust. A handle that does not resolve is reported and tried again, and is no error.
func (a *App) VouchForListed(ctx context.Context) error {
	bindings, err := Load[binding](ctx, a.Ledger, handlePrefix)
	if err != nil {
		return err
	}
	for _, account := range a.Spec.Trust {
		switch b, known := bindings[account]; {
		case !api.IsHandle(account):
			err = trust.Vouch(ctx, a.Session, account)
		case b.DID != "":
			err = trust.Vouch(ctx, a.Session, b.DID)
		case !known:
			err = a.Ledger.Write(ctx, map[string]any{handlePrefix + account: binding{ListedAt: a.SafeNow()}})
		}
		if err != nil {
			return fmt.Errorf("vouch for %s: %w", account, err)
		}
	}
	tried, try := context.WithTimeout(ctx, handleWait)
	defer try()
	a.Go(func(ctx context.Context) {
		pause := retry.Policy{First: 15 * time.Second, Max: time.Hour, Jitter: 0.2}.Backoff()
		pending, _ := a.reviewHandles(ctx, a.listedHandles())
		for try(); len(pending) > 0 && sleep.For(ctx, pause.NextBackOff()); {
			pending, _ = a.reviewHandles(ctx, pending)
		}
	})
	<-tried.Done()
	return ctx.Err()
}

// ReviewHandles resolves the handles under trust again, and returns what is wrong with each.
func (a *App) ReviewHandles(ctx context.Context) []error {
	_, problems := a.reviewHandles(ctx, a.listedHandles())
	return problems
}

func (a *App) reviewHandles(ctx context.Context, handles []string) (failed []string, problems []error) {
	results := make([]error, len(handles))
	var reviewing errgroup.Group
	reviewing.SetLimit(16)
	for i, handle := range handles {
		reviewing.Go(func() error {
			if results[i] = a.reviewHandle(ctx, handle); ctx.Err() == nil {
				a.Report(handlePrefix+handle, results[i])
			}
			return nil
		})
	}
	_ = reviewing.Wait() // none returns an error
	for i, err := range results {
		if err != nil {
			failed, problems = append(failed, handles[i]), append(problems, err)
		}
	}
	return failed, problems
}

// reviewHandle vouches for a handle that resolves for the first time. It never moves a vouch to another account.
func (a *App) reviewHandle(ctx context.Context, handle string) error {
	did, unresolved := a.ResolveHandle(ctx, handle)
	bindings, err := Load[binding](ctx, a.Ledger, handlePrefix)
	switch b := bindings[handle]; {
	case err != nil:
		return err
	case unresolved != nil && b.DID != "":
		return fmt.Errorf("%s under trust no longer resolves, and %s keeps its vouch: list that DID in its place (%.200s)", handle, b.DID, unresolved.Error())
	case unresolved != nil:
		return fmt.Errorf("%s under trust does not resolve, so it has no vouch: correct it, or list the account's DID (%.200s)", handle, unresolved.Error())
	case b.DID == did:
		return nil
	case b.DID != "":
		return fmt.Errorf("%s under trust has passed from %s to %s, which gets no vouch: list the first DID in its place, or trust the second with `berth market trust add %[1]s`",
			handle, b.DID, did)
	case a.SafeNow().Sub(b.ListedAt) > handlePatience:
		return fmt.Errorf("%s under trust did not resolve when it was listed, and is now %s: if that is the account that you meant, run `berth market trust add %[1]s`", handle, did)
	}
	if err := trust.Vouch(ctx, a.Session, did); err != nil {
		return fmt.Errorf("vouch for %s: %w", handle, err)
	}
	a.Peers.Welcome(did)
	return a.BindHandle(ctx, handle, did)
}
