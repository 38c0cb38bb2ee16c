//go:build linux

package clusterlink

import (
	"context"
	"errors"
	"net/netip"
	"slices"
	"strings"
	"testing"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/appliance/internal/controller/controllertest"
	"github.com/berth/berth/appliance/internal/nodes/hub"
	"github.com/berth/berth/appliance/internal/nodes/images"
	"github.com/berth/berth/appliance/internal/nodes/inventory"
	"github.com/berth/berth/appliance/internal/nodes/nodestest"
	"github.com/berth/berth/appliance/internal/nodes/view"
	"github.com/berth/berth/appliance/internal/nodes/wire"
	"github.com/berth/berth/components/link"
)

type fakeHub struct {
	errOpen, errRelay error
	nodes             []hub.Node
}

func (h *fakeHub) Ticket(context.Context) (link.Ticket, error)        { return link.Ticket{}, h.errOpen }
func (h *fakeHub) RelayError() error                                  { return h.errRelay }
func (h *fakeHub) SetNodes(_ string, _ hub.Cluster, nodes []hub.Node) { h.nodes = nodes }

func (h *fakeHub) Retain(_ string, keep func(string) bool) {
	h.nodes = slices.DeleteFunc(h.nodes, func(n hub.Node) bool { return !keep(n.Name) })
}

func TestReconcile(t *testing.T) {
	broken := errors.New("broken")
	for name, row := range map[string]struct {
		hub  fakeHub
		edit func(*inventory.Snapshot)
		// want is empty if there is to be no ClusterLink.
		want api.LinkPhase
	}{
		"a cluster with a claim": {want: api.LinkListening},
		"no claim":               {edit: func(s *inventory.Snapshot) { s.Claims, s.Records = nil, nil }},
		"no port yet":            {edit: func(s *inventory.Snapshot) { s.Cluster.Status.Front.Port = 0 }},
		"a deleted cluster":      {edit: func(s *inventory.Snapshot) { s.Release = inventory.ReleaseAll }},
		"a cluster that sleeps":  {edit: func(s *inventory.Snapshot) { s.Tenant = nil }, want: api.LinkPending},
		"no relay":               {hub: fakeHub{errRelay: broken}, want: api.LinkPending},
		"no link":                {hub: fakeHub{errOpen: broken}, want: api.LinkFailed},
	} {
		t.Run(name, func(t *testing.T) {
			controllertest.CrashAfterEachStep(t, func(t *testing.T, steps *controllertest.Steps) {
				s, _ := nodestest.Snapshot(t)
				objects := nodestest.NewAPI(&api.ClusterLink{
					ObjectMeta: metav1.ObjectMeta{Namespace: s.Key.Namespace, Name: "earlier-apiserver"}, Spec: api.ClusterLinkSpec{ClusterRef: api.ClusterRef{Name: s.Key.Name}},
				})
				if nodestest.AddNode(s, "a", false); row.edit != nil {
					row.edit(s)
				}
				c := &Controller{Objects: steps.Client(objects), Hub: &row.hub}
				err := c.Reconcile(t.Context(), s)
				if steps.Crashed() {
					steps.Restart()
					err = c.Reconcile(t.Context(), s)
				}
				var list api.ClusterLinkList
				if err := errors.Join(err, objects.List(t.Context(), &list)); err != nil {
					t.Fatal(err)
				}
				if len(list.Items) != min(len(row.want), 1) || row.want != "" && list.Items[0].Status.Phase != row.want {
					t.Errorf("the links are %+v, want the phase %q", list.Items, row.want)
				}
			})
		})
	}
}

func TestSyncAllowedNodes(t *testing.T) {
	for name, row := range map[string]struct {
		edit func(*inventory.Snapshot)
		want string
	}{
		"a node has joined":         {func(*inventory.Snapshot) {}, "new old"},
		"its Node is not there":     {func(s *inventory.Snapshot) { delete(s.View.Nodes, "new") }, "old"},
		"a claim has ended":         {func(s *inventory.Snapshot) { s.Claim("old").Status.Phase = api.ClaimLost }, "new"},
		"no view":                   {func(s *inventory.Snapshot) { s.View = nil }, "old"},
		"no view, and a claim ends": {func(s *inventory.Snapshot) { s.View, s.Claim("old").Status.Phase = nil, api.ClaimLost }, ""},
		"a cluster that sleeps":     {func(s *inventory.Snapshot) { s.View, s.Tenant = nil, nil }, ""},
	} {
		s, _ := nodestest.Snapshot(t)
		nodestest.AddNode(s, "old", false)
		nodestest.AddNode(s, "new", false)
		row.edit(s)
		h := &fakeHub{nodes: []hub.Node{{Name: "old"}}}
		err := (&Controller{Hub: h}).SyncAllowedNodes(s, hub.Cluster{Images: &images.Store{Dir: t.TempDir()}}, 0)
		var names []string
		for _, node := range h.nodes {
			names = append(names, node.Name)
		}
		if got := strings.Join(names, " "); got != row.want || err != nil {
			t.Errorf("%s: the hub has %q (%v), want %q", name, got, err, row.want)
		}
	}
}

func TestNodeStates(t *testing.T) {
	s, _ := nodestest.Snapshot(t)
	for name, own := range map[string]bool{"desk": true, "laptop": true, "rented": false} {
		nodestest.AddNode(s, name, own)
		s.Reports[name] = inventory.Report{Report: wire.Report{Addresses: []netip.AddrPort{netip.MustParseAddrPort("192.0.2.1:1")}}}
	}
	for name, v := range map[string]view.LocalVolume{"kept": {Node: "desk"}, "erased": {Node: "desk"}, "foreign": {Node: "desk", Foreign: true}, "other": {Node: "laptop"}} {
		v.Name, v.Erase = name, name == "erased"
		s.View.LocalVolumes = append(s.View.LocalVolumes, v)
	}
	nodes := allowedNodes(s, 0)
	if desk := nodes[0].State; !slices.Equal(desk.Volumes, []string{"kept"}) || !slices.Equal(desk.Erase, []string{"erased"}) || len(desk.Peers) != 2 {
		t.Errorf("the state of desk is %+v", desk)
	}
	for _, node := range nodes {
		for _, peer := range node.State.Peers {
			if bothOwn := node.Name != "rented" && peer.Node != "rented"; (len(peer.Addresses) > 0) != bothOwn {
				t.Errorf("%s is told that %s is at %v", node.Name, peer.Node, peer.Addresses)
			}
		}
	}
}
