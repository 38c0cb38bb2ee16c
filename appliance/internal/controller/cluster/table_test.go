//go:build linux

package cluster

import (
	"context"
	"fmt"
	"net/http"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/appliance/config"
	"github.com/berth/berth/appliance/internal/controlplane/controlplanetest"
	"github.com/berth/berth/appliance/internal/controlplane/registry"
	"github.com/berth/berth/appliance/internal/ha"
	"github.com/berth/berth/components/kube"
	"github.com/berth/berth/components/postgres"
)

// These tests take the controller through every row of lifecycle.Decide.

func TestCreateServesAndTellsSubscribers(t *testing.T) {
	simulate(t, func(w *world) {
		w.create()
		w.await(api.ReasonInitializing)
		// The request is queued until the cluster is ready.
		w.wantAnswer(w.issue(), http.StatusOK, oldVersion)
		c, on := w.await(api.ReasonServing), w.onMachine()
		if len(c.Status.Members) != 3 || c.Status.URL != "https://host.test:7000" || c.Status.Subnet != "10.0.0.0/28" || c.Status.Appliance != "here" {
			t.Errorf("the status is %+v", c.Status)
		}
		if on.Tenant != (kube.Tenant{Subject: owner, FrontPort: 7000}) || on.StoreLimits == nil || registry.Kind(w.nodes.last.Load()) != registry.Serving {
			t.Errorf("the instance is %+v, and the last event %d", on, w.nodes.last.Load())
		}
	})
}

func TestStopWaitsForTheNodesAndKeepsTheData(t *testing.T) {
	simulate(t, func(w *world) {
		id, issued := w.createReady().Status.Instance, w.issue()
		w.nodes.unreleased.Store(2)
		w.edit(func(spec *api.ClusterSpec) { spec.Running = new(false) })
		w.eventually("the nodes' release", func() bool { return strings.Contains(w.cluster().Condition(api.ConditionReady).Message, "2 to go") })
		w.nodes.unreleased.Store(0)
		if c := w.await(api.ReasonStopped); len(c.Status.Members) != 0 || len(w.onMachine().Processes) != 0 {
			t.Errorf("processes run: %+v", c.Status)
		}
		w.wantAnswer(issued, http.StatusServiceUnavailable, "berth cluster start web")
		w.wantOnly(id)
		w.edit(func(spec *api.ClusterSpec) { spec.Running = new(true) })
		w.await(api.ReasonServing)
		w.wantAnswer(issued, http.StatusOK, oldVersion)
	})
}

func TestTamperedFilesHaltUntilARepair(t *testing.T) {
	simulate(t, func(w *world) {
		w.createReady()
		w.machine(func(in *controlplanetest.Instance) {
			in.Tampered = true
			in.Find("a", kube.Scheduler).Kill()
		})
		w.await(api.ReasonIdentityVerificationFailed)
		if len(w.onMachine().Processes) != 0 {
			t.Error("a halted cluster has processes")
		}
		w.wantAnswer(w.issue(), http.StatusServiceUnavailable, "halted")
		w.check(w.Repair(w.t.Context(), w.key))
		w.await(api.ReasonServing)
	})
}

func TestALostProcessIsRestartedAlone(t *testing.T) {
	for name, fault := range map[string]func(*controlplanetest.Process){
		"exits": (*controlplanetest.Process).Kill,
		"hangs": func(p *controlplanetest.Process) { p.Hangs = true },
	} {
		for i, member := range kube.Members() {
			t.Run(string(member)+" "+name, func(t *testing.T) {
				simulate(t, func(w *world) {
					before := w.createReady().Status.Members
					w.machine(func(in *controlplanetest.Instance) { fault(in.Find("a", member)) })
					w.awaitPassing(api.ReasonMembersUnhealthy)
					c := w.await(api.ReasonServing)
					for j, now := range c.Status.Members {
						if (now == before[j]) == (i == j) {
							t.Errorf("the processes were %v, and are %v", before, c.Status.Members)
						}
					}
					if alerted := len(c.Status.Alerts) > 0; alerted != (name == "hangs") {
						t.Errorf("the alerts are %q", c.Status.Alerts)
					}
				})
			})
		}
	}
}

