//go:build linux

package nodes

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"testing"
	"testing/synctest"
	"time"

	core "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/features"
	featuretest "k8s.io/client-go/features/testing"
	tenantfake "k8s.io/client-go/kubernetes/fake"
	annotations "k8s.io/component-helpers/storage/volume"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/appliance/config"
	"github.com/berth/berth/appliance/internal/controller/controllertest"
	"github.com/berth/berth/appliance/internal/nodes/claimstate"
	"github.com/berth/berth/appliance/internal/nodes/hub"
	"github.com/berth/berth/appliance/internal/nodes/inventory"
	"github.com/berth/berth/appliance/internal/nodes/nodestest"
	"github.com/berth/berth/appliance/internal/nodes/view"
	"github.com/berth/berth/appliance/internal/nodes/wire"
	"github.com/berth/berth/appliance/internal/records"
	"github.com/berth/berth/appliance/internal/volumes"
	"github.com/berth/berth/components/kube"
	"github.com/berth/berth/components/link"
)

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// surroundings stands in for the market, the downloads, the clock and a hub to which no node is linked.
type surroundings struct {
	linkHub
	steps *controllertest.Steps
	// errVerify is what the market says of every workload token.
	errVerify error
	// downloading is the world's.
	downloading *bool
}

func (surroundings) Online(context.Context, *api.ComputeContract) bool { return true }
func (surroundings) AgentIn(string) (api.Download, error)              { return api.Download{}, nil }
func (s surroundings) Busy() bool                                      { return *s.downloading }
func (surroundings) Now() time.Time                                    { return time.Now() }
func (surroundings) Jump() time.Duration                               { return 0 }
func (surroundings) Ticket(context.Context) (link.Ticket, error)       { return link.Ticket{}, nil }
func (surroundings) RelayError() error                                 { return nil }
func (surroundings) SetNodes(string, hub.Cluster, []hub.Node)          {}
func (surroundings) SyncVolumes(context.Context, string, []string)     {}
func (surroundings) Retain(string, func(string) bool)                  {}
func (surroundings) Report(string, string) (wire.Report, bool)         { return wire.Report{}, false }

func (s surroundings) StoreBundle(context.Context, types.NamespacedName, []api.SecretFile) error {
	return s.steps.Do(func() error { return nil })
}

func (s surroundings) VerifyGuest(context.Context, *api.ComputeContract, string, string) error {
	return s.errVerify
}

// A world is one cluster whose reconciles a test runs by hand, with fake APIs, fake records and a fake clock.
type world struct {
	*Nodes
	t       *testing.T
	dir     string
	objects client.WithWatch
	records *nodestest.Records
	// steps is nil unless the test crashes the daemon. It counts only the daemon's own writes.
	steps   *controllertest.Steps
	cluster *api.Cluster
	key     types.NamespacedName
	tenant  *tenantfake.Clientset
	// attachment is the daemon's connection to tenant, which it has only while serving is true.
	attachment  *attachment
	serving     bool
	serial      int
	downloading bool
}

func inWorld(t *testing.T, steps *controllertest.Steps, test func(*world)) {
	// The fake client answers a watch that asks for a list with nothing.
	featuretest.SetFeatureDuringTest(t, features.WatchListClient, false)
	synctest.Test(t, func(t *testing.T) {
		w := &world{
			t: t, dir: t.TempDir(), objects: nodestest.NewAPI(nodestest.Requester()), records: new(nodestest.Records), steps: steps,
			cluster: api.NewCluster("web", ""), tenant: tenantfake.NewSimpleClientset(), serving: true,
		}
		w.attachment = &attachment{store: nodestest.Full(false), client: w.tenant, watcher: view.Watch(t.Context(), w.tenant, func() {})}
		w.cluster.Status = api.ClusterStatus{Instance: w.newInstance(), Version: "1.34.3"}
		w.cluster.Status.Front.Port, w.key = 6443, client.ObjectKeyFromObject(w.cluster)
		w.create(w.cluster)
		w.restart()
		synctest.Wait()
		test(w)
	})
}

