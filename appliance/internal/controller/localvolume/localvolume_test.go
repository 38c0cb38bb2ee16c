//go:build linux

package localvolume

import (
	"errors"
	"strings"
	"testing"
	"time"

	core "k8s.io/api/core/v1"
	storage "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	tenantfake "k8s.io/client-go/kubernetes/fake"
	clienttest "k8s.io/client-go/testing"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/appliance/internal/nodes/inventory"
	"github.com/berth/berth/appliance/internal/nodes/nodestest"
	"github.com/berth/berth/appliance/internal/nodes/view"
	"github.com/berth/berth/appliance/internal/nodes/wire"
	"github.com/berth/berth/components/kube"
)

func TestReconcile(t *testing.T) {
	data := core.ObjectReference{Namespace: "default", Name: "data", UID: "1"}
	erase, retain := view.PersistentVolume{Released: true, Erase: true}, view.PersistentVolume{Released: true}
	type edit func(*inventory.Snapshot, *api.NodeClaim)
	ending := func(s *inventory.Snapshot, c *api.NodeClaim) { c.Status.ExpiresAt.Time = s.Now.Add(time.Hour) }
	for name, row := range map[string]struct {
		request *view.Request
		volume  *view.LocalVolume
		edit    edit
		// want has the writes, and an Event's reason.
		want string
	}{
		"no node is chosen":        {request: &view.Request{}},
		"a node is chosen":         {request: &view.Request{Node: "a"}, want: "create persistentvolumes"},
		"its volume exists":        {request: &view.Request{Node: "a"}, volume: &view.LocalVolume{Node: "a"}},
		"it is bound":              {request: &view.Request{Node: "a", Volume: "pvc-1"}},
		"the chosen node has left": {request: &view.Request{Node: "gone"}, want: "patch persistentvolumeclaims"},
		"a block device":           {request: &view.Request{Node: "a", Block: true}, want: "ProvisioningFailed"},
		"not erased yet":           {volume: &view.LocalVolume{Node: "a", PersistentVolume: erase}},
		"erased": {volume: &view.LocalVolume{Node: "a", PersistentVolume: erase}, want: "delete persistentvolumes", edit: func(s *inventory.Snapshot, _ *api.NodeClaim) {
			s.Reports["a"] = inventory.Report{Report: wire.Report{Erased: []string{"pvc-1"}}}
		}},
		"released, its node has left": {volume: &view.LocalVolume{Node: "gone", PersistentVolume: erase}, want: "delete persistentvolumes"},
		"retained, its node has left": {volume: &view.LocalVolume{Node: "gone", PersistentVolume: retain}},
		"bound, its node has left":    {volume: &view.LocalVolume{Node: "gone"}, want: "VolumeLost"},
		"another provisioner's":       {volume: &view.LocalVolume{Node: "gone", Foreign: true}},
		"its node lost its claim":     {volume: &view.LocalVolume{Node: "a"}, edit: func(s *inventory.Snapshot, _ *api.NodeClaim) { s.Claims = nil }},
		"its node is replaced":        {volume: &view.LocalVolume{Node: "a"}, want: "VolumeUnreachable", edit: func(_ *inventory.Snapshot, c *api.NodeClaim) { c.Status.ReplacedAt = new(metav1.Now()) }},
		"its contract ends soon":      {volume: &view.LocalVolume{Node: "a"}, want: "VolumeEnding", edit: ending},
	} {
		s, _ := nodestest.Snapshot(t)
		tenant := tenantfake.NewSimpleClientset(&storage.StorageClass{ObjectMeta: metav1.ObjectMeta{Name: kube.LocalClass}})
		s.Tenant.Client = tenant
		claim := nodestest.AddNode(s, "a", false)
		if r := row.request; r != nil {
			r.ObjectReference, r.Class, r.Provisioner = data, kube.LocalClass, kube.LocalProvisioner
			s.View.Requests = append(s.View.Requests, *r)
		}
		if v := row.volume; v != nil {
			v.Name, v.Claim = "pvc-1", data
			s.View.LocalVolumes = append(s.View.LocalVolumes, *v)
		}
		if row.edit != nil {
			row.edit(s, claim)
		}
		if err := Reconcile(t.Context(), s); err != nil || writes(tenant) != row.want {
			t.Errorf("%s: got %q (%v), want %q", name, writes(tenant), err, row.want)
		}
		// A daemon that crashed after any of these writes repeats it, and meets what exists already.
		if err := Reconcile(t.Context(), s); err != nil {
			t.Errorf("%s: the repetition fails: %v", name, err)
		}
	}
}

func writes(tenant *tenantfake.Clientset) string {
	var all []string
	for _, action := range tenant.Actions() {
		if action.Matches("create", "events") {
			all = append(all, action.(clienttest.CreateAction).GetObject().(*core.Event).Reason)
		} else if action.GetVerb() != "get" {
			all = append(all, action.GetVerb()+" "+action.GetResource().Resource)
		}
	}
	return strings.Join(all, ", ")
}

func TestWarningIsWrittenOnceInAPeriod(t *testing.T) {
	const reminderInterval = 30 * time.Minute
	s, _ := nodestest.Snapshot(t)
	tenant, refused := tenantfake.NewSimpleClientset(), false
	tenant.PrependReactor("create", "events", func(clienttest.Action) (bool, runtime.Object, error) {
		first := !refused
		refused = true
		return first, nil, errors.New("a webhook refuses it")
	})
	s.Tenant.Client, s.Now = tenant, s.Now.Truncate(reminderInterval)
	s.View.LocalVolumes = []view.LocalVolume{{Node: "gone", PersistentVolume: view.PersistentVolume{Claim: core.ObjectReference{Namespace: "default", Name: "data", UID: "1"}}}}
	nodestest.Elapse(s, 2*reminderInterval, func() { _ = Reconcile(t.Context(), s) })
	if got := len(tenant.Actions()); got != 3 {
		t.Errorf("there were %d writes, want one that fails and one for each of two periods", got)
	}
}