func TestAControllerThatKeepsFailingIsNotWaitedFor(t *testing.T) {
	simulate(t, func(w *world) {
		apiServer, issued := w.createReady().Status.Members[0], w.issue()
		for exits := 1; exits <= 8; exits++ {
			w.eventually("a scheduler", func() bool { return len(w.await(api.ReasonServing).Status.Members) == 3 })
			w.machine(func(in *controlplanetest.Instance) { in.Find("a", kube.Scheduler).Kill() })
			if time.Sleep(time.Second); exits > 3 && w.cluster().Phase() != api.PhaseReady {
				t.Fatalf("after %d exits the cluster is %+v", exits, w.cluster().Status)
			}
			w.wantAnswer(issued, http.StatusOK, oldVersion)
		}
		if c := w.cluster(); c.Status.Members[0] != apiServer || !strings.Contains(c.Problem(), "kube-scheduler keeps failing") {
			t.Errorf("the cluster is %+v", c.Status)
		}
		time.Sleep(20 * time.Minute)
		if c := w.await(api.ReasonServing); len(c.Status.Members) != 3 || c.Problem() != "" {
			t.Errorf("once it lasts the cluster is %+v", c.Status)
		}
	})
}

func TestAProcessThatExitsWhileASpareIsTakenIsReplaced(t *testing.T) {
	simulate(t, func(w *world) {
		w.spares.Store(1)
		w.options.Spares.Enqueue()
		w.eventually("a spare", func() bool {
			_, ready := w.options.Host.Meter.Spares()
			return ready == 1
		})
		// The start finds all three processes running, and is still waiting for the apiserver when the scheduler exits.
		w.Machine.With(w.Machine.IDs()[0], func(in *controlplanetest.Instance) { in.Find("a", kube.APIServer).Unready = true })
		w.create()
		w.eventually("the start", func() bool { return w.cluster().Condition(api.ConditionReady).Message == "starting kube-apiserver" })
		w.machine(func(in *controlplanetest.Instance) {
			in.Find("a", kube.Scheduler).Kill()
			in.Find("a", kube.APIServer).Unready = false
		})
		w.await(api.ReasonServing)
		if launch := new(w.onMachine()).Find("a", kube.Scheduler).Launch; launch.Programs != oldVersion {
			t.Errorf("the new scheduler was started with %+v", launch)
		}
	})
}

func TestAnUnreadyAPIServerIsWaitedForAndNotRestarted(t *testing.T) {
	simulate(t, func(w *world) {
		before := w.createReady().Status.Members
		w.machine(func(in *controlplanetest.Instance) { in.Find("a", kube.APIServer).Unready = true })
		w.await(api.ReasonMembersUnhealthy)
		if registry.Kind(w.nodes.last.Load()) != registry.Paused {
			t.Error("the subscribers were not told")
		}
		w.await(api.ReasonInitTimeout)
		w.machine(func(in *controlplanetest.Instance) { in.Find("a", kube.APIServer).Unready = false })
		if after := w.await(api.ReasonServing).Status.Members; !slices.Equal(before, after) {
			t.Errorf("the processes were %v, and are %v", before, after)
		}
	})
}

func TestAClusterThatCannotStartGivesUpUntilItsSpecChanges(t *testing.T) {
	simulate(t, func(w *world) {
		w.createReady()
		w.machine(func(in *controlplanetest.Instance) {
			in.FailsToStart = oldVersion
			in.Kill()
		})
		if message := w.await(api.ReasonInitTimeout).Condition(api.ConditionReady).Message; !strings.Contains(message, "kube-apiserver ended") {
			t.Errorf("the message is %q", message)
		}
		w.machine(func(in *controlplanetest.Instance) { in.FailsToStart = "" })
		time.Sleep(time.Hour)
		if len(w.onMachine().Processes) != 0 {
			t.Error("it went on trying")
		}
		w.edit(func(spec *api.ClusterSpec) { spec.StartRequests++ })
		w.await(api.ReasonServing)
	})
}

func TestTheHostsFaultsUseUpNoTimeToStart(t *testing.T) {
	for message, fault := range map[string]func(w *world, on bool){
		"the vault cannot be used": func(w *world, on bool) { w.Vault.Sealed.Store(on) },
		"disk is full":             func(w *world, on bool) { w.DiskFull.Store(on) },
		waitingForMemory:           func(w *world, on bool) { w.FreeMemory.Store(map[bool]int64{false: 16 << 30}[on]) },
	} {
		t.Run(message, func(t *testing.T) {
			simulate(t, func(w *world) {
				fault(w, true)
				w.create()
				time.Sleep(2 * time.Duration(w.options.Host.Config().Limits.StartTime))
				if ready := w.cluster().Condition(api.ConditionReady); ready.Reason != api.ReasonInitializing || !strings.Contains(ready.Message, message) {
					t.Errorf("the condition is %+v", ready)
				}
				fault(w, false)
				w.await(api.ReasonServing)
			})
		})
	}
}

