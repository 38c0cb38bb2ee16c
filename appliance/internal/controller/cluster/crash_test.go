//go:build linux

package cluster

import (
	"bytes"
	"encoding/json"
	"net/http"
	"slices"
	"testing"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/appliance/internal/backup"
	"github.com/berth/berth/appliance/internal/controlplane"
	"github.com/berth/berth/components/kube"
)

// Each of these tests is run once for every side effect in it, with a crash of the daemon right after that.

func TestCrashesInCreate(t *testing.T) {
	crashAfterEachStep(t, func(w *world) {
		w.create()
		w.wantOnly(w.await(api.ReasonServing).Status.Instance)
		if on := w.onMachine(); on.Tenant.Subject != owner || len(on.Processes) != 3 {
			w.t.Errorf("the instance is %+v", on)
		}
	})
}

func TestCrashesInStopAndStart(t *testing.T) {
	crashAfterEachStep(t, func(w *world) {
		id := w.createReady().Status.Instance
		w.edit(func(spec *api.ClusterSpec) { spec.Running = new(false) })
		if w.await(api.ReasonStopped); len(w.onMachine().Processes) != 0 {
			w.t.Error("a stopped cluster has processes")
		}
		w.edit(func(spec *api.ClusterSpec) { spec.Running = new(true) })
		if c := w.await(api.ReasonServing); c.Status.Instance != id {
			w.t.Errorf("it has instance %s", c.Status.Instance)
		}
	})
}

func TestCrashesInDelete(t *testing.T) {
	crashAfterEachStep(t, func(w *world) {
		w.createReady()
		w.check(w.objects.Delete(w.t.Context(), w.cluster()))
		w.eventually("the object to go", func() bool { return w.cluster().Name == "" })
		if left, _ := w.Records.Instances(w.t.Context()); len(left)+len(w.Machine.IDs())+len(w.Vault.Paths()) != 0 {
			w.t.Errorf("the object went before %v, %v and %v", left, w.Machine.IDs(), w.Vault.Paths())
		}
	})
}

func TestCrashesAroundASpare(t *testing.T) {
	crashAfterEachStep(t, func(w *world) {
		w.spares.Store(1)
		w.options.Spares.Enqueue()
		awaitSpare := func() string {
			w.eventually("a spare", func() bool {
				_, ready := w.options.Host.Meter.Spares()
				return ready == 1
			})
			spares, _ := w.Records.Spares(w.t.Context())
			return spares[0].Instance
		}
		first := awaitSpare()
		before, daemon := w.Machine.Get(first), w.daemon
		if !before.Tenant.Revoked {
			w.t.Errorf("the spare has an owner: %+v", before.Tenant)
		}
		w.create()
		id := w.await(api.ReasonServing).Status.Instance
		if on := w.onMachine(); on.Tenant.Subject != owner || on.Tenant.Revoked || daemon == w.daemon && (id != first || !slices.Equal(on.Processes, before.Processes)) {
			w.t.Errorf("the cluster has %s, with %+v; the spare was %s", id, on, first)
		}
		// If the new spare were the cluster's instance, this would list that twice.
		w.wantOnly(id, awaitSpare())
	})
}

func TestCrashesInSleep(t *testing.T) {
	crashAfterEachStep(t, func(w *world) {
		w.createReady(func(spec *api.ClusterSpec) { spec.SleepAfter = &metav1.Duration{Duration: time.Minute} })
		if w.await(api.ReasonSleeping); len(w.onMachine().Processes) != 0 {
			w.t.Error("a sleeping cluster has processes")
		}
	})
}

func TestCrashesInAnUpgrade(t *testing.T) {
	crashAfterEachStep(t, func(w *world) {
		w.createReady()
		w.edit(func(spec *api.ClusterSpec) { spec.Version = newVersion })
		w.eventually("the upgrade", func() bool { return w.cluster().Status.Upgrade.Phase == api.UpgradeCompleted })
		c, on := w.await(api.ReasonServing), w.onMachine()
		if c.Status.Slot != "b" || c.Status.Version != newVersion || c.Status.Upgrade.Backup != "backup of "+oldVersion || len(on.Processes) != 3 {
			w.t.Errorf("%d processes run, and the status is %+v", len(on.Processes), c.Status)
		}
		for _, p := range on.Processes {
			if p.Slot != "b" || p.Launch.Programs != newVersion {
				w.t.Errorf("%s %s runs in slot %s", p.Member, p.Launch.Programs, p.Slot)
			}
		}
	})
}

