//go:build linux

package update

import (
	"bytes"
	"context"
	"encoding/json"
	"net/http"
	"net/http/httptest"
	"os"
	"slices"
	"strings"
	"sync/atomic"
	"testing"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/appliance/config/configtest"
	"github.com/berth/berth/init/internal/esp"
	"github.com/berth/berth/internal/fsutil"
)

func TestUpdateAndRollback(t *testing.T) {
	one, two := build("one", 1), build("two", 1)
	m := newMachine(t, one)
	_, err := m.running(one).Rollback(t.Context(), quiet())
	configtest.WantError(t, err, "no earlier root")

	_, trial := m.update(one, two)
	if at := bytes.Index(configtest.Load(t, m.path("disk")), []byte("root of two")); at != 4<<20 {
		t.Errorf("the root is at %d, want it in the idle partition", at)
	}
	m.want("var/cache/kubernetes/k-one/kube-apiserver", "a program")
	configtest.WantError(t, trial.Check(t.Context()), "the daemon does not answer")
	configtest.Must(t, trial.Keep())
	m.write("var/lib/table", "after")

	_, err = m.boot(two, "The update to two was kept").Rollback(t.Context(), quiet())
	configtest.WantError(t, err, "copy Kubernetes k-two")
	m.write("kubernetes/k-two/kube-apiserver", "a later program")
	_, err = m.running(two).Rollback(t.Context(), quiet())
	configtest.Must(t, err)
	_, trial = m.try(one)
	configtest.Must(t, trial.Keep())
	m.boot(one, "The rollback to one was kept")
	m.want("var/lib/table", "after")
}

func TestFailedTrial(t *testing.T) {
	for format, data := range map[int]string{1: "during", 2: "before"} {
		one := build("one", 1)
		m := newMachine(t, one)
		u, _ := m.update(one, build("two", format))
		m.write("var/lib/table", "during")
		configtest.Must(t, u.Reject("it broke", true))
		_, err := m.boot(one, "The update to two was undone, because it broke").Rollback(t.Context(), quiet())
		configtest.WantError(t, err, "failed its trial")
		m.want("var/lib/table", data)

		// The same file may be tried again, and the old reason is not given for a new failure.
		m.update(one, build("two", format))
		m.boot(one, "its trial boot ended early")
	}
}

func TestTrialLeavesDisksAlone(t *testing.T) {
	disks := []string{"berth/guests/a/disk.qcow2", "berth/volumes/b"}
	for _, powerCut := range []bool{false, true} {
		one := build("one", 1)
		m := newMachine(t, one)
		for _, name := range append(disks, "berth/config.json") {
			m.write("var/lib/"+name, "before")
		}
		// The disk is larger than any free space, which must not count against the update.
		configtest.Must(t, os.Truncate(m.path("var/lib/"+disks[0]), 8<<40))
		configtest.Must(t, os.Chmod(m.path("var/lib/berth"), 0o710))
		u, _ := m.update(one, build("two", 2))
		for _, name := range disks {
			if fsutil.Exists(m.path("var/update/before/" + name)) {
				t.Errorf("%s was copied", name)
			}
		}
		for _, name := range append(disks, "berth/config.json") {
			m.write("var/lib/"+name, "during")
		}
		if powerCut {
			configtest.Must(t, u.carryDisks())
		}
		m.boot(one, "the data is as it was")
		m.want("var/lib/berth/config.json", "before")
		for _, name := range disks {
			m.want("var/lib/"+name, "during")
		}
		if info, err := os.Stat(m.path("var/lib/berth")); err != nil || info.Mode().Perm() != 0o710 {
			t.Errorf("the state directory is %v (%v)", info, err)
		}
	}
}

func TestUpdateEndsGuestsOnlyIfTold(t *testing.T) {
	for _, told := range []bool{false, true} {
		old := build("1", 1)
		m := newMachine(t, old)
		var ended atomic.Bool
		daemon := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			w.Header().Set("Content-Type", "application/json")
			var answer any = struct{}{}
			if strings.HasSuffix(r.URL.Path, "/marketbidders") {
				answer = api.MarketBidderList{Items: []api.MarketBidder{{Status: api.MarketBidderStatus{Guests: make([]api.SoldGuest, 1)}}}}
			} else if r.Method == http.MethodDelete && r.URL.Path == api.RoutePrefix+"/guests" {
				ended.Store(true)
			}
			_ = json.NewEncoder(w).Encode(answer)
		}))
		defer daemon.Close()
		options := quiet()
		options.EndGuests = told
		configtest.Must(t, m.send(m.runningWith(old, daemon.URL), m.pack(build("2", 1), "a root"), options))
		if ended.Load() != told {
			t.Errorf("with --end-guests=%t, the guests were ended: %t", told, ended.Load())
		}
	}
}