// restart replaces the daemon with one that remembers nothing.
func (w *world) restart() {
	around, cfg := surroundings{steps: w.steps, downloading: &w.downloading}, config.Default()
	w.Nodes = assemble(Options{
		Appliance: "here", Objects: w.steps.Client(w.objects), Records: w.records, Market: around, Clock: around, Dir: w.dir,
		Config: func() *config.Config { return cfg }, Log: slog.New(slog.DiscardHandler),
		Volumes: &volumes.Service{Dir: w.dir + "/volumes", Config: config.Default},
	}, w.objects, around, around)
}

// asDaemon runs the daemon's code, and reports whether that crashed. The daemon has then been restarted.
func (w *world) asDaemon(do func() error) (crashed bool) {
	w.t.Helper()
	w.records.Steps = w.steps
	err := do()
	w.records.Steps = nil
	if crashed = w.steps != nil && w.steps.Crashed(); crashed {
		w.steps.Restart()
		w.restart()
	} else {
		check(w.t, err)
	}
	return crashed
}

func (w *world) newInstance() string {
	w.serial++
	return fmt.Sprint("instance", w.serial)
}

func (w *world) create(cluster *api.Cluster) {
	status := cluster.Status
	check(w.t, w.objects.Create(w.t.Context(), cluster))
	w.change(func(c *api.Cluster) { c.Status = status })
}

func (w *world) change(edit func(*api.Cluster)) {
	check(w.t, w.objects.Get(w.t.Context(), w.key, w.cluster))
	edit(w.cluster)
	status := w.cluster.Status.DeepCopy()
	check(w.t, w.objects.Update(w.t.Context(), w.cluster))
	w.cluster.Status = *status
	check(w.t, w.objects.Status().Update(w.t.Context(), w.cluster))
}

// join adds a node that has been ready for an hour.
func (w *world) join(name string, own bool) {
	t, ctx, instance := w.t, w.t.Context(), w.cluster.Status.Instance
	claim := &api.NodeClaim{
		ObjectMeta: metav1.ObjectMeta{Namespace: w.key.Namespace, Name: name, Finalizers: []string{inventory.Finalizer}},
		Spec:       api.NodeClaimSpec{ClusterRef: api.ClusterRef{Name: w.key.Name}, OwnMachine: own},
	}
	check(t, w.objects.Create(ctx, claim))
	w.serial++
	key, record := sha256.Sum256([]byte(instance+name)), records.Node{Instance: instance, Name: name, PodRange: w.serial}
	claim.Status = api.NodeClaimStatus{
		Phase: api.ClaimRunning, Instance: instance, PodRange: kube.NodeRange(w.serial).String(), ReadyAt: new(metav1.NewTime(time.Now().Add(-time.Hour))),
	}
	if own {
		record.TokenSum = key[:]
	} else {
		infra := claimstate.Place(claim, instance)
		infra.Contract, infra.Requester = name, api.RequesterRef{Namespace: api.OperatorNamespace, Name: "requester"}
		record.RequesterNamespace, record.Requester, record.Contract = api.OperatorNamespace, "requester", name
		claim.Status.Infra, claim.Status.ExpiresAt = infra, new(metav1.NewTime(time.Now().Add(20*time.Hour)))
		contract := &api.ComputeContract{ObjectMeta: metav1.ObjectMeta{Namespace: api.OperatorNamespace, Name: name}}
		check(t, w.objects.Create(ctx, contract))
		w.award(contract)
	}
	check(t, errors.Join(w.objects.Status().Update(ctx, claim), w.records.PutNode(ctx, record)))
	_, err := w.records.BindNode(ctx, record, key[:])
	check(t, err)
	w.add(&core.Node{ObjectMeta: metav1.ObjectMeta{Name: name}, Spec: core.NodeSpec{PodCIDR: claim.Status.PodRange}})
	w.report(name, core.ConditionTrue)
	w.Instances.get(instance).memory.Worked[name] = true
}

