//go:build linux

package volume

import (
	"context"
	"errors"
	"fmt"
	"math"
	"slices"
	"strings"
	"testing"
	"time"

	core "k8s.io/api/core/v1"
	storage "k8s.io/api/storage/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	tenantfake "k8s.io/client-go/kubernetes/fake"
	clienttest "k8s.io/client-go/testing"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/appliance/config"
	"github.com/berth/berth/appliance/internal/nodes/inventory"
	"github.com/berth/berth/appliance/internal/nodes/nodestest"
	"github.com/berth/berth/appliance/internal/nodes/scaling"
	"github.com/berth/berth/appliance/internal/nodes/view"
	"github.com/berth/berth/appliance/internal/volumes"
	"github.com/berth/berth/components/kube"
	"github.com/berth/berth/components/volume/store"
)

func claim() view.Request {
	return view.Request{
		ObjectReference: core.ObjectReference{Namespace: "default", Name: "data", UID: "1"}, Class: kube.VolumeClass, Provisioner: kube.VolumeDriver,
		Size: resource.MustParse("1Gi"), Modes: []core.PersistentVolumeAccessMode{core.ReadWriteOnce}, Block: true,
	}
}

// A given is a cluster with the nodes a and b. The pod db on a uses the volume pvc-1, which a has attached.
type given struct {
	*inventory.Snapshot
	pod     *scaling.Pod
	stored  *store.Status
	pv      *view.Volume
	request *view.Request
}

func newGiven(t *testing.T) given {
	s, _ := nodestest.Snapshot(t)
	for _, name := range []string{"a", "b"} {
		nodestest.AddNode(s, name, true)
		s.View.Nodes[name] = view.Node{Name: name, Ready: true, MountsVolumes: true}
	}
	request := claim()
	request.Volume, request.Capacity = "pvc-1", 1<<30
	s.View.Requests = []view.Request{request}
	s.View.Volumes = []view.Volume{{PersistentVolume: view.PersistentVolume{Name: "pvc-1", Claim: request.ObjectReference}, Handle: "pvc-1", Size: 1 << 30, Finalized: true}}
	s.View.Users = map[string][]scaling.Pod{"pvc-1": {{Name: "db", Node: "a", Workload: "StatefulSet/default/db"}}}
	s.Volumes = []store.Status{{Info: store.Info{Spec: store.Spec{Name: "pvc-1", Size: 1 << 30}, Node: "a", Used: true}, Connected: true}}
	return given{s, &s.View.Users["pvc-1"][0], &s.Volumes[0], &s.View.Volumes[0], &s.View.Requests[0]}
}

func (g given) wait(span time.Duration) {
	nodestest.Elapse(g.Snapshot, span, func() { observe(g.Snapshot) })
}
func (g given) linkDown(node string) { g.Reports[node] = inventory.Report{} }
func (g given) lose(node string) {
	g.linkDown(node)
	g.View.Nodes[node] = view.Node{Name: node}
	g.wait(time.Minute)
}

func (g given) release(erase bool) {
	g.View.Users, g.View.Requests, g.stored.Node, g.pv.Released, g.pv.Erase = nil, nil, "", true, erase
}

func (g given) unbind() { g.View.Users, g.View.Volumes, g.Volumes, *g.request = nil, nil, nil, claim() }

func (p plan) String() string {
	var steps []string
	for step, count := range map[string]int{
		"revoke": len(p.revoke), "evict": len(p.evict), "provision": len(p.provision), "grow": len(p.grow), "erase": len(p.erase), "release": len(p.release),
	} {
		steps = append(steps, slices.Repeat([]string{step}, count)...)
	}
	for _, w := range p.warn {
		steps = append(steps, w.Reason)
	}
	slices.Sort(steps)
	return strings.Join(steps, " ")
}