func TestNoRollbackAcrossAMigration(t *testing.T) {
	one, two := build("one", 1), build("two", 2)
	m := newMachine(t, one)
	_, trial := m.update(one, two)
	configtest.Must(t, trial.Keep())
	_, err := m.boot(two, "was kept").Rollback(t.Context(), quiet())
	configtest.WantError(t, err, "the data was migrated (tables has format 2, and Berth one knows 1)")
}

func TestPowerCuts(t *testing.T) {
	one, two := build("one", 1), build("two", 2)
	t.Run("while the data is put back", func(t *testing.T) {
		m := newMachine(t, one)
		u, _ := m.update(one, two)
		m.write("var/lib/table", "during")
		configtest.Must(t, os.Rename(u.Stored, u.path(scratchDir)))
		m.boot(one, "the data is as it was")
		m.want("var/lib/table", "before")
	})
	t.Run("while the root is kept", func(t *testing.T) {
		m := newMachine(t, one)
		u, _ := m.update(one, two)
		m.write("var/lib/table", "during")
		configtest.Must(t, u.withEntries(func(dir esp.Dir, own esp.Entry, _ *esp.Entry) error { return dir.Keep(own) }))
		m.boot(two, "was kept")
		m.want("var/lib/table", "during")
	})
}

func TestInterruptedWriteLeavesNoWayIntoTheIdleRoot(t *testing.T) {
	one, two := build("one", 1), build("two", 1)
	m := newMachine(t, one)
	u, trial := m.update(one, two)
	configtest.Must(t, trial.Keep())
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	_, err := u.Update(ctx, bytes.NewReader(m.pack(build("three", 1), "a root")), []string{m.key.Public}, Options{Progress: func(step string, _ int) {
		if strings.HasPrefix(step, "Writing") {
			cancel()
		}
	}})
	configtest.WantError(t, err, "write the inactive root partition")
	_, err = m.boot(two, "The update to two was kept").Rollback(t.Context(), quiet())
	configtest.WantError(t, err, "no earlier root")
}

func TestRefusedUpdateTouchesNothing(t *testing.T) {
	one := build("one", 2)
	m := newMachine(t, one)
	before, good := m.contents(), m.pack(build("two", 2), "a root")
	arm, earlier := build("two", 2), build("two", 2)
	arm.Architecture, earlier.PostgreSQL = "arm64", 16
	refused := func(u *Updater, file []byte, o Options, want string) {
		t.Helper()
		err := m.send(u, file, o)
		configtest.WantError(t, err, "nothing was changed")
		if configtest.WantError(t, err, want); m.contents() != before {
			t.Fatalf("%s: something was changed", want)
		}
	}
	for want, file := range map[string][]byte{
		"cut short":                   good[:bytes.LastIndex(good, []byte("a tree"))],
		"changed after it was signed": bytes.Replace(good, []byte("a tree"), []byte("a trap"), 1),
		"does not trust":              newMachine(t, one).pack(build("two", 2), "a root"),
		"has format 2 and this Berth": bytes.Replace(good, []byte(`"format": 1`), []byte(`"format": 2`), 1),
		"already runs it":             m.pack(one, "a root"),
		"does not fit":                m.pack(build("two", 2), strings.Repeat("x", 1<<20+1)),
		"it is for arm64":             m.pack(arm, "a root"),
		"it has PostgreSQL 16":        m.pack(earlier, "a root"),
		"the data was migrated":       m.pack(build("two", 1), "a root"),
	} {
		refused(m.running(one), file, quiet(), want)
	}
	mirrored := quiet()
	mirrored.Mirrored = true
	refused(m.running(one), good, mirrored, "the data is mirrored")
	secure := m.running(one)
	secure.SecureBoot = true
	refused(secure, good, quiet(), "Secure Boot is on")

	external := quiet()
	earlier.Formats["tables"], external.ExternalDatabase = 3, true
	refused(m.running(one), m.pack(earlier, "a root"), external, "give --backed-up")
	external.BackedUp = true
	configtest.Must(t, m.send(m.running(one), m.pack(earlier, "a root"), external))
}

func TestNewerRecordIsLeftAlone(t *testing.T) {
	const newer = `{"format": 2, "attempt": "another shape"}`
	one := build("one", 1)
	m := newMachine(t, one)
	m.write("var/update/record.json", newer)
	before := m.contents()
	configtest.WantError(t, m.send(m.boot(one, ""), m.pack(build("two", 1), "a root"), quiet()), "boot the newer image")
	if m.contents() != before {
		t.Error("something was changed")
	}
	// With a copy at hand and no word on which data is the right one, neither may be used.
	m.write("var/update/before/table", "older")
	_, err := m.running(one).Settle()
	configtest.WantError(t, err, "boot the newer image")
}

func TestDamagedRecordDoesNotBarUpdates(t *testing.T) {
	one := build("one", 1)
	m := newMachine(t, one)
	m.write("var/update/record.json", `{"format": 1, "atte`)
	m.boot(one, "")
	m.update(one, build("two", 1))
}

