//go:build linux

package trade

import (
	"context"
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"time"

	"github.com/bluesky-social/indigo/atproto/atcrypto"
	"k8s.io/apimachinery/pkg/types"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/appliance/internal/endpoint"
	"github.com/berth/berth/appliance/internal/trade/app"
	"github.com/berth/berth/appliance/internal/trade/bidder"
	"github.com/berth/berth/appliance/internal/trade/requester"
	"github.com/berth/berth/components/atproto"
	"github.com/berth/berth/components/atproto/market"
	"github.com/berth/berth/components/atproto/trust"
	"github.com/berth/berth/components/ingress"
	"github.com/berth/berth/components/qemu"
	"github.com/berth/berth/components/vault"
)

const keysVersion = 1

// An instance is a running app, made from one generation of its object's spec.
type instance struct {
	*app.App
	key        appKey
	uid        types.UID
	generation int64
	credential string
	site       *ingress.Site
	// accelerator is a bidder's, and notice what its status says about that.
	accelerator qemu.Accelerator
	notice      string
	// One of these is set.
	bidder    *bidder.Bidder
	requester *requester.Requester
}

func (m *Market) stop(key appKey) {
	m.mu.Lock()
	in := m.apps[key]
	delete(m.apps, key)
	m.mu.Unlock()
	if in != nil {
		in.close()
	}
}

func (in *instance) close() {
	if in.site != nil {
		in.site.Close()
	}
	if in.App != nil {
		in.App.Close()
		in.Network.Close()
	}
}

// keys are an app's own. They last as long as its object.
type keys struct {
	signing  atcrypto.PrivateKey
	workload *ecdsa.PrivateKey
}

func keysPath(uid types.UID) string { return "market/apps/" + string(uid) }

func (m *Market) keys(ctx context.Context, uid types.UID) (k keys, err error) {
	var stored struct {
		Version  int    `json:"version"`
		Signing  []byte `json:"signing"`
		Workload []byte `json:"workload"`
	}
	text, err := m.Vault.Get(ctx, keysPath(uid))
	if errors.Is(err, vault.ErrNotFound) {
		// All but about one in four billion strings of 32 bytes are keys on both curves, and the parse below checks.
		stored.Version, stored.Signing, stored.Workload = keysVersion, make([]byte, 32), make([]byte, 32)
		rand.Read(stored.Signing)
		rand.Read(stored.Workload)
		text, _ = json.Marshal(stored) // nothing in it can fail
		err = m.Vault.Create(ctx, keysPath(uid), text)
	}
	if err != nil {
		return k, fmt.Errorf("load the app's keys: %w", err)
	}
	if json.Unmarshal(text, &stored) == nil && stored.Version <= keysVersion {
		if k.signing, err = atcrypto.ParsePrivateBytesK256(stored.Signing); err == nil {
			if k.workload, err = ecdsa.ParseRawPrivateKey(elliptic.P256(), stored.Workload); err == nil {
				return k, nil
			}
		}
	}
	return k, fmt.Errorf("%s in the vault is damaged or has a newer format: run the Berth that wrote it", keysPath(uid))
}

// credential returns what an app is started anew for when it changes: its password, or the id of its grant.
func (m *Market) credential(ctx context.Context, account api.MarketAccount) (string, error) {
	if account.GrantRef != "" {
		grant, err := m.Grants.Get(ctx, account.GrantRef)
		return grant.Session.SessionID, err
	}
	password, err := m.Vault.Get(ctx, account.PasswordRef)
	if err != nil {
		return "", fmt.Errorf("read the account's password from %s in the vault: %w", account.PasswordRef, err)
	}
	return string(password), nil
}

func (m *Market) logIn(ctx context.Context, in *instance, network *atproto.Network, account api.MarketAccount) (_ *atproto.Session, err error) {
	if account.GrantRef == "" {
		if in.credential, err = m.credential(ctx, account); err != nil {
			return nil, err
		}
		return network.Login(ctx, atproto.Account{Handle: account.Handle, PDS: account.PDS, Password: in.credential})
	}
	grant, err := m.Grants.Get(ctx, account.GrantRef)
	if err != nil {
		return nil, err
	}
	in.credential = grant.Session.SessionID
	return network.Resume(grant, func(ctx context.Context, next atproto.Grant) {
		ctx, cancel := context.WithTimeout(ctx, time.Minute)
		defer cancel()
		if err := m.Grants.Update(ctx, account.GrantRef, next); err != nil {
			m.Log.Warn("a refreshed grant was not stored, so a restart would end it", "app", in.key.String(), "err", err)
		}
	})
}

// join takes the app's endpoint and logs in. The endpoint comes first, because a PDS limits logins and this is
// tried again. The caller closes the instance if anything fails.
func (m *Market) join(ctx context.Context, in *instance, o object) (options app.Options, k keys, err error) {
	spec, origin := *o.spec, o.spec.SharedOrigin
	// A requester on the firehose alone needs an endpoint only for its guests' secrets.
	if origin == "" || in.key.kind == api.KindBidder {
		if in.site, err = m.Endpoints.Open(ctx, in.key.Name, spec); err == nil {
			origin = in.site.Origin
		} else if !errors.Is(err, endpoint.ErrNone) || in.key.kind == api.KindBidder {
			return options, k, err
		}
	}
	if spec.Comms == api.CommsFirehose && len(spec.Network.Relays) == 0 {
		return options, k, errors.New("comms is Firehose and no relay is named: add one to relays")
	}
	network, err := endpoint.Dial(spec.Network, spec.Account.PDS)
	if err != nil {
		return options, k, err
	}
	if k, err = m.keys(ctx, in.uid); err != nil {
		return options, k, err
	}
	session, err := m.logIn(ctx, in, network, spec.Account)
	if err != nil {
		return options, k, err
	}
	if o.status.DID != "" && o.status.DID != session.DID {
		return options, k, atproto.Refusal(http.StatusConflict, "AccountChanged",
			"its contracts are those of %s, and the account is now %s: change that back, or delete the %s first", o.status.DID, session.DID, in.key.kind)
	}
	o.status.DID = session.DID
	service := "market_requester"
	if in.key.kind == api.KindBidder {
		service = "bidder_attestation"
	}
	party, err := market.Join(ctx, session, k.signing, service, origin)
	if err != nil {
		return options, k, err
	}
	for _, did := range spec.Trust {
		if err := trust.Vouch(ctx, session, did); err != nil {
			return options, k, fmt.Errorf("vouch for %s: %w", did, err)
		}
	}
	spec.Suspend = spec.Suspend || o.GetDeletionTimestamp() != nil
	return app.Options{
		Party: party, Spec: spec, Ledger: m.ledgers.Of(string(in.uid)), Now: time.Now, Steady: m.Clock.Now,
		Log: m.Log.With("app", in.key.String()),
		// A start that fails must not ask for the next one at once.
		Changed: func() {
			if m.instance(in.key) == in {
				o.waker.wake(in.key.NamespacedName)
			}
		},
	}, k, nil
}
