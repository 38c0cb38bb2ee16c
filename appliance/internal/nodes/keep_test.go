//go:build linux

package nodes

import (
	"slices"
	"strings"
	"testing"
	"time"

	core "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/berth/berth/appliance/api"
)

func shut(c *api.Cluster) {
	c.Status.Conditions = []metav1.Condition{{Type: api.ConditionTenantPathShut, Status: metav1.ConditionTrue}}
}

func TestNodes(t *testing.T) {
	for name, test := range map[string]func(*world){
		"a silent node with a volume is replaced and kept": testReplacement,
		"the daemon's downtime does not count":             testDowntime,
		"a download does not count, up to a limit":         testDownloadTime,
		"a stop keeps only what holds a volume":            testStop,
		"a recovered cluster has its nodes":                testRecovery,
		"a restore keeps the nodes":                        testRestore,
		"a load that a restore interrupts fails":           testLoadDuringRestore,
		"a load that a deletion interrupts fails":          testLoadDuringDeletion,
		"a load before a restore is kept":                  testLoadBeforeRestore,
	} {
		t.Run(name, func(t *testing.T) { inWorld(t, nil, test) })
	}
}

// Each event befalls a cluster with two rented nodes, of which one holds a volume.
func TestWhatReleasesANode(t *testing.T) {
	both := func(do func(w *world, name string)) func(*world) {
		return func(w *world) { do(w, "holder"); do(w, "plain") }
	}
	idle := func(edit func(*core.PersistentVolume)) func(*world) {
		return func(w *world) {
			v := dataVolume("holder")
			edit(v)
			_, err := w.tenant.CoreV1().PersistentVolumes().Update(w.t.Context(), v, metav1.UpdateOptions{})
			check(w.t, err)
			w.change(func(c *api.Cluster) { c.Spec.Nodes.Min = 0 })
		}
	}
	remove := func(w *world) {
		check(w.t, w.objects.Delete(w.t.Context(), w.cluster))
		w.serving = false
	}
	silence := both(func(w *world, name string) { w.report(name, core.ConditionUnknown) })
	for name, row := range map[string]struct {
		event    func(*world)
		released string
	}{
		"silence":                    {silence, "plain"},
		"a cluster that is not read": {func(w *world) { silence(w); w.serving = false }, ""},
		"a cluster that is gone":     {remove, "plain"},
		"a scale-in":                 {idle(func(*core.PersistentVolume) {}), "plain"},
		"a scale-in, volume deleted": {idle(func(v *core.PersistentVolume) { v.Status.Phase = core.VolumeReleased }), "holder plain"},
		"a scale-in, volume retained": {idle(func(v *core.PersistentVolume) {
			v.Status.Phase, v.Spec.PersistentVolumeReclaimPolicy = core.VolumeReleased, "Retain"
		}), "plain"},
		"a scale-in, another provisioner": {idle(func(v *core.PersistentVolume) {
			here := []core.NodeSelectorRequirement{{Key: core.LabelHostname, Operator: core.NodeSelectorOpIn, Values: []string{"holder"}}}
			v.Annotations, v.Spec.NodeAffinity = nil, &core.VolumeNodeAffinity{Required: &core.NodeSelector{NodeSelectorTerms: []core.NodeSelectorTerm{{MatchExpressions: here}}}}
		}), "plain"},
		"an upgrade": {func(w *world) {
			w.change(func(c *api.Cluster) {
				c.Spec.Nodes.Min, c.Status.Version, c.Status.Upgrade.SwappedAt = 1, "1.35.0", new(metav1.NewTime(time.Now().Add(time.Minute)))
			})
		}, "plain"},
		"a deleted Node": {both(func(w *world, name string) {
			check(w.t, w.tenant.CoreV1().Nodes().Delete(w.t.Context(), name, metav1.DeleteOptions{}))
		}), "plain"},
		"a lost claim": {both(func(w *world, name string) {
			w.loseClaim(name)
			w.report(name, core.ConditionUnknown)
		}), "plain"},
		"a takeover": {func(w *world) { w.change(func(c *api.Cluster) { c.Status.Appliance = "there" }) }, "plain"},
		"a cluster whose data is gone too": {func(w *world) {
			remove(w)
			w.records.DropInstance(w.cluster.Status.Instance)
		}, "holder plain"},
		"a deletion": {func(w *world) {
			w.change(func(c *api.Cluster) { shut(c); c.Finalizers = []string{"test/hold"} })
			remove(w)
		}, "holder plain"},
		"a revoked owner": {func(w *world) {
			w.change(func(c *api.Cluster) { c.Spec.Account = "did:plc:revoked" })
			w.records.Revoked = "did:plc:revoked"
		}, "holder plain"},
	} {
		t.Run(name, func(t *testing.T) {
			inWorld(t, nil, func(w *world) {
				w.change(func(c *api.Cluster) { c.Spec.Nodes.Min = 2 })
				w.join("holder", false)
				w.join("plain", false)
				w.add(dataVolume("holder"))
				w.reconcile()
				row.event(w)
				w.elapse(time.Hour)
				w.elapse(time.Hour)
				for _, node := range []string{"holder", "plain"} {
					w.wantReleased(node, strings.Contains(row.released, node))
				}
			})
		})
	}
}