func FuzzRecord(f *testing.F) {
	f.Add(`{"format": 1, "attempt": {"title": "t", "root": "00", "timeout": 1, "clusters": ["a/b"]}, "suspended": [{"name": "n"}]}`)
	f.Add(`{"format": 2}`)
	f.Add(`null`)
	f.Fuzz(func(t *testing.T, text string) {
		if r, err := parseRecord([]byte(text)); err == nil && r.Format != recordFormat || err != nil && r.Attempt != nil {
			t.Errorf("got %+v, %v", r, err)
		}
	})
}

func TestMissingClusters(t *testing.T) {
	var clusters []api.Cluster
	var wanted []string
	add := func(name string, phase api.Phase, pid int32) *api.Cluster {
		c := api.Cluster{ObjectMeta: metav1.ObjectMeta{Namespace: api.OperatorNamespace, Name: name}}
		c.Status.Phase, c.Status.Members = phase, []api.MemberStatus{{PID: pid}}
		clusters, wanted = append(clusters, c), append(wanted, c.Namespace+"/"+name)
		return &clusters[len(clusters)-1]
	}
	add("back", api.PhaseReady, 1)
	add("stale", api.PhaseReady, 2)
	add("starting", api.PhaseInitializing, 1)
	add("asleep", api.PhaseSleeping, 2)
	add("stopped", api.PhaseReady, 2).Spec.Running = new(false)
	add("deleted", api.PhaseReady, 2).DeletionTimestamp = new(metav1.Now())
	add("unwanted", api.PhaseInitializing, 2).Namespace = "another"
	vault := add("with-vault", api.PhaseReady, 1)
	vault.Status.Members = append(vault.Status.Members, api.MemberStatus{PID: 2})
	add("taken-over", api.PhaseReady, 2).Status.Appliance = "other"
	add("lost", api.PhaseInitializing, 2).Status.Appliance = "other"
	add("stale-here", api.PhaseReady, 2).Status.Appliance = "this"
	got := missing(wanted, clusters, "this", func(pid int32) bool { return pid == 1 })
	if want := "stale, starting, lost, stale-here"; enumerate(got) != want {
		t.Errorf("got %q, want %q", got, want)
	}
}

func TestClusterOnItsWayBackIsWaitedFor(t *testing.T) {
	c := api.NewCluster("web", "")
	fresh := hasServed(*c)
	c.Status.Conditions = []metav1.Condition{{Type: api.ConditionTenantBootstrapped}}
	restarting := hasServed(*c)
	c.Status.Phase = api.PhaseUnavailable
	if parked := hasServed(*c); fresh || !restarting || parked {
		t.Errorf("a trial waits for a new cluster: %v, for one that restarts: %v, for a parked one: %v", fresh, restarting, parked)
	}
}

func TestClustersAreWaitedForThoughTheDaemonFallsSilent(t *testing.T) {
	old, next := build("1", 1), build("2", 1)
	m, web := newMachine(t, old), api.NewCluster("web", "")
	web.Status.Phase = api.PhaseReady
	var silent atomic.Bool
	daemon := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if silent.Load() || !strings.HasSuffix(r.URL.Path, "/clusters") {
			w.WriteHeader(http.StatusGatewayTimeout)
			return
		}
		w.Header().Set("Content-Type", "application/json")
		_ = json.NewEncoder(w).Encode(api.ClusterList{Items: []api.Cluster{*web}})
	}))
	defer daemon.Close()
	u := m.runningWith(old, daemon.URL)
	configtest.Must(t, m.send(u, m.pack(next, "a root"), Options{Progress: func(string, int) { silent.Store(true) }}))
	_, trial := m.try(next)
	if want := []string{fullName(*web)}; !silent.Load() || !slices.Equal(trial.attempt.Clusters, want) || !slices.Equal(trial.unseen, want) {
		t.Errorf("the trial is %+v, want it to wait for %q", trial.attempt, want)
	}
}

func TestLostClusterIsNotTakenForDeleted(t *testing.T) {
	deleted, lost := *api.NewCluster("deleted", ""), *api.NewCluster("lost", "")
	trial := Trial{unseen: []string{fullName(deleted), fullName(lost)}}
	trial.see([]api.Cluster{deleted})
	if got, want := trial.see(nil), []string{fullName(lost)}; !slices.Equal(got, want) {
		t.Errorf("got %q, want %q", got, want)
	}
}

func TestDrained(t *testing.T) {
	bidders := api.MarketBidderList{Items: make([]api.MarketBidder, 1)}
	b := &bidders.Items[0]
	for _, step := range []struct {
		name   string
		change func()
		want   bool
	}{
		{"selling", func() {}, false},
		{"told to stop", func() { b.Spec.Suspend, b.Generation = true, 1 }, false},
		{"stopped", func() { b.Status.ObservedGeneration = 1 }, true},
		{"with a guest", func() { b.Status.Guests = slices.Grow(b.Status.Guests, 1)[:1] }, false},
	} {
		if step.change(); drained(bidders) != step.want {
			t.Errorf("%s: got %t, want %t", step.name, !step.want, step.want)
		}
	}
}
