//go:build linux

package autoscaler

import (
	"errors"
	"net/http"
	"testing"
	"time"

	core "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"
	tenantfake "k8s.io/client-go/kubernetes/fake"
	"k8s.io/client-go/rest"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/appliance/internal/nodes/inventory"
	"github.com/berth/berth/appliance/internal/nodes/nodestest"
	"github.com/berth/berth/appliance/internal/nodes/scaling"
	"github.com/berth/berth/appliance/internal/nodes/view"
)

func TestWhatCountsAsCapacity(t *testing.T) {
	notReady := func(s *inventory.Snapshot, _ *api.NodeClaim) { s.View.Nodes["a"] = view.Node{Name: "a"} }
	unlinked := func(s *inventory.Snapshot, c *api.NodeClaim) { notReady(s, c); c.Status.LinkUp = false }
	unclaimed := func(s *inventory.Snapshot, _ *api.NodeClaim) { s.Claims = nil }
	for name, row := range map[string]struct {
		own   bool
		edit  func(*inventory.Snapshot, *api.NodeClaim)
		after time.Duration
		want  bool
	}{
		"a rented node that is not ready":     {false, notReady, time.Hour, true},
		"a replaced node":                     {false, func(_ *inventory.Snapshot, c *api.NodeClaim) { c.Status.ReplacedAt = new(metav1.Now()) }, 0, false},
		"a claim that has ended":              {false, func(_ *inventory.Snapshot, c *api.NodeClaim) { c.Status.Phase = api.ClaimLost }, 0, false},
		"an own machine":                      {true, func(*inventory.Snapshot, *api.NodeClaim) {}, time.Hour, true},
		"an unused token":                     {true, func(s *inventory.Snapshot, c *api.NodeClaim) { notReady(s, c); c.Status.Phase = api.ClaimPending }, 0, false},
		"an own machine that has just gone":   {true, unlinked, 59 * time.Second, true},
		"an own machine that stays away":      {true, unlinked, time.Minute, false},
		"an own machine that starts":          {true, notReady, 4 * time.Minute, true},
		"an own machine that fails to start":  {true, notReady, ownStartLimit, false},
		"a node that has just lost its claim": {false, unclaimed, 59 * time.Second, true},
		"a node that stays without a claim":   {false, unclaimed, time.Minute, false},
	} {
		s, _ := nodestest.Snapshot(t)
		row.edit(s, nodestest.AddNode(s, "a", row.own))
		nodestest.Elapse(s, row.after, func() { observe(s) })
		if got := len(observe(s).Nodes) == 1; got != row.want {
			t.Errorf("%s counts: %v", name, got)
		}
	}
}

func TestPendingPodsGetClaims(t *testing.T) {
	for name, row := range map[string]struct {
		edit func(*inventory.Snapshot)
		want int
	}{
		"two nodes' worth":     {func(*inventory.Snapshot) {}, 2},
		"one node is there":    {func(s *inventory.Snapshot) { nodestest.AddNode(s, "a", false) }, 1},
		"a quota of claims":    {func(s *inventory.Snapshot) { s.Quota.Limits.ClaimsPerCluster = 1 }, 1},
		"no requester":         {func(s *inventory.Snapshot) { s.Quota.Blocked = errors.New("suspended") }, 0},
		"a backoff":            {func(s *inventory.Snapshot) { s.Memory.Scaling.Fail(s.Now, "no bid") }, 0},
		"a revoked owner":      {func(s *inventory.Snapshot) { s.Release = inventory.ReleaseRented }, 0},
		"a cluster that stops": {func(s *inventory.Snapshot) { s.Cluster.Spec.Running = new(false) }, 0},
		"a deleted cluster":    {func(s *inventory.Snapshot) { s.Cluster.DeletionTimestamp = new(metav1.Now()) }, 0},
	} {
		s, store := nodestest.Snapshot(t, nodestest.Requester())
		s.Quota.Nodes.PodsPerNode, s.View.Pods = new(int32(1)), []scaling.Pod{{UID: "1", Created: s.Now}, {UID: "2", Created: s.Now}}
		row.edit(s)
		for range 2 {
			if _, err := (&Controller{Store: store}).Reconcile(t.Context(), s); err != nil {
				t.Fatal(err)
			}
		}
		if claims, err := store.Claims(t.Context(), s.Key); len(claims) != row.want || err != nil {
			t.Errorf("%s: there are %d new claims (%v), want %d", name, len(claims), err, row.want)
		}
	}
}

func TestReleaseAsksTheAPIServer(t *testing.T) {
	for name, row := range map[string]struct {
		cordoned, expired bool
		pod               core.PodPhase
		want              bool
	}{
		"the cordon is not seen yet":       {false, false, core.PodSucceeded, false},
		"a pod that the view lacks":        {true, false, core.PodRunning, false},
		"only a finished pod":              {true, false, core.PodSucceeded, true},
		"a contract that has ended anyway": {false, true, core.PodRunning, true},
	} {
		s, store := nodestest.Snapshot(t)
		claim := nodestest.AddNode(s, "a", false)
		s.View.Nodes["a"] = view.Node{Cordoned: row.cordoned}
		if row.expired {
			claim.Status.ExpiresAt.Time = s.Now
		}
		s.Tenant.Client = tenantfake.NewSimpleClientset(&core.Pod{Spec: core.PodSpec{NodeName: "a"}, Status: core.PodStatus{Phase: row.pod}})
		if err := (&Controller{Store: store}).release(t.Context(), s, claim); err != nil || claim.Live() == row.want {
			t.Errorf("%s: the claim is deleted: %v (%v)", name, !claim.Live(), err)
		}
	}
}

// answer is an apiserver that gives every request one status.
type answer int

func (a answer) RoundTrip(*http.Request) (*http.Response, error) {
	return &http.Response{StatusCode: int(a), Body: http.NoBody}, nil
}

func TestRefusedEviction(t *testing.T) {
	for _, row := range []struct {
		status        answer
		cordoned      bool
		before, after api.Drain
		fails         bool
	}{
		{http.StatusCreated, true, api.DrainScaleIn, api.DrainScaleIn, false},
		{http.StatusTooManyRequests, true, api.DrainScaleIn, "", false},
		{http.StatusTooManyRequests, true, api.DrainExpiry, api.DrainExpiry, false},
		{http.StatusForbidden, true, api.DrainScaleIn, "", true},
		{http.StatusForbidden, false, api.DrainScaleIn, api.DrainScaleIn, false},
	} {
		s, store := nodestest.Snapshot(t)
		claim := nodestest.AddNode(s, "a", false)
		claim.Status.Draining, s.View.Nodes["a"] = row.before, view.Node{Cordoned: row.cordoned}
		s.Tenant.Client = kubernetes.NewForConfigOrDie(&rest.Config{Host: "http://cluster.test", Transport: row.status})
		err := (&Controller{Store: store}).evict(t.Context(), s, scaling.Pod{Namespace: "default", Name: "web", Node: "a"})
		if claim.Status.Draining != row.after || (err != nil) != row.fails {
			t.Errorf("%+v: the drain is %q (%v)", row, claim.Status.Draining, err)
		}
	}
}