func TestAReadOnlyDatabaseIsNotReady(t *testing.T) {
	simulate(t, func(w *world) {
		w.createReady()
		w.machine(func(in *controlplanetest.Instance) { in.Unwritable = postgres.ErrReadOnly })
		if c := w.await(api.ReasonDatabaseUnwritable); len(c.Status.Alerts) != 1 {
			t.Errorf("the alerts are %q", c.Status.Alerts)
		}
		w.wantAnswer(w.issue(), http.StatusOK, oldVersion)
		w.machine(func(in *controlplanetest.Instance) { in.Unwritable = nil })
		w.await(api.ReasonServing)
	})
}

func TestAClusterOutOfMemoryTakesDeletionsUntilItFits(t *testing.T) {
	simulate(t, func(w *world) {
		w.createReady()
		for _, next := range []string{api.ReasonServing, api.ReasonOutOfMemory} {
			w.machine(func(in *controlplanetest.Instance) {
				in.OOMKills, in.Stored = in.OOMKills+1, 100<<20
				in.Find("a", kube.APIServer).Kill()
			})
			w.awaitPassing(api.ReasonMembersUnhealthy)
			w.await(next)
		}
		if on := w.onMachine(); !on.Find("a", kube.APIServer).Launch.LowMemory || on.StoreLimits().Room > 0 {
			t.Errorf("the instance is %+v", on)
		}
		w.machine(func(in *controlplanetest.Instance) { in.Stored /= 2 })
		w.await(api.ReasonServing)
		if on := w.onMachine(); on.Find("a", kube.APIServer).Launch.LowMemory || on.StoreLimits().Room <= 0 {
			t.Errorf("the instance is %+v", on)
		}
	})
}

func TestSleep(t *testing.T) {
	simulate(t, func(w *world) {
		w.createReady(func(spec *api.ClusterSpec) { spec.SleepAfter = &metav1.Duration{Duration: time.Minute} })
		issued := w.issue()

		t.Log("work keeps it awake")
		w.machine(func(in *controlplanetest.Instance) { in.Work.Pending = "a Job runs" })
		time.Sleep(10 * time.Minute)
		if err := w.Sleep(w.t.Context(), w.key); !strings.Contains(fmt.Sprint(err), "a Job runs") || w.cluster().Status.Phase != api.PhaseReady {
			t.Fatalf("with work it is %s, and sleep gives %v", w.cluster().Status.Phase, err)
		}

		t.Log("a CronJob wakes it in time")
		due := time.Now().Add(30 * time.Minute)
		w.machine(func(in *controlplanetest.Instance) { in.Work = kube.Work{Next: due} })
		if w.await(api.ReasonSleeping); len(w.onMachine().Processes) != 0 {
			t.Error("a sleeping cluster has processes")
		}
		time.Sleep(time.Until(due))
		if phase := w.cluster().Status.Phase; phase != api.PhaseReady {
			t.Errorf("at the CronJob's time it is %s", phase)
		}

		t.Log("a request wakes it")
		w.machine(func(in *controlplanetest.Instance) { in.Work = kube.Work{} })
		w.check(w.Sleep(w.t.Context(), w.key))
		if phase := w.cluster().Status.Phase; phase != api.PhaseSleeping {
			t.Errorf("when Sleep returns it is %s", phase)
		}
		w.wantAnswer(issued, http.StatusOK, oldVersion)
	})
}

func TestDeleteAfter(t *testing.T) {
	simulate(t, func(w *world) {
		w.createReady(func(spec *api.ClusterSpec) { spec.DeleteAfter = &metav1.Duration{Duration: 10 * time.Minute} })
		time.Sleep(9 * time.Minute)
		w.await(api.ReasonServing)
		w.wantOnly()
	})
}

func TestUpgradeWaitsForPodsAndRollsBack(t *testing.T) {
	simulate(t, func(w *world) {
		apiServer, issued := w.createReady().Status.Members[0], w.issue()
		awaitUpgrade := func(phase api.UpgradePhase, message string) {
			t.Helper()
			w.eventually(string(phase), func() bool {
				u := w.cluster().Status.Upgrade
				return u.Phase == phase && strings.Contains(u.Message, message)
			})
			w.wantAnswer(issued, http.StatusOK, oldVersion)
		}
		w.edit(func(spec *api.ClusterSpec) { spec.Version = "1.35.0" })
		awaitUpgrade(api.UpgradeRefused, "")

		w.machine(func(in *controlplanetest.Instance) { in.RunningPod, in.FailsToStart = "default/db", newVersion })
		w.edit(func(spec *api.ClusterSpec) { spec.Version = newVersion })
		awaitUpgrade(api.UpgradeWaiting, "default/db")
		awaitUpgrade(api.UpgradeFailed, "kube-apiserver ended")

		t.Log("it is cancelled when the controllers have already moved")
		w.machine(func(in *controlplanetest.Instance) { in.RunningPod, in.FailsToStart = "", "" })
		w.edit(func(spec *api.ClusterSpec) { spec.StartRequests++ })
		w.eventually("the new scheduler", func() bool { return new(w.onMachine()).Find("b", kube.Scheduler) != nil })
		w.edit(func(spec *api.ClusterSpec) { spec.Version = oldVersion })
		awaitUpgrade(api.UpgradeFailed, cancelled)
		if c, on := w.await(api.ReasonServing), w.onMachine(); c.Status.Members[0] != apiServer || len(on.Processes) != 3 || on.Find("a", kube.Scheduler) == nil {
			t.Errorf("the processes are %v", c.Status.Members)
		}
	})
}

