//go:build linux

package gc

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/appliance/internal/controller/controllertest"
	"github.com/berth/berth/appliance/internal/controlplane/controlplanetest"
	"github.com/berth/berth/appliance/internal/records"
)

func TestClassify(t *testing.T) {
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
		"in use":                   {inventory{instances: a, definitions: defined, clusters: cluster("a", "first", nil), dirs: []string{"a", "first"}}, "[] []"},
		"lost":                     {inventory{instances: a, definitions: defined, dirs: []string{"a", "first"}}, "[a] []"},
		"lost before its record":   {inventory{instances: ab[:1]}, "[a] []"},
		"being recovered":          {inventory{instances: a, definitions: defined, dirs: []string{"first"}, clusters: cluster("", "", map[string]string{api.RecoveredAnnotation: "a"})}, "[] []"},
		"a spare":                  {inventory{instances: a, spares: []records.Spare{{Instance: "a"}}}, "[] []"},
		"half destroyed":           {inventory{instances: a, dirs: []string{"a"}}, "[] [a]"},
		"a restore that failed":    {inventory{instances: ab, definitions: defined, restores: restore, clusters: cluster("a", "", nil)}, "[] [b]"},
		"a restore that succeeded": {inventory{instances: ab, definitions: defined, restores: restore, clusters: cluster("b", "a", nil)}, "[] [a]"},
		"lost during a restore":    {inventory{instances: ab, definitions: defined, restores: restore}, "[a] [b]"},
		"another's logs":           {inventory{dirs: []string{"c", "c"}}, "[] [c]"},
	} {
		if got := fmt.Sprint(row.classify()); got != row.want {
			t.Errorf("%s: the orphans and the debris are %s, want %s", name, got, row.want)
		}
	}
}

type noBackups struct{}

func (noBackups) Remove(string) error { return nil }

func TestAnOrphanIsKeptForAWeek(t *testing.T) { synctest.Test(t, testAnOrphanIsKeptForAWeek) }

func testAnOrphanIsKeptForAWeek(t *testing.T) {
	const owner = "did:web:owner.test"
	ctx, fake := t.Context(), controlplanetest.New(t, nil)
	check := func(err error) {
		t.Helper()
		if err != nil {
			t.Fatal(err)
		}
	}
	options := Options{Objects: controllertest.NewAPI().Build(), Records: fake.Records, Host: fake.Host(), Backups: noBackups{}, Log: slog.New(slog.DiscardHandler)}
	for _, id := range []string{"debris", "old", "web"} {
		record, err := options.Host.Allocate(ctx, id)
		check(err)
		check(fake.Records.Advance(ctx, &record, func(i *records.Instance) { i.Bootstrapped = id == "old" }))
		fake.Machine.With(id, func(in *controlplanetest.Instance) { in.Database = true })
	}
	check(fake.Records.AddCredential(ctx, "old", api.Credential{Serial: "1", Subject: owner, CreatedAt: time.Now()}))
	web := api.NewCluster("web", "")
	web.Spec.DeleteAfter = &metav1.Duration{Duration: time.Hour}
	check(fake.Records.Define(ctx, "web", web))

	c := New(options)
	after := func(delay time.Duration, want ...string) {
		t.Helper()
		time.Sleep(delay)
		if check(c.sweep(ctx)); !slices.Equal(fake.Machine.IDs(), want) {
			t.Fatalf("%v are left, want %v", fake.Machine.IDs(), want)
		}
	}
	after(0, "debris", "old", "web")
	after(debrisAfter, "old", "web")
	if alerts := strings.Join(c.Alerts(), "\n"); !strings.Contains(alerts, "berth cluster recover web") || !strings.Contains(alerts, "lost-old") {
		t.Errorf("the alerts are %q", alerts)
	}

	t.Log("a new daemon goes on counting")
	c = New(options)
	after(keepFor-debrisAfter-time.Second, "old", "web")
	back, err := c.Recover(ctx, "web", "")
	if check(err); back.Name != "web" || back.Spec.DeleteAfter != nil {
		t.Errorf("it comes back as %+v", back)
	}
	if err := c.Purge(ctx, "web"); !errors.Is(err, records.ErrNoOrphan) {
		t.Errorf("purging a recovered cluster gives %v", err)
	}
	if left, err := c.List(ctx); err != nil || len(left.Items) != 1 || left.Items[0].Owner != owner || left.Items[0].Version != "1.34.3" {
		t.Errorf("the orphans are %+v: %v", left, err)
	}
	after(2*time.Second, "web")
}

// stuckBackups cannot be removed, and counts the attempts. Each takes a second, so that even a busy loop lets the fake clock move.
type stuckBackups struct{ attempts atomic.Int32 }

func (b *stuckBackups) Remove(string) error {
	b.attempts.Add(1)
	time.Sleep(time.Second)
	return errors.New("read-only file system")
}

func TestAFailedRemovalWaitsForTheNextSweep(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		ctx, fake, backups := t.Context(), controlplanetest.New(t, nil), new(stuckBackups)
		c := New(Options{Objects: controllertest.NewAPI().Build(), Records: fake.Records, Host: fake.Host(), Backups: backups, Log: slog.New(slog.DiscardHandler)})
		_, err := c.Host.Allocate(ctx, "web")
		if err := errors.Join(err, fake.Records.Define(ctx, "web", api.NewCluster("web", "")), c.sweep(ctx)); err != nil {
			t.Fatal(err)
		}
		time.Sleep(keepFor)
		ctx, cancel := context.WithTimeout(ctx, sweepInterval*3/2)
		defer cancel()
		if err := c.Start(ctx); err != nil || backups.attempts.Load() != 2 {
			t.Errorf("two sweeps made %d attempts: %v", backups.attempts.Load(), err)
		}
	})
}
