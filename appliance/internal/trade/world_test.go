//go:build linux

package trade_test

import (
	"context"
	"crypto/ecdsa"
	"crypto/ed25519"
	"crypto/elliptic"
	"crypto/rand"
	"encoding/base64"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"net/http"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/bluesky-social/indigo/atproto/atcrypto"
	"golang.org/x/crypto/ssh"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/appliance/internal/trade/app"
	"github.com/berth/berth/components/atproto"
	"github.com/berth/berth/components/atproto/market"
	"github.com/berth/berth/components/atproto/stream"
	"github.com/berth/berth/components/atproto/trust"
	"github.com/berth/berth/components/ingress"
	"github.com/berth/berth/components/link"
	"github.com/berth/berth/components/localmarket"
	"github.com/berth/berth/components/localmarket/markettest"
	"github.com/berth/berth/components/postgres"
	"github.com/berth/berth/components/postgres/pgtest"
	"github.com/berth/berth/components/qemu"
)

const patience = 2 * time.Minute

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func eventually(t testing.TB, what string, done func() bool) {
	t.Helper()
	for deadline := time.Now().Add(patience); !done(); time.Sleep(10 * time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("%s: not within %s", what, patience)
		}
	}
}

// shared is one PostgreSQL for all tests, since starting one takes longer than most tests do.
var shared struct {
	start    sync.Once
	server   *postgres.Server
	cleanups []func()
}

// untilExit moves a test's cleanups to the end of TestMain.
type untilExit struct{ testing.TB }

func (untilExit) Cleanup(cleanup func()) { shared.cleanups = append(shared.cleanups, cleanup) }

func TestMain(m *testing.M) {
	m.Run()
	for _, cleanup := range slices.Backward(shared.cleanups) {
		cleanup()
	}
}

func sharedPostgres(t testing.TB) *postgres.Server {
	shared.start.Do(func() {
		options := pgtest.Options(untilExit{t})
		options.Budget = 120
		shared.server = pgtest.Start(untilExit{t}, options)
	})
	if shared.server == nil {
		t.Fatal("PostgreSQL did not start")
	}
	return shared.server
}

// A world is a local market on real PostgreSQL, with bidders and requesters in this process.
type world struct {
	*localmarket.Market
	ledgers app.Ledgers
	// streams are shared by the apps, as those of one machine are.
	streams  *stream.Hub
	accounts atomic.Int64
}

func newWorld(t testing.TB) *world {
	options := markettest.OptionsOn(t, sharedPostgres(t))
	options.Log = slog.New(slog.DiscardHandler)
	return &world{streams: app.NewStreams(), Market: markettest.Start(t, options), ledgers: must(app.OpenLedgers(t.Context(), options.DB))}
}

var errDead = errors.New("the process is dead")

// A fuse ends a party's life right after one of its effects on the world, before it learns the result.
type fuse struct {
	left  atomic.Int64
	blown atomic.Bool
}

func (f *fuse) pass(effect func() error) error {
	if f.blown.Load() {
		return errDead
	}
	err := effect()
	if f.left.Add(-1) == 0 {
		f.blown.Store(true)
		return errDead
	}
	return err
}

type fusedTransport struct {
	http.RoundTripper
	*fuse
}

func (f fusedTransport) RoundTrip(r *http.Request) (response *http.Response, err error) {
	if r.Method == http.MethodGet {
		return f.RoundTripper.RoundTrip(r)
	}
	if err := f.pass(func() error {
		response, err = f.RoundTripper.RoundTrip(r) //nolint:bodyclose // it is returned, or closed below
		return err
	}); err != nil {
		if response != nil {
			_ = response.Body.Close()
		}
		return nil, err
	}
	return response, nil
}

type fusedLedger struct {
	app.Ledger
	*fuse
}

func (f fusedLedger) Write(ctx context.Context, entries map[string]any) error {
	if strings.HasPrefix(slices.Collect(maps.Keys(entries))[0], "cursor/") && !f.blown.Load() {
		return f.Ledger.Write(ctx, entries)
	}
	return f.pass(func() error { return f.Ledger.Write(ctx, entries) })
}

// A party is what outlives the process of a bidder or a requester.
type party struct {
	// Party is the account as the test itself uses it. No fuse is in its way.
	*market.Party
	t       testing.TB
	world   *world
	spec    api.MarketAppSpec
	account localmarket.Account
	key     atcrypto.PrivateKey
	site    *ingress.Site
	fuse    fuse
	// origins are servers beside the local market that it may dial.
	origins []string
	// ahead is how far the party's clock is ahead.
	ahead atomic.Int64
	// requests counts those of its app to a PDS.
	requests atomic.Int64
}

