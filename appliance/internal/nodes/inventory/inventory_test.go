//go:build linux

package inventory_test

import (
	"cmp"
	"errors"
	"fmt"
	"strings"
	"testing"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/appliance/config"
	"github.com/berth/berth/appliance/internal/nodes/inventory"
	"github.com/berth/berth/appliance/internal/nodes/nodestest"
)

func TestReleaseOf(t *testing.T) {
	for _, row := range []struct {
		deleted, stopped, shut, revoked bool
		want                            inventory.Release
	}{
		{want: inventory.ReleaseNone},
		{shut: true, want: inventory.ReleaseNone},
		{stopped: true, want: inventory.ReleaseNone},
		{deleted: true, want: inventory.ReleaseNone},
		{stopped: true, shut: true, want: inventory.ReleaseRentedWithoutVolumes},
		{revoked: true, want: inventory.ReleaseRented},
		{revoked: true, stopped: true, shut: true, want: inventory.ReleaseRented},
		{deleted: true, shut: true, want: inventory.ReleaseAll},
		{deleted: true, revoked: true, want: inventory.ReleaseAll},
	} {
		cluster := &api.Cluster{Spec: api.ClusterSpec{Running: new(!row.stopped)}}
		if row.deleted {
			cluster.DeletionTimestamp = new(metav1.Now())
		}
		if row.shut {
			cluster.Status.Conditions = []metav1.Condition{{Type: api.ConditionTenantPathShut, Status: metav1.ConditionTrue}}
		}
		if got := inventory.ReleaseOf(cluster, row.revoked); got != row.want {
			t.Errorf("%+v gives %d", row, got)
		}
	}
}

// requester returns one with the labels that every release has given it.
func requester(namespace, name, label string) *api.MarketRequester {
	r := &api.MarketRequester{ObjectMeta: metav1.ObjectMeta{Namespace: namespace, Name: name}}
	if label != "" {
		r.Labels = map[string]string{"socialweb.computer/" + label: "local"}
	}
	return r
}

func TestRequester(t *testing.T) {
	configured, local := requester(api.OperatorNamespace, "configured", ""), requester("local--buyer", "buyer", "market-network")
	gateways, dashes, suspended := requester("local--door", "door", "gateway"), requester("my--team", "team", ""), configured.DeepCopy()
	suspended.Spec.Suspend = true
	names := func(r *api.MarketRequester) func(*inventory.Snapshot) {
		return func(s *inventory.Snapshot) {
			s.Quota.Nodes.Requester = api.RequesterRef{Namespace: r.Namespace, Name: r.Name}
		}
	}
	for name, row := range map[string]struct {
		exist     []client.Object
		edit      func(*inventory.Snapshot)
		want, why string
	}{
		"none":                          {why: "berth market up"},
		"the configured one":            {exist: []client.Object{configured}, want: "configured"},
		"a local market's comes first":  {exist: []client.Object{configured, local}, want: "buyer"},
		"dashes make no local market":   {exist: []client.Object{configured, dashes}, want: "configured"},
		"a gateway's must be named":     {exist: []client.Object{gateways}, why: "berth market up"},
		"the named one":                 {exist: []client.Object{local, gateways}, edit: names(gateways), want: "door"},
		"the named one is missing":      {exist: []client.Object{configured}, edit: names(local), why: "does not exist"},
		"a suspended one":               {exist: []client.Object{suspended}, why: "is suspended"},
		"a tenant's cluster names none": {exist: []client.Object{configured}, edit: func(s *inventory.Snapshot) { s.Cluster.Spec.Account = "did:plc:a" }, why: "names none"},
		"a blocked gateway":             {exist: []client.Object{configured}, edit: func(s *inventory.Snapshot) { s.Quota.Blocked = errors.New("blocked") }, why: "blocked"},
		"no grant yet":                  {edit: func(s *inventory.Snapshot) { s.Quota.NeedsGrant = true }, why: "sign in"},
	} {
		s, store := nodestest.Snapshot(t, row.exist...)
		if row.edit != nil {
			row.edit(s)
		}
		got, err := store.Requester(t.Context(), s)
		if err != nil || cmp.Or(got, new(api.MarketRequester)).Name != row.want || (got == nil) == (s.NoRequester == nil) || !strings.Contains(fmt.Sprint(s.NoRequester), row.why) {
			t.Errorf("%s: got %v because %v (%v)", name, got, s.NoRequester, err)
		}
	}
}

func TestBootTimeout(t *testing.T) {
	local, localGateways := requester("local--buyer", "buyer", "market-network"), requester("local--door", "door", "gateway")
	gateways, dashes := requester(api.OperatorNamespace, "door", "gateway"), requester("my--team", "team", "")
	s, store := nodestest.Snapshot(t, local, localGateways, gateways, dashes,
		&api.Gateway{ObjectMeta: requester("local--door", "door", "market-network").ObjectMeta}, &api.Gateway{ObjectMeta: requester(api.OperatorNamespace, "door", "").ObjectMeta})
	for r, want := range map[*api.MarketRequester]time.Duration{local: 10, localGateways: 10, gateways: 2, dashes: 2, requester("", "", ""): 2} {
		if got, err := store.BootTimeout(t.Context(), s, api.RequesterRef{Namespace: r.Namespace, Name: r.Name}); got != want*time.Minute || err != nil {
			t.Errorf("the guests of %s/%s get %s (%v), want %d minutes", r.Namespace, r.Name, got, err, want)
		}
	}
	s.Config.BootTimeout = config.Duration(time.Hour)
	if got, _ := store.BootTimeout(t.Context(), s, api.RequesterRef{Namespace: local.Namespace, Name: local.Name}); got != time.Hour {
		t.Errorf("with nodes.bootTimeout they get %s", got)
	}
}

func TestTimers(t *testing.T) {
	s, _ := nodestest.Snapshot(t)
	lasted := func() time.Duration { return s.Lasted(inventory.NotReady, "a") }
	if nodestest.Elapse(s, time.Hour, func() { lasted() }); lasted() != time.Hour {
		t.Errorf("after an hour of reconciles, the state has lasted %s", lasted())
	}
	if nodestest.Elapse(s, time.Minute, func() {}); lasted() != 0 {
		t.Errorf("after a reconcile without it, the state has lasted %s", lasted())
	}
	s.Now = s.Now.Add(time.Hour)
	if s.Memory.Timers.Begin(s.Now); lasted() != 0 {
		t.Errorf("after an hour without a reconcile, the state has lasted %s", lasted())
	}
}