func TestDecide(t *testing.T) {
	for name, row := range map[string]struct {
		edit func(given)
		want string
	}{
		"all is well":                  {func(g given) { g.wait(time.Hour) }, ""},
		"its node was released":        {func(g given) { g.Claims[0].Status.Phase = api.ClaimReleased }, "revoke"},
		"the same, with no view":       {func(g given) { g.Claims[0].Status.Phase, g.View = api.ClaimReleased, nil }, "revoke"},
		"the cluster is stopped":       {func(g given) { g.View = nil; g.wait(time.Hour) }, ""},
		"its pod has just gone":        {func(g given) { g.pod.Node = "b" }, ""},
		"its pod went a while ago":     {func(g given) { g.pod.Node = "b"; g.wait(idleLimit) }, "revoke"},
		"its node is still writing":    {func(g given) { g.pod.Node = "b"; g.wait(time.Minute); g.stored.WrittenAt = g.Now }, ""},
		"its node writes for good":     {func(g given) { g.pod.Node = "b"; g.wait(unusedLimit); g.stored.WrittenAt = g.Now }, "revoke"},
		"its last writes need room":    {func(g given) { g.pod.Node, g.stored.Stalled = "b", store.ErrNoRoom; g.wait(time.Hour) }, "VolumeUnavailable"},
		"its last writes need a link":  {func(g given) { g.pod.Node = "b"; g.linkDown("a"); g.wait(time.Hour) }, ""},
		"its node is lost":             {func(g given) { g.lose("a") }, "evict"},
		"every node is lost":           {func(g given) { g.linkDown("b"); g.lose("a") }, ""},
		"a lost node's bare pod":       {func(g given) { g.pod.Workload = ""; g.lose("a") }, ""},
		"the same, after its deletion": {func(g given) { g.pod.Workload, g.pod.LeavesBy = "", g.Now; g.lose("a") }, "evict"},
		"a pod that came after":        {func(g given) { g.lose("a"); g.pod.Created = g.Now }, ""},
		"lost, and nobody needs it":    {func(g given) { g.View.Users = nil; g.lose("a") }, ""},
		"lost, and its pod has moved":  {func(g given) { g.lose("a"); g.pod.Node = "b" }, "revoke"},

		"a new claim":           {func(g given) { g.unbind() }, "provision"},
		"a local claim":         {func(g given) { g.unbind(); g.request.Provisioner = kube.LocalProvisioner }, ""},
		"ReadWriteMany":         {func(g given) { g.unbind(); g.request.Modes[0] = core.ReadWriteMany }, reasonProvisioning},
		"a clone":               {func(g given) { g.unbind(); g.request.Unsupported = "dataSource" }, reasonProvisioning},
		"a larger request":      {func(g given) { g.request.Size = resource.MustParse("2Gi") }, "grow"},
		"its node has heard it": {func(g given) { g.request.Size, g.request.Allocated = resource.MustParse("2Gi"), 2<<30 }, ""},
		"its files are missing": {func(g given) { g.Volumes = nil }, "VolumeUnavailable"},
		"its files are damaged": {func(g given) { g.stored.Damage = errors.New("cut") }, "VolumeUnavailable"},

		"Delete":                    {func(g given) { g.release(true) }, "erase release"},
		"Delete, still attached":    {func(g given) { g.release(true); g.stored.Node = "a" }, ""},
		"Delete, erased already":    {func(g given) { g.release(true); g.Volumes = nil }, "release"},
		"Delete, named twice":       {func(g given) { g.release(true); g.View.Volumes = append(g.View.Volumes, view.Volume{Handle: "pvc-1"}) }, "release"},
		"Retain":                    {func(g given) { g.release(false) }, ""},
		"Retain, its object goes":   {func(g given) { g.release(false); g.pv.Deleting = true }, "release"},
		"no object names it":        {func(g given) { g.release(false); g.View.Volumes = nil }, ""},
		"the same, and never used":  {func(g given) { g.release(false); g.View.Volumes, g.stored.Used = nil, false }, "erase"},
		"its object is yet to come": {func(g given) { g.View.Volumes, g.stored.Used, *g.request = nil, false, claim() }, "provision"},
	} {
		g := newGiven(t)
		row.edit(g)
		if got := decide(observe(g.Snapshot)).String(); got != row.want {
			t.Errorf("%s: got %q, want %q", name, got, row.want)
		}
	}
}

// A world has real files, and a fake cluster with a claim that waits.
type world struct {
	*inventory.Snapshot
	t          *testing.T
	controller Controller
	tenant     *tenantfake.Clientset
	config     *config.Config
}