func TestMinorVersionIsResolvedOnce(t *testing.T) {
	simulate(t, func(w *world) {
		c := w.createReady(func(spec *api.ClusterSpec) { spec.Version = "1.33" })
		w.Configure(func(cfg *config.Config) { cfg.Kubernetes.Version = "1.33.9" })
		w.edit(func(spec *api.ClusterSpec) { spec.StartRequests++ })
		time.Sleep(time.Minute)
		if now := w.cluster(); c.Status.Version != oldVersion || now.Status.Version != oldVersion || now.Status.Upgrade.Phase != "" {
			t.Errorf("it began at %s, and with a newer patch here its status is %+v", c.Status.Version, now.Status)
		}
		w.edit(func(spec *api.ClusterSpec) { spec.Version = "1.34" })
		w.eventually("the upgrade", func() bool { return w.cluster().Status.Upgrade.Phase == api.UpgradeCompleted })
		if now := w.cluster(); now.Status.Version != newVersion || now.Spec.Version != "1.34" || now.Upgrading() {
			t.Errorf("it wants %s, and runs %s", now.Spec.Version, now.Status.Version)
		}
	})
}

func TestCredentialsWaitForNoReconcile(t *testing.T) {
	simulate(t, func(w *world) {
		c := w.createReady()
		// From the next probe on, each reconcile waits for the apiserver's answer.
		w.machine(func(in *controlplanetest.Instance) { in.Find("a", kube.APIServer).Hangs = true })
		time.Sleep(maintenanceInterval + time.Second)
		began := time.Now()
		issued, err := w.options.Credentials.Issue(w.t.Context(), w.key, api.KubeconfigRequest{})
		w.check(err)
		w.wantAnswer(issued, http.StatusOK, oldVersion)
		took := time.Since(began)
		began = time.Now()
		_, err = w.options.Credentials.Revoke(w.t.Context(), c, issued.Serial)
		if took += time.Since(began); err != nil || took > 0 || w.cluster().Status.Phase != api.PhaseReady {
			t.Errorf("they took %s on the fake clock: %v", took, err)
		}
		w.wantAnswer(issued, http.StatusUnauthorized, "revoked")
	})
}

// A fakeGroup gives every cluster to one holder, under one lease.
type fakeGroup struct {
	ha.Standalone
	holder atomic.Pointer[ha.Holder]
	lease  atomic.Pointer[context.Context]
}

func (g *fakeGroup) Lease() context.Context                            { return *g.lease.Load() }
func (g *fakeGroup) Holder(context.Context, string) (ha.Holder, error) { return *g.holder.Load(), nil }

func TestAClusterMovesInAGroup(t *testing.T) {
	simulate(t, func(w *world) {
		group := new(fakeGroup)
		move := func(to string, epoch int64) (expire func()) {
			lease, expire := context.WithCancel(w.t.Context())
			group.lease.Store(&lease)
			group.holder.Store(&ha.Holder{Appliance: to, Address: to + ".test", Epoch: epoch, Alive: true})
			w.EnqueueAll()
			return expire
		}
		expire := move("here", 1)
		w.stop()
		w.group = group
		w.start()
		w.createReady()
		issued := w.issue()

		t.Log("without a lease it serves nobody")
		expire()
		synctest.Wait()
		w.wantAnswer(issued, http.StatusServiceUnavailable, "lease has expired")

		t.Log("it relays to the new holder, and tells that")
		move("there", 2)
		w.eventually("the relay", func() bool {
			listening := w.find(w.key).Endpoint.Listening()
			return listening != nil && listening.RelayTo == "there.test:7000"
		})
		if err := w.Sleep(w.t.Context(), w.key); len(w.onMachine().Processes) != 0 || len(w.cluster().Annotations) != 1 || !strings.Contains(fmt.Sprint(err), "there.test") {
			t.Errorf("the instance is %+v, the annotations are %v, and sleep gives %v", w.onMachine(), w.cluster().Annotations, err)
		}

		t.Log("it takes the cluster back")
		move("here", 3)
		w.await(api.ReasonServing)
		w.wantAnswer(issued, http.StatusOK, oldVersion)
	})
}
