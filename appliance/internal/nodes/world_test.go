//go:build linux

package nodes

import (
	"context"
	"crypto/rand"
	"crypto/sha256"
	"errors"
	"log/slog"
	"net/netip"
	"os"
	"strings"
	"testing"
	"time"

	core "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/features"
	featuretest "k8s.io/client-go/features/testing"
	tenantfake "k8s.io/client-go/kubernetes/fake"
	volumes "k8s.io/component-helpers/storage/volume"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/client/fake"
	"sigs.k8s.io/controller-runtime/pkg/client/interceptor"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/appliance/config"
	"github.com/berth/berth/appliance/internal/informer"
	"github.com/berth/berth/appliance/internal/nodes/claimstate"
	"github.com/berth/berth/appliance/internal/nodes/view"
	"github.com/berth/berth/appliance/internal/records"
	"github.com/berth/berth/components/kube"
	"github.com/berth/berth/components/link"
	"github.com/berth/berth/components/postgres"
	"github.com/berth/berth/components/postgres/pgtest"
	"github.com/berth/berth/internal/netnstest"
)

func TestMain(m *testing.M) {
	postgres.RunHelper(os.Args)
	netnstest.Main(m)
}

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func openRecords(t *testing.T) *records.Records {
	// The fake client answers a watch that asks for a list with nothing.
	featuretest.SetFeatureDuringTest(t, features.WatchListClient, false)
	r, err := records.Open(t.Context(), pgtest.Open(t, pgtest.Start(t, pgtest.Options(t)), "records"))
	check(t, err)
	return r
}

type onlineMarket struct{ Market }

func (onlineMarket) Online(context.Context, *api.ComputeContract) bool { return true }

// A world is one cluster whose passes a test makes by hand. Its records and its link are real, and its two APIs are not.
type world struct {
	*Manager
	t       *testing.T
	cluster *api.Cluster
	key     types.NamespacedName
	tenant  *tenantfake.Clientset
	// serving is false while the cluster cannot be read.
	serving bool
	ranges  int
}

func newWorld(t *testing.T, r *records.Records) *world {
	objects := fake.NewClientBuilder().WithScheme(api.NewScheme()).WithStatusSubresource(new(api.NodeClaim), new(api.ClusterLink)).
		WithIndex(new(api.NodeClaim), clusterField, func(o client.Object) []string { return []string{o.(*api.NodeClaim).Spec.ClusterRef.Name} }).
		WithIndex(new(api.ClusterLink), clusterField, func(o client.Object) []string { return []string{o.(*api.ClusterLink).Spec.ClusterRef.Name} }).
		WithInterceptorFuncs(interceptor.Funcs{Create: func(ctx context.Context, c client.WithWatch, o client.Object, options ...client.CreateOption) error {
			o.SetUID(types.UID(rand.Text()))
			o.SetCreationTimestamp(metav1.Now())
			return c.Create(ctx, o, options...)
		}}).Build()
	node, err := link.Open(link.Options{Listen: netip.MustParseAddrPort("127.0.0.1:0")})
	check(t, err)
	t.Cleanup(func() { _ = node.Close() })
	cfg := config.Default()
	w := &world{t: t, cluster: api.NewCluster("web", ""), tenant: tenantfake.NewClientset(), serving: true, Manager: newManager(Host{
		Appliance: "here", Objects: objects, Records: r, Market: onlineMarket{}, Dir: t.TempDir(), Log: slog.New(slog.DiscardHandler),
		Link: func(context.Context) (*link.Node, error) { return node, nil }, Config: func() *config.Config { return cfg }, Changed: func(types.NamespacedName) {},
	}, objects)}
	w.cluster.Status = api.ClusterStatus{Instance: w.newInstance(), Version: "1.34.3"}
	w.cluster.Status.Front.Port, w.key = 6443, client.ObjectKeyFromObject(w.cluster)
	check(t, objects.Create(t.Context(), w.cluster))
	// It is not ready, so a new claim stays Pending.
	check(t, objects.Create(t.Context(), &api.MarketRequester{ObjectMeta: metav1.ObjectMeta{Namespace: api.OperatorNamespace, Name: "requester"}}))
	return w
}

func (w *world) newInstance() string {
	id := strings.ToLower(rand.Text()[:10])
	_, err := w.Records.Lease(w.t.Context(), id, records.Pool{Subnets: 1000, Ports: config.PortRange{First: 1, Last: 1000}, Usable: func(int) bool { return true }})
	check(w.t, err)
	return id
}

func (w *world) change(edit func(*api.Cluster)) {
	check(w.t, w.Objects.Get(w.t.Context(), w.key, w.cluster))
	edit(w.cluster)
	check(w.t, w.Objects.Update(w.t.Context(), w.cluster))
}