func newWorld(t *testing.T, others ...*api.Cluster) *world {
	s, control := nodestest.Snapshot(t)
	for _, other := range others {
		status := other.Status
		err := control.Objects.Create(t.Context(), other)
		if other.Status = status; errors.Join(err, control.Objects.Status().Update(t.Context(), other)) != nil {
			t.Fatal("cannot store another cluster")
		}
	}
	w := &world{Snapshot: s, t: t, config: config.Default(), tenant: tenantfake.NewSimpleClientset(&storage.StorageClass{ObjectMeta: metav1.ObjectMeta{Name: kube.VolumeClass}})}
	w.controller.Volumes = &volumes.Service{Dir: t.TempDir(), Config: func() *config.Config { return w.config }, Clusters: control.Objects}
	s.Tenant.Client, s.View.Requests, s.Quota.Limits.VolumeBytesPerAccount = w.tenant, []view.Request{claim()}, math.MaxInt64
	return w
}

// reconcile returns the sizes of the volumes, the names of the PersistentVolumes, and the Events.
func (w *world) reconcile() (state string) {
	ctx := context.Background()
	_ = errors.Join(w.controller.Observe(w.Snapshot), w.controller.Reconcile(ctx, w.Snapshot))
	for _, v := range Describe(w.Snapshot) {
		state += fmt.Sprintf("%d MiB; ", v.SizeBytes>>20)
	}
	pvs, _ := w.tenant.CoreV1().PersistentVolumes().List(ctx, metav1.ListOptions{})
	for _, pv := range pvs.Items {
		state += fmt.Sprintf("%s of %s; ", pv.Name, pv.Spec.Capacity.Storage())
	}
	events, _ := w.tenant.CoreV1().Events("default").List(ctx, metav1.ListOptions{})
	for _, event := range events.Items {
		state += event.Message
	}
	return state
}

func TestEachStepCanBeRepeated(t *testing.T) {
	w := newWorld(t)
	// The first write of each step fails, as if the daemon had crashed after changing the files.
	failing := false
	w.tenant.PrependReactor("*", "persistentvolumes", func(action clienttest.Action) (bool, runtime.Object, error) {
		return failing && action.GetVerb() != "list", nil, errors.New("crashed")
	})
	step := func(between, after string) {
		t.Helper()
		for _, want := range []string{between, after, after} {
			failing = want != after
			if got := w.reconcile(); !strings.HasPrefix(got, want) || strings.Count(got, ";") != strings.Count(want, ";") {
				t.Fatalf("got %q, want %q", got, want)
			}
		}
	}
	step("1024 MiB; ", "1024 MiB; pvc-1 of 1Gi; ")
	bound := newGiven(t)
	bound.request.Size = resource.MustParse("2G")
	w.View.Requests, w.View.Volumes = bound.View.Requests, bound.View.Volumes
	step("1908 MiB; pvc-1 of 1Gi; ", "1908 MiB; pvc-1 of 1908Mi; ")
	w.View.Requests, bound.pv.Released, bound.pv.Erase = nil, true, true
	step("pvc-1 of 1908Mi; ", "")
}

func TestLimits(t *testing.T) {
	other := func(name, account string) *api.Cluster {
		c := api.NewCluster(name, account)
		c.Status = api.ClusterStatus{Instance: name, Volumes: []api.ClusterVolume{{SizeBytes: 1 << 30}}}
		return c
	}
	w := newWorld(t, other("own", ""), other("strangers", "did:web:example.org"))
	w.config.Volumes.Limit = 1<<30 - 1
	if got := w.reconcile(); !strings.HasPrefix(got, "there is no room for it: volumes.limit") {
		t.Errorf("past the cluster's limit: %q", got)
	}
	w.config.Volumes.Limit, w.Quota.Limits.VolumeBytesPerAccount = 1<<30, 2<<30-1
	if got := w.reconcile(); !strings.Contains(got, "the account's quota") || strings.Contains(got, "pvc-1") {
		t.Errorf("past the account's quota: %q", got)
	}
	w.Quota.Limits.VolumeBytesPerAccount++
	if got := w.reconcile(); !strings.HasPrefix(got, "1024 MiB; pvc-1 of 1Gi") {
		t.Errorf("within both: %q", got)
	}
}