func (w *world) party(t testing.TB, pds string, comms api.Comms) *party {
	name := fmt.Sprint("app", w.accounts.Add(1))
	p := &party{t: t, world: w, account: must(w.Account(t.Context(), pds, name)), key: must(atcrypto.GeneratePrivateKeyK256()), site: must(w.Site(name))}
	t.Cleanup(p.site.Close)
	if p.spec.Comms = comms; comms != api.CommsXRPC {
		p.spec.Network.Relays = []string{w.URL(localmarket.Relay)}
	}
	p.Party = p.join(nil)
	return p
}

func (p *party) join(f *fuse) *market.Party {
	network := must(atproto.NewNetwork(atproto.Access{
		PLCURL: p.world.URL(localmarket.PLC), Origins: p.origins, Hosts: p.world.Hosts(), CABundle: p.world.CABundle(),
	}))
	p.t.Cleanup(network.Close)
	if f != nil {
		network.HTTP.Transport = fusedTransport{countedTransport{network.HTTP.Transport, &p.requests}, f}
	}
	session := must(network.Login(context.Background(), atproto.Account{Handle: p.account.Handle, PDS: p.account.PDS, Password: p.account.Password}))
	return must(market.Join(context.Background(), session, p.key, "test", p.site.Origin))
}

func (p *party) now() time.Time { return time.Now().Add(time.Duration(p.ahead.Load())) }

func (p *party) options() app.Options {
	p.fuse.blown.Store(false)
	return app.Options{
		Party: p.join(&p.fuse), Spec: p.spec, Ledger: fusedLedger{p.world.ledgers.Of(p.DID), &p.fuse},
		Streams: p.world.streams, Now: p.now, Changed: func() {}, Log: slog.New(slog.DiscardHandler),
	}
}

func (p *party) vouch(other *party) {
	if err := trust.Vouch(context.Background(), p.Session, other.DID); err != nil {
		p.t.Fatal(err)
	}
}

func (p *party) count(collection string) int {
	return len(must(p.List(context.Background(), p.DID, collection, 1000)))
}

// quickGuests stand in for QEMU. Each reports as soon as it is started.
type quickGuests struct {
	*fuse
	mu      sync.Mutex
	guests  map[string]qemu.Status
	started []qemu.Spec
	// revived counts the calls of Revive, and kept has the times given to Keep.
	revived int
	kept    []time.Time
	// most is the largest number that ran at once.
	most   int
	silent bool
	// full is set while the host's disk is.
	full atomic.Bool
}

func (q *quickGuests) CheckSpace() error {
	if q.full.Load() {
		return errors.New("the disk is full")
	}
	return nil
}

func (q *quickGuests) Start(_ context.Context, spec qemu.Spec) error {
	return q.pass(func() error {
		q.mu.Lock()
		defer q.mu.Unlock()
		if _, ok := q.guests[spec.ID]; ok {
			return nil
		}
		public, _, _ := ed25519.GenerateKey(nil)
		key, status := must(ssh.NewPublicKey(public)), qemu.Status{ID: spec.ID, CPUs: spec.CPUs, Memory: spec.Memory}
		if !q.silent {
			status.Address = link.Ticket{Peer: link.Peer{Key: link.Key(public)}}.String()
			status.HostKeys = []qemu.HostKey{{Type: key.Type(), PublicKey: base64.StdEncoding.EncodeToString(key.Marshal()), Fingerprint: ssh.FingerprintSHA256(key)}}
		}
		q.guests[spec.ID], q.started = status, append(q.started, spec)
		q.most = max(q.most, len(q.guests))
		return nil
	})
}

func (q *quickGuests) Revive(_ context.Context, id string) error {
	q.change(id, func(guest *qemu.Status) { guest.State, q.revived = qemu.Running, q.revived+1 })
	return nil
}

func (q *quickGuests) Keep(id string, until time.Time) error {
	q.change(id, func(*qemu.Status) { q.kept = append(q.kept, until) })
	return nil
}

func (q *quickGuests) change(id string, edit func(*qemu.Status)) {
	q.mu.Lock()
	defer q.mu.Unlock()
	if guest, ok := q.guests[id]; ok {
		edit(&guest)
		q.guests[id] = guest
	}
}

func (q *quickGuests) Get(id string) (qemu.Status, bool) {
	q.mu.Lock()
	defer q.mu.Unlock()
	status, ok := q.guests[id]
	return status, ok
}

func (q *quickGuests) List() []qemu.Status {
	q.mu.Lock()
	defer q.mu.Unlock()
	return slices.Collect(maps.Values(q.guests))
}

func (q *quickGuests) Destroy(id string) error {
	return q.pass(func() error {
		q.mu.Lock()
		defer q.mu.Unlock()
		delete(q.guests, id)
		return nil
	})
}

func (q *quickGuests) starts() []qemu.Spec {
	q.mu.Lock()
	defer q.mu.Unlock()
	return slices.Clone(q.started)
}

func workloadKey() *ecdsa.PrivateKey { return must(ecdsa.GenerateKey(elliptic.P256(), rand.Reader)) }