// join adds a node that has been ready for an hour.
func (w *world) join(name string, own bool) {
	t, ctx, instance := w.t, w.t.Context(), w.cluster.Status.Instance
	claim := &api.NodeClaim{
		ObjectMeta: metav1.ObjectMeta{Namespace: w.key.Namespace, Name: name, Finalizers: []string{finalizer}},
		Spec:       api.NodeClaimSpec{ClusterRef: api.ClusterRef{Name: w.key.Name}, OwnMachine: own},
	}
	check(t, w.Objects.Create(ctx, claim))
	w.ranges++
	key, record := sha256.Sum256([]byte(instance+name)), records.Node{Instance: instance, Name: name, PodRange: w.ranges}
	claim.Status = api.NodeClaimStatus{
		Phase: api.ClaimRunning, Instance: instance, PodRange: kube.NodeRange(w.ranges).String(), ReadyAt: new(metav1.NewTime(time.Now().Add(-time.Hour))),
	}
	if own {
		record.TokenSum = key[:]
	} else {
		infra := claimstate.Place(claim, instance)
		infra.Contract, infra.Requester = name, api.RequesterRef{Namespace: api.OperatorNamespace, Name: "requester"}
		record.RequesterNamespace, record.Requester, record.Contract = api.OperatorNamespace, "requester", name
		claim.Status.Infra, claim.Status.ExpiresAt = infra, new(metav1.NewTime(time.Now().Add(20*time.Hour)))
		check(t, w.Objects.Create(ctx, &api.ComputeContract{
			ObjectMeta: metav1.ObjectMeta{Namespace: api.OperatorNamespace, Name: name},
			Status:     api.ComputeContractStatus{Phase: api.ContractHeld, SecretsFetchedAt: new(metav1.Now()), Contract: api.Contract{Winner: "did:plc:bidder"}},
		}))
	}
	check(t, errors.Join(w.Objects.Status().Update(ctx, claim), w.Records.PutNode(ctx, record)))
	_, err := w.Records.BindNode(ctx, record, key[:])
	check(t, err)
	w.add(&core.Node{ObjectMeta: metav1.ObjectMeta{Name: name}, Spec: core.NodeSpec{PodCIDR: claim.Status.PodRange}})
	w.report(name, core.ConditionTrue)
	w.fleet(instance).worked[name] = true
}

func (w *world) add(object runtime.Object) { check(w.t, w.tenant.Tracker().Add(object)) }

func (w *world) node(name string) *core.Node {
	w.t.Helper()
	node, err := w.tenant.CoreV1().Nodes().Get(w.t.Context(), name, metav1.GetOptions{})
	check(w.t, err)
	return node
}

// report does what a kubelet, or the controller-manager in its absence, does.
func (w *world) report(name string, ready core.ConditionStatus) {
	node := w.node(name)
	node.Status.Conditions, node.Status.NodeInfo.KubeletVersion = []core.NodeCondition{{Type: core.NodeReady, Status: ready}}, "v1.34.3"
	_, err := w.tenant.CoreV1().Nodes().Update(w.t.Context(), node, metav1.UpdateOptions{})
	check(w.t, err)
}

// volume returns one that Berth made for the claim default/data.
func volume(node string) *core.PersistentVolume {
	return &core.PersistentVolume{
		ObjectMeta: metav1.ObjectMeta{Name: "pvc-1", Annotations: map[string]string{volumes.AnnDynamicallyProvisioned: kube.Provisioner, view.VolumeAnnotation: node}},
		Spec:       core.PersistentVolumeSpec{ClaimRef: &core.ObjectReference{Namespace: "default", Name: "data", UID: "1"}, PersistentVolumeReclaimPolicy: core.PersistentVolumeReclaimDelete},
	}
}

// pass makes one, on lists that were read just now.
func (w *world) pass() {
	w.t.Helper()
	ctx, cancel := context.WithCancel(w.t.Context())
	defer cancel()
	f := w.fleet(w.cluster.Status.Instance)
	if w.serving {
		f.plane = &plane{client: w.tenant, full: func() bool { return false }, watcher: view.Watch(ctx, w.tenant, func() {})}
		for _, err := f.plane.watcher.View(); errors.Is(err, informer.ErrNotSynced); _, err = f.plane.watcher.View() {
			time.Sleep(time.Millisecond)
		}
	}
	check(w.t, w.look(ctx, w.key, func(p *pass) error { return p.run(ctx) }))
	f.plane = nil
}

// elapse makes it seem that nothing has changed for some time, and gives what follows from that the passes that it takes.
func (w *world) elapse(span time.Duration) {
	w.t.Helper()
	w.pass()
	f := w.fleet(w.cluster.Status.Instance)
	for state, at := range f.since.started {
		f.since.started[state] = at.Add(-span)
	}
	for _, at := range []*time.Time{&f.memory.IdleSince, &f.memory.SurplusSince} {
		if !at.IsZero() {
			*at = at.Add(-span)
		}
	}
	for range 4 {
		w.pass()
	}
}

func (w *world) claim(name string) *api.NodeClaim {
	w.t.Helper()
	claim := new(api.NodeClaim)
	check(w.t, w.Objects.Get(w.t.Context(), client.ObjectKey{Namespace: w.key.Namespace, Name: name}, claim))
	return claim
}

func (w *world) wantReleased(name string, want bool) {
	w.t.Helper()
	contract := new(api.ComputeContract)
	err := w.Objects.Get(w.t.Context(), client.ObjectKey{Namespace: api.OperatorNamespace, Name: name}, contract)
	check(w.t, client.IgnoreNotFound(err))
	if released := err != nil || contract.Spec.Release; released != want {
		w.t.Fatalf("node %s is released: %v, want %v", name, released, want)
	}
}

// restore commits a restore in place, and returns what finishes it as the cluster reconciler does.
func (w *world) restore() (finish func()) {
	from, to := w.cluster.Status.Instance, w.newInstance()
	w.change(func(c *api.Cluster) { c.Annotations = map[string]string{api.RestoredAnnotation: to} })
	check(w.t, w.HandOver(w.t.Context(), w.key, from, to))
	return func() {
		check(w.t, w.HandOver(w.t.Context(), w.key, from, to))
		if err := os.Rename(w.Dir+"/"+from, w.Dir+"/"+to); !os.IsNotExist(err) {
			check(w.t, err)
		}
		w.change(func(c *api.Cluster) { c.Annotations, c.Status.Instance = nil, to })
		check(w.t, w.Records.Release(w.t.Context(), from))
	}
}
