//go:build linux

package settings

import (
	"context"
	"errors"
	"log/slog"
	"net/netip"
	"os"
	"path/filepath"
	"reflect"
	"slices"
	"strings"
	"sync/atomic"
	"testing"

	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/appliance/config"
	"github.com/berth/berth/appliance/internal/controller/controllertest"
	"github.com/berth/berth/appliance/internal/state"
)

// parts stands in for the rest of the daemon.
type parts struct {
	errCheck, errVault error
	vault              map[string]string
	allowed            []netip.Prefix
	followed, changed  int
}

func (p *parts) Check(context.Context, *config.Config) error { return p.errCheck }
func (*parts) Retry(client.ObjectKey)                        {}

func (p *parts) Put(_ context.Context, path string, secret []byte) error {
	if p.errVault == nil {
		p.vault[path] = string(secret)
	}
	return p.errVault
}

func (p *parts) Delete(context.Context, string) error { return nil }

func (p *parts) Allow(prefixes []netip.Prefix) error {
	p.allowed = prefixes
	return nil
}

func (p *parts) Follow(context.Context, *config.Config) error {
	p.followed++
	return nil
}

func newApplier(t *testing.T) (*Applier, *parts) {
	p := &parts{vault: map[string]string{}}
	a := &Applier{
		Current: new(atomic.Pointer[config.Config]), State: state.Dir(t.TempDir()), Preflight: p, Fence: p, Links: p,
		Objects: Objects{Client: controllertest.NewAPI().Build(), Vault: p, Market: p},
		Changed: func() { p.changed++ }, Log: slog.New(slog.DiscardHandler),
	}
	a.Current.Store(config.Default())
	return a, p
}

func parse(t *testing.T, text string) config.Document {
	t.Helper()
	doc, err := config.Reader{}.ReadDocument([]byte(text))
	if err != nil {
		t.Fatal(err)
	}
	return doc
}

func mustApply(t *testing.T, a *Applier, text string) api.ConfigResult {
	t.Helper()
	result, err := a.Apply(t.Context(), parse(t, text))
	if err != nil {
		t.Fatal(err)
	}
	return result
}

func TestASettingAppliesAtOnceOrWaitsForARestart(t *testing.T) {
	for _, c := range []struct{ text, applied, needRestart string }{
		{"{}", "", ""},
		{"spares: 3", "spares", ""},
		{"listen: ':7443'", "", "listen"},
		{"network: {allow: [10.1.0.0/16], range: 10.200.0.0/16}", "network.allow", "network.range"},
		{"network: {ports: 30000-30099, bind: 127.0.0.1}", "", "network.ports network.bind"},
		{"vault: {program: /opt/bao}", "vault.program", ""},
		{"vault: {keyFile: /etc/key}", "", "vault"},
		{"links: {addresses: [192.0.2.1], port: 18001}", "links.addresses", "links.port"},
		{"{postgres: {maxConnections: 50}, limits: {memory: 3Gi}}", "limits", "postgres"},
	} {
		running := config.Default()
		merged, result := merge(running, parse(t, c.text).Config)
		if strings.Join(result.Applied, " ") != c.applied || strings.Join(result.NeedRestart, " ") != c.needRestart {
			t.Errorf("%s: got %+v", c.text, result)
		}
		if _, back := merge(running, merged); len(back.NeedRestart) > 0 || !slices.Equal(back.Applied, result.Applied) || !reflect.DeepEqual(running, config.Default()) {
			t.Errorf("%s: the merged configuration differs in %+v, or the running one was changed", c.text, back)
		}
	}
}

func TestApplySavesEverySettingButPutsOnlySomeInForce(t *testing.T) {
	a, p := newApplier(t)
	mustApply(t, a, "{listen: ':7443', spares: 3, network: {allow: [10.1.0.0/16]}}")
	if now := a.Current.Load(); now.Listen != "" || now.Spares != 3 || len(p.allowed) != 1 || p.followed != 1 || p.changed != 1 {
		t.Errorf("listen is %q and spares %d, and the parts were told %+v", now.Listen, now.Spares, p)
	}
	if saved, err := Load("", a.State); err != nil || saved.Config.Listen != ":7443" || saved.Config.Spares != 3 {
		t.Errorf("the next start gets %+v and %v", saved.Config, err)
	}
}

