//go:build linux

// Package trade runs the bidders and requesters of an appliance. Both are called apps.
//
// The controllers in controller/marketapp and controller/contract decide what runs, and call this package to do it.
// Restarting an app loses nothing, because it keeps its state in its ledger, in its repo or in a contract's status.
package trade

import (
	"context"
	"crypto/ecdsa"
	"crypto/ed25519"
	"crypto/elliptic"
	"crypto/hkdf"
	"crypto/rand"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"log/slog"
	"net/http"
	"strings"
	"time"

	"github.com/bluesky-social/indigo/atproto/atcrypto"
	"k8s.io/apimachinery/pkg/types"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/appliance/internal/endpoint"
	"github.com/berth/berth/appliance/internal/grants"
	"github.com/berth/berth/appliance/internal/running"
	"github.com/berth/berth/appliance/internal/safeclock"
	"github.com/berth/berth/appliance/internal/trade/app"
	"github.com/berth/berth/appliance/internal/trade/bidder"
	"github.com/berth/berth/appliance/internal/trade/requester"
	"github.com/berth/berth/components/atproto"
	"github.com/berth/berth/components/atproto/market"
	"github.com/berth/berth/components/atproto/stream"
	"github.com/berth/berth/components/ingress"
	"github.com/berth/berth/components/iroh"
	"github.com/berth/berth/components/qemu"
	"github.com/berth/berth/components/vault"
	"github.com/berth/berth/internal/refusal"
)

const (
	keysVersion = 1
	// endpointRetry is how long a requester runs without its endpoint before it is started again.
	endpointRetry = 2 * time.Minute
)

// Registry has the running apps. The zero value is empty, and safe for concurrent use.
type Registry = running.Set[appKey, *instance]

type appKey struct {
	types.NamespacedName
	kind api.AppKind
}

// An instance is a running app, made from one generation of its object's spec.
type instance struct {
	*app.App
	key        appKey
	uid        types.UID
	generation int64
	credential string
	site       *ingress.Site
	// noEndpoint says why a requester runs without the endpoint that it asks for, until retryAt.
	noEndpoint error
	retryAt    time.Time
	// accelerator is a bidder's, and notice is what its status says about the accelerator.
	accelerator qemu.Accelerator
	notice      string
	// One of these is set.
	bidder    *bidder.Bidder
	requester *requester.Requester
}

// Close also undoes a start that has failed.
func (in *instance) Close() {
	if in.site != nil {
		in.site.Close()
	}
	if in.App != nil {
		in.App.Close()
		in.Network.Close()
	}
}

func (in *instance) endpointError() error {
	if in.site != nil {
		return in.site.Broken()
	}
	return in.noEndpoint
}

// Queue asks a controller to reconcile an object. It must not block.
type Queue interface{ Enqueue(types.NamespacedName) }

// Launcher does the part of starting an app that bidders and requesters share: its endpoint, its keys and its login.
type Launcher struct {
	Registry  *Registry
	Ledgers   app.Ledgers
	Vault     vault.Vault
	Grants    *grants.Store
	Endpoints endpoint.Sources
	Streams   *stream.Hub
	Clock     *safeclock.Clock
	Log       *slog.Logger
}

// observe compares the running app, if there is one, with its object.
func (l *Launcher) observe(ctx context.Context, key appKey, object client.Object, account api.MarketAccount) app.State {
	in := l.Registry.Get(key)
	if in == nil {
		return app.State{}
	}
	state := app.State{
		Running: true, Origin: in.Origin, Suspended: in.Spec.Suspend, Deaf: in.Deaf(), Unreachable: in.Unreachable(),
		Problems: strings.Trim(in.notice+"; "+in.Problems(), "; "),
	}
	if err := in.endpointError(); err != nil {
		state.Unreachable, state.Problems = true, strings.Trim(err.Error()+"; "+state.Problems, "; ")
	}
	if in.uid == object.GetUID() && in.generation == object.GetGeneration() && (in.noEndpoint == nil || time.Now().Before(in.retryAt)) {
		// An app keeps running while the vault cannot be read.
		credential, err := l.credential(ctx, account)
		state.UpToDate = err != nil || credential == in.credential
	}
	return state
}

// erase deletes the ledger and the keys of an app that has stopped.
func (l *Launcher) erase(ctx context.Context, uid types.UID) error {
	return errors.Join(l.Ledgers.Drop(ctx, string(uid)), l.Vault.Delete(ctx, keysPath(uid)))
}

// keys are an app's own. They last as long as its object.
type keys struct {
	signing  atcrypto.PrivateKey
	workload *ecdsa.PrivateKey
	// endpoint is derived from the signing key, and does not give it away.
	endpoint ed25519.PrivateKey
}

func keysPath(uid types.UID) string { return "market/apps/" + string(uid) }

func (l *Launcher) keys(ctx context.Context, uid types.UID) (k keys, err error) {
	var stored struct {
		Version  int    `json:"version"`
		Signing  []byte `json:"signing"`
		Workload []byte `json:"workload"`
	}
	text, err := l.Vault.Get(ctx, keysPath(uid))
	if errors.Is(err, vault.ErrNotFound) {
		// All but about one in four billion strings of 32 bytes are keys on both curves, and the parse below checks.
		stored.Version, stored.Signing, stored.Workload = keysVersion, make([]byte, 32), make([]byte, 32)
		rand.Read(stored.Signing)
		rand.Read(stored.Workload)
		text, _ = json.Marshal(stored) // nothing in it can fail
		err = l.Vault.Create(ctx, keysPath(uid), text)
	}
	if err != nil {
		return k, fmt.Errorf("load the app's keys: %w", err)
	}
	if json.Unmarshal(text, &stored) == nil && stored.Version <= keysVersion {
		if k.signing, err = atcrypto.ParsePrivateBytesK256(stored.Signing); err == nil {
			if k.workload, err = ecdsa.ParseRawPrivateKey(elliptic.P256(), stored.Workload); err == nil {
				seed, err := hkdf.Key(sha256.New, stored.Signing, nil, "berth iroh endpoint", ed25519.SeedSize)
				k.endpoint = ed25519.NewKeyFromSeed(seed)
				return k, err
			}
		}
	}
	return k, fmt.Errorf("%s in the vault is damaged or has a newer format: run the Berth that wrote it", keysPath(uid))
}

