//go:build linux

package nodes

import (
	"log/slog"
	"testing"
	"time"

	core "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/appliance/internal/controller/controllertest"
	"github.com/berth/berth/appliance/internal/nodes/claimstate"
	"github.com/berth/berth/appliance/internal/nodes/wire"
	"github.com/berth/berth/components/link"
)

func withCrashes(t *testing.T, test func(*world)) {
	controllertest.CrashAfterEachStep(t, func(t *testing.T, steps *controllertest.Steps) { inWorld(t, steps, test) })
}

func (w *world) joins(market surroundings) *joins {
	return &joins{objects: w.objects, records: w.records, market: market, instances: w.Instances, log: slog.New(slog.DiscardHandler)}
}

func (w *world) onlyContract() *api.ComputeContract {
	w.t.Helper()
	contracts := w.contracts()
	if len(contracts) != 1 {
		w.t.Fatalf("there are %d contracts, want 1", len(contracts))
	}
	return &contracts[0]
}

func TestPendingPodRentsOneNodeAndReleasesIt(t *testing.T) {
	withCrashes(t, func(w *world) {
		t, ctx, instance := w.t, w.t.Context(), w.cluster.Status.Instance
		w.add(&core.Pod{ObjectMeta: metav1.ObjectMeta{Namespace: "default", Name: "web"}})
		w.elapse(time.Second)
		contract := w.onlyContract()
		name := contract.Spec.VMName
		w.award(contract)
		w.reconcile()
		_, err := w.joins(surroundings{}).Join(ctx, link.Key{1}, wire.Join{Cluster: instance, Node: name})
		check(t, err)
		w.reconcile()
		w.report(name, core.ConditionTrue)
		w.elapse(time.Second)
		if nodes := w.Claims.Summary(instance).Nodes; nodes.Claims != 1 || nodes.Ready != 1 || w.onlyContract().Spec.Release {
			t.Fatalf("with the pod, the nodes are %+v", nodes)
		}

		check(t, w.tenant.CoreV1().Pods("default").Delete(ctx, "web", metav1.DeleteOptions{}))
		w.elapse(time.Hour)
		w.elapse(time.Hour)
		w.wantReleased(contract.Name, true)
		w.elapse(claimstate.SettleLimit)
		left, _ := w.records.Nodes(ctx, instance)
		listed, _ := w.tenant.CoreV1().Nodes().List(ctx, metav1.ListOptions{})
		if claims := w.Claims.Summary(instance).Nodes.Claims; claims != 0 || len(left)+len(listed.Items)+len(w.contracts()) != 0 {
			t.Errorf("without the pod there are %d claims, %d records, %d Nodes and %d contracts", claims, len(left), len(listed.Items), len(w.contracts()))
		}
	})
}

func TestCrashReleasesNoVolume(t *testing.T) {
	for name, event := range map[string]func(*world){
		"silence":    func(w *world) { w.report("holder", core.ConditionUnknown); w.report("plain", core.ConditionUnknown) },
		"a scale-in": func(w *world) { w.change(func(c *api.Cluster) { c.Spec.Nodes.Min = 0 }) },
		"a stop": func(w *world) {
			w.change(func(c *api.Cluster) { shut(c); c.Spec.Running = new(false) })
			w.serving = false
		},
		"a lost claim": func(w *world) { w.loseClaim("holder"); check(w.t, w.objects.Delete(w.t.Context(), w.claim("plain"))) },
		"a restore":    func(w *world) { w.restore()(); w.report("plain", core.ConditionUnknown) },
	} {
		t.Run(name, func(t *testing.T) {
			withCrashes(t, func(w *world) {
				// The steps before the event are those of the other tests.
				steps := w.steps
				w.steps = nil
				w.restart()
				w.change(func(c *api.Cluster) { c.Spec.Nodes.Min, c.Spec.Nodes.Requester.Name = 2, "missing" })
				w.join("holder", false)
				w.join("plain", false)
				w.add(dataVolume("holder"))
				w.reconcile()
				w.steps = steps
				w.restart()
				event(w)
				w.elapse(time.Hour)
				w.elapse(time.Hour)
				w.wantReleased("holder", false)
				w.wantReleased("plain", true)
			})
		})
	}
}

func TestLostClaimAndContractAreAdoptedOnce(t *testing.T) {
	withCrashes(t, func(w *world) {
		w.change(func(c *api.Cluster) { c.Spec.Nodes.Min = 1 })
		w.join("a", false)
		w.reconcile()
		w.loseClaim("a")
		check(w.t, w.objects.Delete(w.t.Context(), w.onlyContract()))
		w.elapse(time.Second)
		if spec := w.onlyContract().Spec; spec.Adopt != "at://receipt/a" || spec.Release || w.claim("a").Phase() != api.ClaimAdopting {
			w.t.Errorf("the contract is %+v, and the claim %+v", spec, w.claim("a").Status)
		}
	})
}