const requester = "market: {requester: {handle: alice.test, password: hunter2}}"

func TestAConfigurationThatFailsChangesNothing(t *testing.T) {
	cause := errors.New("no")
	for _, failing := range []parts{{errCheck: cause}, {errVault: cause}} {
		a, p := newApplier(t)
		*p = failing
		before := a.Current.Load()
		_, err := a.Apply(t.Context(), parse(t, requester))
		_, errFile := os.Stat(a.State.Config())
		if !errors.Is(err, cause) || a.Current.Load() != before || errFile == nil || p.changed > 0 {
			t.Errorf("%+v: got %v, and something has changed", failing, err)
		}
	}
}

func TestAPasswordGoesOnlyToTheVault(t *testing.T) {
	a, p := newApplier(t)
	mustApply(t, a, requester)
	text, err := os.ReadFile(a.State.Config())
	if err != nil || strings.Contains(string(text), "hunter2") {
		t.Errorf("the saved file is %s (%v)", text, err)
	}
	// The next start reads the placeholder, which must not replace the password.
	if err := a.Start(t.Context(), parse(t, string(text))); err != nil || p.vault["market/passwords/requester"] != "hunter2" {
		t.Errorf("after a start the vault has %v (%v)", p.vault, err)
	}
}

func TestAnAppThatIsNoLongerConfiguredIsSuspended(t *testing.T) {
	a, _ := newApplier(t)
	own := new(api.MarketBidder)
	own.Namespace, own.Name = api.OperatorNamespace, "bidder"
	if err := a.Objects.Client.Create(t.Context(), own); err != nil {
		t.Fatal(err)
	}
	for _, text := range []string{requester, "{}", requester} {
		mustApply(t, a, text)
		var configured api.MarketRequester
		err := errors.Join(
			a.Objects.Client.Get(t.Context(), client.ObjectKey{Namespace: api.OperatorNamespace, Name: "requester"}, &configured),
			a.Objects.Client.Get(t.Context(), client.ObjectKeyFromObject(own), own))
		if err != nil || configured.Spec.Suspend != (text == "{}") || configured.Spec.Account.Handle != "alice.test" {
			t.Errorf("%s: the requester has %+v (%v)", text, configured.Spec, err)
		}
		if own.Spec.Suspend {
			t.Errorf("%s: a bidder that no configuration made was suspended", text)
		}
	}
}

func TestListedClustersAreCreatedButNeverChangedOrDeleted(t *testing.T) {
	a, _ := newApplier(t)
	for _, text := range []string{"clusters: [{name: web, minNodes: 1}]", "clusters: [{name: web, minNodes: 2}]", "{}"} {
		mustApply(t, a, text)
		web := api.NewCluster("web", "")
		if err := a.Objects.Client.Get(t.Context(), client.ObjectKeyFromObject(web), web); err != nil || web.Spec.Nodes.Min != 1 {
			t.Errorf("%s: the cluster keeps %d nodes (%v)", text, web.Spec.Nodes.Min, err)
		}
	}
}

func TestLoadPrefersAFileToTheSavedConfigurationToTheDefault(t *testing.T) {
	a, _ := newApplier(t)
	want := func(file string, spares int) {
		t.Helper()
		if doc, err := Load(file, a.State); err != nil || doc.Config.Spares != spares {
			t.Errorf("got %+v and %v, want %d spares", doc.Config, err, spares)
		}
	}
	want("", config.Default().Spares)
	mustApply(t, a, "spares: 3")
	want("", 3)
	file := filepath.Join(t.TempDir(), "berth.yaml")
	if err := os.WriteFile(file, []byte("spares: 4"), 0o600); err != nil {
		t.Fatal(err)
	}
	want(file, 4)
}