// award does what the market does with a request: a bidder wins it, and the guest fetches its bundle.
func (w *world) award(contract *api.ComputeContract) {
	contract.Status = api.ComputeContractStatus{Phase: api.ContractHeld, SecretsFetchedAt: new(metav1.Now()), Contract: api.Contract{Winner: "did:plc:bidder"}}
	contract.Status.Contract.HeldAt = new(metav1.NowMicro())
	contract.Status.Grant.Issuer, contract.Status.Contract.Receipt.URI = "https://bidder.test", "at://receipt/"+contract.Name
	check(w.t, w.objects.Status().Update(w.t.Context(), contract))
}

func (w *world) contracts() []api.ComputeContract {
	var list api.ComputeContractList
	check(w.t, w.objects.List(w.t.Context(), &list))
	return list.Items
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

// dataVolume returns one that Berth made for the claim default/data.
func dataVolume(node string) *core.PersistentVolume {
	return &core.PersistentVolume{
		ObjectMeta: metav1.ObjectMeta{Name: "pvc-1", Annotations: map[string]string{annotations.AnnDynamicallyProvisioned: kube.LocalProvisioner, view.VolumeAnnotation: node}},
		Spec:       core.PersistentVolumeSpec{ClaimRef: &core.ObjectReference{Namespace: "default", Name: "data", UID: "1"}, PersistentVolumeReclaimPolicy: core.PersistentVolumeReclaimDelete},
	}
}

// reconcile runs the worker to its end, on a view that is current. After a crash, the next daemon does so.
func (w *world) reconcile() {
	w.t.Helper()
	once := func() error {
		synctest.Wait()
		if w.serving {
			in := w.Instances.get(w.cluster.Status.Instance)
			in.attached.Store(w.attachment)
			defer in.attached.Store(nil)
		}
		_, err := w.worker.reconcile(w.t.Context(), w.key)
		return err
	}
	if w.asDaemon(once) {
		w.asDaemon(once)
	}
}

// elapse lets time pass in which nothing changes, and then runs the reconciles that follow from it.
func (w *world) elapse(span time.Duration) {
	w.t.Helper()
	w.reconcile()
	// This keeps the timers running as the reconciles in between would, which take too long to run.
	for end := time.Now().Add(span); time.Now().Before(end); {
		time.Sleep(min(30*time.Second, time.Until(end)))
		w.Instances.find(w.cluster.Status.Instance).memory.Timers.LastBegin = time.Now()
	}
	for range 4 {
		w.reconcile()
	}
}

func (w *world) claim(name string) *api.NodeClaim {
	w.t.Helper()
	claim := new(api.NodeClaim)
	check(w.t, w.objects.Get(w.t.Context(), client.ObjectKey{Namespace: w.key.Namespace, Name: name}, claim))
	return claim
}

// loseClaim deletes a claim without its finalizer, so that its node is not released.
func (w *world) loseClaim(name string) {
	claim := w.claim(name)
	claim.Finalizers = nil
	check(w.t, w.objects.Update(w.t.Context(), claim))
	check(w.t, w.objects.Delete(w.t.Context(), claim))
}

func (w *world) wantReleased(name string, want bool) {
	w.t.Helper()
	contract := new(api.ComputeContract)
	err := w.objects.Get(w.t.Context(), client.ObjectKey{Namespace: api.OperatorNamespace, Name: name}, contract)
	check(w.t, client.IgnoreNotFound(err))
	if released := err != nil || contract.Spec.Release; released != want {
		w.t.Fatalf("node %s is released: %v, want %v", name, released, want)
	}
}

// restore commits a restore in place, and returns what finishes it as the cluster controller does.
func (w *world) restore() (finish func()) {
	from, to := w.cluster.Status.Instance, w.newInstance()
	handOver := func() error { return w.Claims.HandOver(w.t.Context(), w.key, from, to) }
	w.change(func(c *api.Cluster) { c.Annotations = map[string]string{api.RestoredAnnotation: to} })
	w.asDaemon(handOver)
	return func() {
		if w.asDaemon(handOver) {
			w.asDaemon(handOver)
		}
		if err := os.Rename(w.dir+"/"+from, w.dir+"/"+to); !os.IsNotExist(err) {
			check(w.t, err)
		}
		w.change(func(c *api.Cluster) { c.Annotations, c.Status.Instance = nil, to })
		w.records.DropInstance(from)
	}
}
