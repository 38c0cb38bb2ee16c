//go:build linux

package node

import (
	"strings"
	"testing"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	tenantfake "k8s.io/client-go/kubernetes/fake"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/appliance/internal/nodes/inventory"
	"github.com/berth/berth/appliance/internal/nodes/nodestest"
	"github.com/berth/berth/appliance/internal/nodes/scaling"
	"github.com/berth/berth/appliance/internal/nodes/view"
	"github.com/berth/berth/appliance/internal/records"
	"github.com/berth/berth/components/kube"
)

func TestReconcile(t *testing.T) {
	type edit func(*inventory.Snapshot, *api.NodeClaim)
	joining := func(s *inventory.Snapshot, c *api.NodeClaim) { clear(s.View.Nodes); c.Status.Phase = api.ClaimJoining }
	listed := func(node view.Node) edit {
		return func(s *inventory.Snapshot, _ *api.NodeClaim) { node.Name = "a"; s.View.Nodes["a"] = node }
	}
	replaced := func(change func(*scaling.Pod)) edit {
		return func(s *inventory.Snapshot, c *api.NodeClaim) {
			c.Status.VolumeCount, c.Status.ReplacedAt = 1, new(metav1.NewTime(s.Now))
			change(&s.View.Pods[0])
		}
	}
	for name, row := range map[string]struct {
		edit edit
		// want has the requests in order, and patch a part of the patch.
		want, patch string
	}{
		"all is well":              {edit: func(*inventory.Snapshot, *api.NodeClaim) {}},
		"a machine has joined":     {edit: joining, want: "create nodes"},
		"it has not joined yet":    {edit: func(s *inventory.Snapshot, c *api.NodeClaim) { joining(s, c); clear(s.Records) }},
		"a Node that was deleted":  {edit: func(s *inventory.Snapshot, _ *api.NodeClaim) { clear(s.View.Nodes) }},
		"a stale Node":             {edit: func(s *inventory.Snapshot, c *api.NodeClaim) { c.Status.Phase = api.ClaimJoining; s.SetView(s.View) }, want: "delete nodes, delete pods, create nodes"},
		"a claim that has ended":   {edit: func(_ *inventory.Snapshot, c *api.NodeClaim) { c.Status.Phase = api.ClaimLost }, want: "delete nodes, delete pods"},
		"a Node without a machine": {edit: func(s *inventory.Snapshot, _ *api.NodeClaim) { clear(s.Records) }, want: "delete nodes, delete pods"},
		"a lost claim":             {edit: func(s *inventory.Snapshot, _ *api.NodeClaim) { s.Claims = nil }},
		"a Node of the tenant's":   {edit: func(s *inventory.Snapshot, _ *api.NodeClaim) { s.View.Nodes["b"] = view.Node{Name: "b"} }},
		"a drain":                  {func(_ *inventory.Snapshot, c *api.NodeClaim) { c.Status.Draining = api.DrainScaleIn }, "patch nodes", `"unschedulable":true`},
		"a drain is called off":    {listed(view.Node{Cordoned: true, OurCordon: true}), "patch nodes", `"unschedulable":null`},
		"the tenant's cordon":      {edit: listed(view.Node{Cordoned: true, Cluster: nodestest.Instance})},
		"a label is missing":       {listed(view.Node{}), "patch nodes", view.ClusterLabel},
		"replaced, a bare pod":     {edit: replaced(func(*scaling.Pod) {})},
		"replaced, a movable pod":  {edit: replaced(func(p *scaling.Pod) { p.Workload = "web" }), want: "delete pods"},
		"replaced, a later pod":    {edit: replaced(func(p *scaling.Pod) { p.Workload, p.Created = "web", time.Now().Add(time.Hour) })},
		"replaced, a deleted pod":  {edit: replaced(func(p *scaling.Pod) { p.LeavesBy = time.Unix(1, 0) }), want: "delete pods"},
	} {
		s, _ := nodestest.Snapshot(t)
		tenant := tenantfake.NewSimpleClientset()
		s.Tenant.Client, s.View.Pods = tenant, []scaling.Pod{{Namespace: "default", Name: "web", Node: "a"}}
		row.edit(s, nodestest.AddNode(s, "a", false))
		err := Reconcile(t.Context(), s)
		var requests []string
		for _, action := range tenant.Actions() {
			requests = append(requests, action.GetVerb()+" "+action.GetResource().Resource)
		}
		if got, patch := strings.Join(requests, ", "), decide(s).patch["a"]; got != row.want || !strings.Contains(patch, row.patch) || err != nil {
			t.Errorf("%s: got %q with the patch %q (%v), want %q", name, got, patch, err, row.want)
		}
	}
}

func TestOnlyOwnMachinesHaveTheLabel(t *testing.T) {
	for _, own := range []bool{false, true} {
		node := newNode(records.Node{Instance: "abc", Name: "a", PodRange: 3, LinkKey: make([]byte, 32)}, own)
		if (node.Labels[kube.OwnMachineLabel] == "true") != own || node.Spec.PodCIDR != kube.NodeRange(3).String() || node.Spec.ProviderID != "socialweb://abc/a" {
			t.Errorf("own is %v, and the Node is %+v", own, node)
		}
	}
}