func TestCrashesInARevocation(t *testing.T) {
	crashAfterEachStep(t, func(w *world) {
		id, issued := w.createReady().Status.Instance, w.issue()
		w.eventually("the revocation", func() bool { return w.options.Credentials.Deny(w.t.Context(), owner) == nil })
		w.eventually("the owner to go", func() bool { return w.cluster().Condition(api.ConditionRevocationPending).Reason == "Settled" })
		w.await(api.ReasonServing)
		w.wantAnswer(issued, http.StatusUnauthorized, "owner was revoked")
		all, _ := w.Records.Credentials(w.t.Context(), id)
		if !slices.Contains(w.onMachine().Erased, kube.OwnerAccountKey(owner)) || slices.ContainsFunc(all, func(c api.Credential) bool { return !c.Revoked }) {
			w.t.Errorf("%v were erased, and the credentials are %+v", w.onMachine().Erased, all)
		}
	})
}

func TestCrashesInARestore(t *testing.T) {
	crashAfterEachStep(t, func(w *world) {
		before, issued := w.createReady(), w.issue()
		identity, err := w.Vault.Get(w.t.Context(), controlplane.IdentityPath(before.Status.Instance))
		w.check(err)
		spec, err := json.Marshal(before.Spec)
		w.check(err)
		var file bytes.Buffer
		writer, err := backup.NewWriter(&file, &backup.Manifest{
			Namespace: w.key.Namespace, Name: w.key.Name, Instance: before.Status.Instance, Version: newVersion, Spec: spec, Identity: identity, Bootstrapped: true,
		})
		w.check(err)
		w.check(writer.Close())

		_, err = w.restorer.Restore(w.t.Context(), api.RestoreRequest{Name: w.key.Name}, &file)
		committed := w.cluster().Annotations[api.RestoredAnnotation] != "" || w.cluster().Status.Instance != before.Status.Instance
		if err != nil && !w.steps.Crashed() || err == nil && !committed {
			w.t.Fatalf("the restore gives %v, and committed is %v", err, committed)
		}
		// The cluster has all of the old instance or all of the new, at the same address and with the same kubeconfigs.
		c, want := w.await(api.ReasonServing), map[bool]string{false: oldVersion, true: newVersion}[committed]
		w.wantOnly(c.Status.Instance)
		w.await(api.ReasonServing)
		w.wantAnswer(issued, http.StatusOK, want)
		if c.HostLabel() != before.HostLabel() || (c.Status.Instance != before.Status.Instance) != committed {
			w.t.Errorf("the status is %+v", c.Status)
		}
	})
}

func TestCrashesWithAnOrphan(t *testing.T) {
	crashAfterEachStep(t, func(w *world) {
		c := w.createReady()
		// Someone removes the finalizer of a deletion that waits for its nodes.
		w.nodes.unreleased.Store(1)
		w.check(w.objects.Delete(w.t.Context(), c))
		w.await(api.ReasonDraining)
		c = w.cluster()
		c.Finalizers = nil
		w.check(w.objects.Update(w.t.Context(), c))
		w.eventually("the orphan to stop", func() bool {
			return len(w.orphans.Alerts()) == 1 && len(w.Machine.Get(c.Status.Instance).Processes) == 0
		})
		time.Sleep(10 * time.Minute)
		w.eventually("the recovery", func() bool {
			_, _ = w.orphans.Recover(w.t.Context(), c.Status.Instance, "")
			return w.cluster().Name != ""
		})
		if back := w.await(api.ReasonServing); back.Status.Instance != c.Status.Instance {
			w.t.Errorf("it comes back with instance %s", back.Status.Instance)
		}
		w.wantOnly(c.Status.Instance)
	})
}
