//go:build linux

package nodes

import (
	"errors"
	"slices"
	"testing"
	"time"

	core "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/appliance/internal/nodes/inventory"
	"github.com/berth/berth/appliance/internal/nodes/nodestest"
	"github.com/berth/berth/appliance/internal/nodes/scaling"
)

func TestWhyPodsWait(t *testing.T) {
	for want, edit := range map[string]func(*inventory.Snapshot, *scaling.Plan){
		api.ReasonEnoughNodes:    func(s *inventory.Snapshot, _ *scaling.Plan) { nodestest.AddNode(s, "a", false) },
		api.ReasonNoRequester:    func(s *inventory.Snapshot, _ *scaling.Plan) { s.NoRequester = errors.New("none") },
		api.ReasonBackoff:        func(s *inventory.Snapshot, p *scaling.Plan) { s.Memory.Scaling.Fail(s.Now, "no bid"); p.Missing = 1 },
		api.ReasonRenting:        func(s *inventory.Snapshot, _ *scaling.Plan) { nodestest.AddNode(s, "a", false).Status.ReadyAt = nil },
		api.ReasonMaxNodes:       func(_ *inventory.Snapshot, p *scaling.Plan) { p.Capped = true },
		api.ReasonNoMatchingNode: func(_ *inventory.Snapshot, p *scaling.Plan) { p.Unmatched = true },
	} {
		s, _ := nodestest.Snapshot(t)
		var plan scaling.Plan
		edit(s, &plan)
		if got := summarize(s, plan, nil).Conditions[0]; got.Reason != want || (got.Status == metav1.ConditionTrue) != (want == api.ReasonEnoughNodes) {
			t.Errorf("got %+v, want the reason %s", got, want)
		}
	}
}

func TestSubscriberHearsOfEachChangeOnce(t *testing.T) {
	inWorld(t, nil, func(w *world) {
		var heard []types.NamespacedName
		w.Claims.Subscribe(func(key types.NamespacedName) { heard = append(heard, key) })
		w.elapse(time.Second)
		w.join("desk", true)
		w.elapse(time.Second)
		if !slices.Equal(heard, []types.NamespacedName{w.key, w.key}) {
			w.t.Errorf("the subscriber heard of %v, want the first summary and the new node", heard)
		}
	})
}

func TestPausedClusterBlamesNoNode(t *testing.T) {
	inWorld(t, nil, func(w *world) {
		w.join("a", false)
		w.report("a", core.ConditionUnknown)
		w.Instances.get(w.cluster.Status.Instance).attached.Store(w.attachment)
		w.Instances.get(w.cluster.Status.Instance).pause()
		w.elapse(time.Hour)
		w.wantReleased("a", false)
	})
}

func TestClaimWakesItsCluster(t *testing.T) {
	inWorld(t, nil, func(w *world) {
		w.serving = false
		w.change(func(c *api.Cluster) {
			c.Status.Conditions = []metav1.Condition{{Type: api.ConditionReady, Reason: api.ReasonSleeping, ObservedGeneration: c.Generation}}
		})
		w.reconcile()
		w.join("desk", true)
		w.reconcile()
		if w.change(func(*api.Cluster) {}); w.cluster.Spec.StartRequests != 1 {
			w.t.Errorf("the cluster was asked to start %d times", w.cluster.Spec.StartRequests)
		}
	})
}