func testReplacement(w *world) {
	t, instance := w.t, w.cluster.Status.Instance
	w.join("a", false)
	w.add(dataVolume("a"))
	for name, owners := range map[string][]metav1.OwnerReference{"web": {{Kind: "ReplicaSet", Name: "web", Controller: new(true)}}, "bare": nil} {
		w.add(&core.Pod{ObjectMeta: metav1.ObjectMeta{Namespace: "default", Name: name, OwnerReferences: owners}, Spec: core.PodSpec{NodeName: "a"}})
	}
	w.report("a", core.ConditionUnknown)
	w.elapse(50 * time.Second)
	if nodes := w.Claims.Summary(instance).Nodes; nodes.Claims != 1 {
		t.Fatalf("within the minute, the nodes are %+v", nodes)
	}

	w.elapse(10 * time.Second)
	w.wantReleased("a", false)
	if successor := w.claim(instance + "-node1"); !successor.Live() {
		t.Errorf("the successor is %+v", successor.Status)
	}
	pods, err := w.tenant.CoreV1().Pods("").List(t.Context(), metav1.ListOptions{})
	if err != nil || len(pods.Items) != 1 || pods.Items[0].Name != "bare" {
		t.Errorf("the node still has the pods %+v (%v)", pods, err)
	}
	if nodes := w.Claims.Summary(instance).Nodes; nodes.RentedVolumes.String() != "default/data on node a" || len(nodes.Warnings) != 1 || !strings.Contains(nodes.Warnings[0], "is kept until") {
		t.Errorf("the cluster's status has %+v", nodes)
	}

	t.Log("it counts again when it returns")
	w.report("a", core.ConditionTrue)
	w.reconcile()
	if status := w.claim("a").Status; !status.Ready || status.ReplacedAt != nil || status.Warning != "" {
		t.Errorf("the node that returned is %+v", status)
	}

	t.Log("and goes once it holds nothing")
	w.report("a", core.ConditionUnknown)
	w.elapse(time.Minute)
	w.wantReleased("a", false)
	check(t, w.tenant.CoreV1().PersistentVolumes().Delete(t.Context(), "pvc-1", metav1.DeleteOptions{}))
	w.reconcile()
	w.wantReleased("a", true)
}

func testDowntime(w *world) {
	w.change(func(c *api.Cluster) { c.Spec.Nodes.Min = 1 })
	w.join("a", false)
	w.report("a", core.ConditionUnknown)
	w.reconcile()

	w.t.Log("the daemon was frozen for an hour")
	time.Sleep(time.Hour)
	w.reconcile()
	w.wantReleased("a", false)

	w.t.Log("after a restart the guest gets the time of a boot")
	w.restart()
	w.elapse(3 * time.Minute)
	w.wantReleased("a", false)
	w.elapse(time.Minute)
	w.wantReleased("a", true)
}

func testDownloadTime(w *world) {
	w.change(func(c *api.Cluster) { c.Spec.Nodes.Min = 1 })
	w.elapse(time.Second)
	contract := w.onlyContract()
	w.award(contract)
	w.downloading = true
	w.elapse(29 * time.Minute)
	w.wantReleased(contract.Name, false)
	w.elapse(time.Minute)
	w.elapse(4 * time.Minute)
	w.wantReleased(contract.Name, true)
}

func testRecovery(w *world) {
	w.join("holder", false)
	w.join("desk", true)
	w.add(dataVolume("holder"))
	w.reconcile()
	for _, name := range []string{"web", "renamed"} {
		check(w.t, w.objects.Delete(w.t.Context(), w.cluster))
		w.serving = false
		w.elapse(time.Hour)
		if status := w.claim("desk").Status; status.Ready {
			w.t.Errorf("without its cluster, the machine is %+v", status)
		}
		lost, status := w.key, w.cluster.Status
		w.cluster, w.key.Name = api.NewCluster(name, ""), name
		w.cluster.Status = status
		w.create(w.cluster)
		w.reconcile()
		_, err := w.worker.reconcile(w.t.Context(), lost)
		check(w.t, err)
		w.serving = true
		w.elapse(time.Second)
		w.wantReleased("holder", false)
		for _, node := range []string{"holder", "desk"} {
			if claim := w.claim(node); claim.Spec.ClusterRef.Name != name || !claim.Status.Ready {
				w.t.Errorf("after the recovery as %s, the claim is %+v", name, claim)
			}
		}
	}
}

func testStop(w *world) {
	w.join("holder", false)
	w.join("plain", false)
	w.add(dataVolume("holder"))
	w.reconcile()
	w.change(func(c *api.Cluster) { shut(c); c.Spec.Running = new(false) })
	w.serving = false
	w.elapse(time.Second)
	w.wantReleased("plain", true)
	if left, err := w.Claims.Unreleased(w.t.Context(), w.cluster); left != 1 || err != nil {
		w.t.Errorf("the stop waits for %d nodes (%v), want only the one that is being released", left, err)
	}
	w.elapse(time.Hour)
	w.wantReleased("holder", false)
	if warnings := w.Claims.Summary(w.cluster.Status.Instance).Nodes.Warnings; !slices.ContainsFunc(warnings, func(text string) bool { return strings.Contains(text, "default/data") }) {
		w.t.Errorf("the warnings are %q", warnings)
	}
	w.change(func(c *api.Cluster) { c.Status.Conditions, c.Spec.Running = nil, nil })
	w.serving = true
	if w.reconcile(); !w.claim("holder").Status.Ready {
		w.t.Errorf("after the start, the node is %+v", w.claim("holder").Status)
	}
}
