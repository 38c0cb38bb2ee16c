//go:build linux

package gc

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/controller-runtime/pkg/client/fake"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/appliance/config"
	"github.com/berth/berth/appliance/internal/records"
	"github.com/berth/berth/components/postgres"
	"github.com/berth/berth/components/postgres/pgtest"
)

func TestMain(m *testing.M) {
	postgres.RunHelper(os.Args)
	m.Run()
}

func TestSort(t *testing.T) {
	cluster := func(instance, first string, annotations map[string]string) []api.Cluster {
		return []api.Cluster{{ObjectMeta: metav1.ObjectMeta{Annotations: annotations}, Status: api.ClusterStatus{Instance: instance, FirstInstance: first}}}
	}
	a, ab := []records.Instance{{ID: "a"}}, []records.Instance{{ID: "a", Bootstrapped: true}, {ID: "b", Bootstrapped: true}}
	defined := map[string]records.Definition{"a": {Instance: "a", Cluster: cluster("a", "first", nil)[0]}}
	restore := []records.Restore{{Instance: "b", Replaces: "a"}}
	for name, row := range map[string]struct {
		inventory
		want string
	}{
		"in use":                   {inventory{leases: a, definitions: defined, clusters: cluster("a", "first", nil), dirs: []string{"a", "first"}}, "[] []"},
		"lost":                     {inventory{leases: a, definitions: defined, dirs: []string{"a", "first"}}, "[a] []"},
		"lost before its record":   {inventory{leases: ab[:1]}, "[a] []"},
		"being recovered":          {inventory{leases: a, definitions: defined, dirs: []string{"first"}, clusters: cluster("", "", map[string]string{api.RecoveredAnnotation: "a"})}, "[] []"},
		"a spare":                  {inventory{leases: a, spares: []records.Spare{{Instance: "a"}}}, "[] []"},
		"half destroyed":           {inventory{leases: a, dirs: []string{"a"}}, "[] [a]"},
		"a restore that failed":    {inventory{leases: ab, definitions: defined, restores: restore, clusters: cluster("a", "", nil)}, "[] [b]"},
		"a restore that succeeded": {inventory{leases: ab, definitions: defined, restores: restore, clusters: cluster("b", "a", nil)}, "[] [a]"},
		"lost during a restore":    {inventory{leases: ab, definitions: defined, restores: restore}, "[a] [b]"},
		"another's logs":           {inventory{dirs: []string{"c", "c"}}, "[] [c]"},
	} {
		if got := fmt.Sprint(row.sort()); got != row.want {
			t.Errorf("%s: the orphans and the debris are %s, want %s", name, got, row.want)
		}
	}
}

func TestAnOrphanIsKeptForAWeek(t *testing.T) {
	const owner = "did:web:owner.test"
	ctx, now := t.Context(), time.Now()
	check := func(err error) {
		t.Helper()
		if err != nil {
			t.Fatal(err)
		}
	}
	tables, err := records.Open(ctx, pgtest.Open(t, pgtest.Start(t, pgtest.Options(t)), "records"))
	check(err)
	var destroyed []string
	options := Options{
		Objects: fake.NewClientBuilder().WithScheme(api.NewScheme()).Build(), Records: tables, Log: slog.New(slog.DiscardHandler),
		Now: func() time.Time { return now }, Stop: func(string) error { return nil }, DefaultVersion: func() string { return "1.34.3" },
		Destroy: func(ctx context.Context, id, _ string) error {
			destroyed = append(destroyed, id)
			return tables.Release(ctx, id)
		},
	}
	for _, id := range []string{"debris", "old", "web"} {
		lease, err := tables.Lease(ctx, id, records.Pool{Subnets: 9, Ports: config.PortRange{First: 1, Last: 9}, Usable: func(int) bool { return true }})
		check(err)
		check(tables.Advance(ctx, &lease, func(i *records.Instance) { i.Bootstrapped = id == "old" }))
	}
	check(tables.AddCredential(ctx, "old", api.Credential{Serial: "1", Subject: owner, CreatedAt: now}))
	web := api.NewCluster("web", "")
	web.Spec.DeleteAfter = &metav1.Duration{Duration: time.Hour}
	check(tables.Define(ctx, "web", web))

	k := New(options)
	after := func(wait time.Duration, want ...string) {
		t.Helper()
		now = now.Add(wait)
		if check(k.sweep(ctx)); !slices.Equal(destroyed, want) {
			t.Fatalf("%v are destroyed, want %v", destroyed, want)
		}
	}
	after(0)
	after(debrisAfter, "debris")
	if alerts := strings.Join(k.Alerts(), "\n"); !strings.Contains(alerts, "berth cluster recover web") || !strings.Contains(alerts, "lost-old") {
		t.Errorf("the alerts are %q", alerts)
	}

	t.Log("a new daemon goes on counting")
	k = New(options)
	after(keepFor-debrisAfter-time.Second, "debris")
	back, err := k.Recover(ctx, "web", "")
	if check(err); back.Name != "web" || back.Spec.DeleteAfter != nil {
		t.Errorf("it comes back as %+v", back)
	}
	if err := k.Purge(ctx, "web"); !errors.Is(err, records.ErrNoOrphan) {
		t.Errorf("purging a recovered cluster gives %v", err)
	}
	if left, err := k.List(ctx); err != nil || len(left.Items) != 1 || left.Items[0].Owner != owner {
		t.Errorf("the orphans are %+v: %v", left, err)
	}
	after(2*time.Second, "debris", "old")
}
