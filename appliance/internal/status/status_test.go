//go:build linux

package status_test

import (
	"context"
	"errors"
	"maps"
	"slices"
	"strings"
	"testing"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/appliance/config"
	"github.com/berth/berth/appliance/internal/controller/controllertest"
	"github.com/berth/berth/appliance/internal/ha"
	"github.com/berth/berth/appliance/internal/status"
)

type checks []api.Check

func (c checks) Checks(context.Context) []api.Check { return slices.Clone(c) }

type alerts []string

func (a alerts) Alerts() []string { return a }

type spares struct{}

func (spares) Spares() (kept, started int) { return 2, 1 }

type group struct{ lease context.Context }

func (g group) Lease() context.Context { return g.lease }

func (group) Peers() []ha.Peer {
	return []ha.Peer{{ID: "a", Address: "a.test", Alive: true, Room: -1}, {ID: "b", Address: "b.test"}}
}

type unreadable struct{ client.Reader }

func (unreadable) List(context.Context, client.ObjectList, ...client.ListOption) error {
	return errors.New("no answer")
}

func newReporter(objects ...client.Object) *status.Reporter {
	reader, cfg := controllertest.NewAPI().WithObjects(objects...).Build(), config.Default()
	cfg.Group.Name = "pier"
	return &status.Reporter{
		Fixed: api.Status{Appliance: "0123abcd"}, Objects: reader, Cache: reader, Config: func() *config.Config { return cfg },
		Stores: checks{{Name: "database", OK: true}}, Spares: spares{},
		CheckKVM: func(*config.Config) api.Check { return api.Check{Name: "accelerator"} },
	}
}

func failed(checks []api.Check) (names []string) {
	for _, check := range checks {
		if !check.OK {
			names = append(names, check.Name)
		}
	}
	return names
}

func TestWhatMakesTheDaemonNotReady(t *testing.T) {
	expired, cancel := context.WithCancel(t.Context())
	cancel()
	for _, c := range []struct {
		name   string
		change func(*status.Reporter)
		failed []string
		// ready is the status's field, and readyz the result of the health endpoint's check.
		ready, readyz bool
	}{
		{"all is well", func(*status.Reporter) {}, nil, true, true},
		{"the database fails", func(r *status.Reporter) { r.Stores = checks{{Name: "database", Detail: "it is down"}} }, []string{"database"}, false, false},
		{"no cluster can be listed", func(r *status.Reporter) { r.Cache = unreadable{} }, []string{"clusters"}, false, true},
		{"the lease is held", func(r *status.Reporter) { r.Group = group{t.Context()} }, nil, true, true},
		{"the lease has expired", func(r *status.Reporter) { r.Group = group{expired} }, []string{"group"}, false, true},
		{"the disk is nearly full", func(r *status.Reporter) { r.Checkers = []status.Checker{checks{{Name: "disk"}}} }, []string{"disk"}, true, true},
		{"no bidder can be listed", func(r *status.Reporter) { r.Objects = unreadable{} }, nil, true, true},
	} {
		t.Run(c.name, func(t *testing.T) {
			r := newReporter()
			c.change(r)
			got, err := r.Report(t.Context()), r.Ready(t.Context())
			if got.Ready != c.ready || !slices.Equal(failed(got.Checks), c.failed) || (err == nil) != c.readyz {
				t.Errorf("ready is %t, the failed checks are %v, and /readyz gives %v", got.Ready, failed(got.Checks), err)
			}
		})
	}
}

func TestTheReportSumsUpObjectsAndParts(t *testing.T) {
	web, ill := api.NewCluster("web", ""), api.NewCluster("ill", "")
	web.Status.Phase, ill.Status.Phase, ill.Status.Alerts = api.PhaseReady, api.PhaseReady, []string{"it is nearly full"}
	named := metav1.ObjectMeta{Namespace: api.OperatorNamespace, Name: "main"}
	r := newReporter(web, ill, &api.MarketBidder{ObjectMeta: named},
		&api.Gateway{ObjectMeta: named, Status: api.GatewayStatus{Phase: api.GatewayFailed, Message: "no certificate"}},
		&api.SshGateway{ObjectMeta: named, Status: api.GatewayStatus{Phase: "Ready", Listeners: []api.Listener{{URL: "ssh://berth.test"}}}})
	r.Group, r.Alerters = group{t.Context()}, []status.Alerter{alerts{"the token expires"}}

	got := r.Report(t.Context())
	if got.Appliance != "0123abcd" || !got.Ready || got.Spares != 1 || !maps.Equal(got.Clusters, map[api.Phase]int{api.PhaseReady: 2}) || len(got.Bidders) != 1 {
		t.Errorf("got %+v", got)
	}
	if want := []string{"Failed: no certificate", "Ready at ssh://berth.test"}; !slices.Equal(got.Gateways, want) {
		t.Errorf("the gateways are %q, want %q", got.Gateways, want)
	}
	if want := []string{"appliance b at b.test is away", "the token expires", "main: no certificate", "ill: it is nearly full"}; !slices.Equal(got.Alerts, want) {
		t.Errorf("the alerts are %q, want %q", got.Alerts, want)
	}
	want := []api.Check{{Name: "database", OK: true}, {Name: "group", OK: true, Detail: "pier: a at a.test with room for 0"}, {Name: "accelerator"}}
	if !slices.Equal(got.Checks, want) {
		t.Errorf("the checks are %v, want %v", got.Checks, want)
	}
}

type machine struct {
	repairedAt time.Time
	full       bool
	jump       time.Duration
}

func (machine) CheckDisk() api.Check     { return api.Check{Name: "disk", OK: true} }
func (machine) CheckFirewall() api.Check { return api.Check{Name: "firewall", OK: true} }
func (m machine) RepairedAt() time.Time  { return m.repairedAt }
func (m machine) Full() bool             { return m.full }
func (m machine) Jump() time.Duration    { return m.jump }

func TestTheHostsChecksAndAlerts(t *testing.T) {
	for _, c := range []struct {
		machine
		external bool
		failed   []string
		alert    string
	}{
		{},
		{machine: machine{repairedAt: time.Now().Add(-time.Minute)}, failed: []string{"fence"}},
		{machine: machine{repairedAt: time.Now().Add(-2 * time.Hour)}},
		{machine: machine{full: true}, alert: "the disk is full"},
		{machine: machine{full: true}, external: true},
		{machine: machine{jump: time.Hour}, alert: "the clock has jumped 1h0m0s ahead"},
	} {
		host := status.Host{ExternalDatabase: c.external, Doctor: c.machine, Fence: c.machine, Disk: c.machine, Clock: c.machine}
		alert, _, _ := strings.Cut(strings.Join(host.Alerts(), ";"), ":")
		if got := failed(host.Checks(t.Context())); !slices.Equal(got, c.failed) || alert != c.alert {
			t.Errorf("%+v: the failed checks are %v, and the alert is %q", c, got, alert)
		}
	}
}