// credential returns an app's password, or the id of its grant. The app is restarted when that changes.
func (l *Launcher) credential(ctx context.Context, account api.MarketAccount) (string, error) {
	if account.GrantRef != "" {
		grant, err := l.Grants.Get(ctx, account.GrantRef)
		return grant.Session.SessionID, err
	}
	password, err := l.Vault.Get(ctx, account.PasswordRef)
	if err != nil {
		return "", fmt.Errorf("read the account's password from %s in the vault: %w", account.PasswordRef, err)
	}
	return string(password), nil
}

func (l *Launcher) logIn(ctx context.Context, in *instance, network *atproto.Network, account api.MarketAccount) (_ *atproto.Session, err error) {
	if account.GrantRef == "" {
		if in.credential, err = l.credential(ctx, account); err != nil {
			return nil, err
		}
		return network.Login(ctx, atproto.Account{Handle: account.Handle, PDS: account.PDS, Password: in.credential})
	}
	grant, err := l.Grants.Get(ctx, account.GrantRef)
	if err != nil {
		return nil, err
	}
	in.credential = grant.Session.SessionID
	return network.Resume(grant, func(ctx context.Context, next atproto.Grant) {
		ctx, cancel := context.WithTimeout(ctx, time.Minute)
		defer cancel()
		if err := l.Grants.Update(ctx, account.GrantRef, next); err != nil {
			l.Log.Warn("cannot store a refreshed OAuth grant; after a restart its account must sign in again", "app", in.key.String(), "err", err)
		}
	})
}

// openEndpoint returns the app's origin. A requester can do without one, unless its guests have secrets.
func (l *Launcher) openEndpoint(ctx context.Context, in *instance, spec api.MarketAppSpec, k keys) (origin string, err error) {
	switch {
	case spec.SharedOrigin != "" && in.key.kind != api.KindBidder:
		return spec.SharedOrigin, nil
	case spec.Endpoint.Iroh:
		// A requester must be able to release its contracts while iroh's relays are away.
		if in.site, err = l.Endpoints.OpenIroh(ctx, k.endpoint); err != nil && in.key.kind != api.KindBidder && ctx.Err() == nil {
			in.noEndpoint, in.retryAt = err, time.Now().Add(endpointRetry)
			return "", nil
		}
	default:
		in.site, err = l.Endpoints.Open(ctx, in.key.Name, spec)
	}
	if err == nil {
		return in.site.Origin, nil
	} else if errors.Is(err, endpoint.ErrNone) && in.key.kind != api.KindBidder {
		return "", nil
	}
	return "", err
}

// join opens the app's endpoint, logs in, and sets the DID in status. The endpoint comes first, because a failed start is
// retried and a PDS limits logins. The caller closes the instance if anything fails.
func (l *Launcher) join(ctx context.Context, in *instance, spec api.MarketAppSpec, status *api.MarketAppStatus, queue Queue) (options app.Options, k keys, err error) {
	if k, err = l.keys(ctx, in.uid); err != nil {
		return options, k, err
	}
	origin, err := l.openEndpoint(ctx, in, spec, k)
	if err != nil {
		return options, k, err
	}
	if err := app.CheckStreams(spec); err != nil {
		return options, k, err
	}
	network, err := endpoint.Dial(spec.Network, spec.Account.PDS)
	if err != nil {
		return options, k, err
	}
	network.CallThrough(iroh.Scheme, l.Endpoints.Iroh)
	network.Share(l.Endpoints.Limits)
	// An app that does not start keeps none of its promises.
	ctx = atproto.Essential(ctx)
	session, err := l.logIn(ctx, in, network, spec.Account)
	if err != nil && in.noEndpoint != nil {
		return options, k, fmt.Errorf("%w; %s", err, in.noEndpoint.Error())
	} else if err != nil {
		return options, k, err
	}
	if status.DID != "" && status.DID != session.DID {
		return options, k, refusal.Named(http.StatusConflict, "AccountChanged",
			"its contracts are those of %s, and the account is now %s: change that back, or delete the %s first", status.DID, session.DID, in.key.kind)
	}
	status.DID = session.DID
	service := "market_requester"
	if in.key.kind == api.KindBidder {
		service = "bidder_attestation"
	}
	party, err := market.Join(ctx, session, k.signing, service, origin)
	if err != nil {
		return options, k, err
	}
	return app.Options{
		Party: party, Spec: spec, Ledger: l.Ledgers.Of(string(in.uid)), Now: time.Now, SafeNow: l.Clock.Now,
		Streams: l.Streams, Log: l.Log.With("app", in.key.String()),
		// Only a registered app is enqueued. Otherwise a failed start would be retried without a delay.
		Changed: func() {
			if l.Registry.Get(in.key) == in {
				queue.Enqueue(in.key.NamespacedName)
			}
		},
	}, k, nil
}
