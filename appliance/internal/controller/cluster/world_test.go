//go:build linux

package cluster

import (
	"context"
	"fmt"
	"io"
	"log/slog"
	"net"
	"net/http"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/berth/berth/components/kine"

	"golang.org/x/sync/semaphore"
	"google.golang.org/grpc/test/bufconn"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"
	"k8s.io/client-go/util/workqueue"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/appliance/config"
	"github.com/berth/berth/appliance/internal/apiproxy"
	"github.com/berth/berth/appliance/internal/backup"
	"github.com/berth/berth/appliance/internal/backup/export"
	"github.com/berth/berth/appliance/internal/backup/restore"
	"github.com/berth/berth/appliance/internal/controller/controllertest"
	"github.com/berth/berth/appliance/internal/controller/gc"
	"github.com/berth/berth/appliance/internal/controller/tenantvault"
	"github.com/berth/berth/appliance/internal/controlplane/controlplanetest"
	"github.com/berth/berth/appliance/internal/controlplane/pool"
	"github.com/berth/berth/appliance/internal/controlplane/registry"
	"github.com/berth/berth/appliance/internal/credentials"
	"github.com/berth/berth/appliance/internal/ha"
	"github.com/berth/berth/appliance/internal/kubeversion"
	"github.com/berth/berth/appliance/internal/nodes/claimstate"
	"github.com/berth/berth/appliance/internal/records"
	"github.com/berth/berth/appliance/internal/volumes"
)

const (
	owner      = "did:web:owner.test"
	oldVersion = "1.33.4"
	newVersion = "1.34.3"
)

// A world is a host with a fake runtime and clock, on which daemons come and go. Its cluster is called web.
type world struct {
	*controlplanetest.Fake
	t       *testing.T
	steps   *controllertest.Steps
	objects client.WithWatch
	key     types.NamespacedName
	dir     string
	group   ha.Membership
	spares  atomic.Int32
	nodes   fakeNodes
	// listeners has a *bufconn.Listener for each address. Without buffers, a close would wait for the fake clock while it keeps that from moving.
	listeners sync.Map
	// reasons has each that the Ready condition has had, since a short one may fall between two looks.
	reasons sync.Map
	*daemon
}

// A daemon is all that a crash loses.
type daemon struct {
	*Controller
	restorer *restore.Restorer
	orphans  *gc.Collector
	stop     func()
}

// inWorld runs a scenario on the fake clock.
func inWorld(t *testing.T, steps *controllertest.Steps, scenario func(*world)) {
	dir := t.TempDir()
	synctest.Test(t, func(t *testing.T) {
		w := &world{
			Fake: controlplanetest.New(t, steps), t: t, steps: steps, objects: controllertest.NewAPI().Build(), dir: dir,
			key: types.NamespacedName{Namespace: api.Namespace(owner), Name: "web"}, group: ha.Standalone("here"),
		}
		w.Configure(func(cfg *config.Config) { cfg.Kubernetes.Version = oldVersion })
		w.start()
		defer func() {
			w.stop()
			time.Sleep(time.Minute) // for the timers of connections that have closed
		}()
		scenario(w)
	})
}

func simulate(t *testing.T, scenario func(*world)) { inWorld(t, new(controllertest.Steps), scenario) }

func crashAfterEachStep(t *testing.T, scenario func(*world)) {
	t.Parallel()
	controllertest.CrashAfterEachStep(t, func(t *testing.T, steps *controllertest.Steps) { inWorld(t, steps, scenario) })
}

func (w *world) check(err error) {
	w.t.Helper()
	if err != nil {
		w.t.Fatal(err)
	}
}

// start wires a daemon as package daemon does.
func (w *world) start() {
	objects, host, log, entries := w.steps.Client(w.objects), w.Host(), slog.New(slog.DiscardHandler), new(registry.Registry)
	entries.Subscribe(&w.nodes)
	endpoints := &apiproxy.Endpoints{
		Config: host.Config, Names: func() []string { return []string{"host.test"} }, PeerNames: w.group.Names, Count: func(apiproxy.Outcome) {},
		Listen: func(address string) (net.Listener, error) {
			listener := bufconn.Listen(1 << 20)
			w.listeners.Store(address, listener)
			return closingListener{listener}, nil
		},
	}
	placement := &ha.Placement{Membership: w.group, Appliance: "here", Objects: objects}
	issuer := &credentials.Service{Objects: objects, Cache: objects, Records: w.Records, Registry: entries, Endpoints: endpoints, Placement: placement}
	spares := pool.New(pool.Options{Host: host, Records: w.Records, Wanted: func() int { return int(w.spares.Load()) }, Clusters: func() int { return 0 }, Log: log})
	finisher := &restore.Finisher{
		Objects: objects, Records: w.Records, Host: host, Registry: entries, Placement: placement, Nodes: &w.nodes, Accounts: issuer, Log: log,
		Upgrades: &export.UpgradeBackups{Exporter: &export.Exporter{StateDir: w.dir}, ClustersDir: w.dir},
		Volumes:  &volumes.Service{Dir: w.dir + "/volumes", Config: host.Config}, ClustersDir: w.dir,
	}
	d := &daemon{orphans: gc.New(gc.Options{Objects: objects, Records: w.Records, Host: host, Backups: fakeBackups{}, Log: log})}
	d.Controller = New(Options{
		Objects: objects, Cache: objects, Records: w.Records, Disk: w.Fake, Log: log, Host: host, Spares: spares, Registry: entries, Endpoints: endpoints,
		Credentials: issuer, Placement: placement, Restores: finisher, Backups: fakeBackups{}, Nodes: &w.nodes, Vaults: new(tenantvault.Controller), Orphans: d.orphans,
		Versions: func() api.KubernetesVersionList {
			return kubeversion.List(nil, host.Config().Kubernetes.Version, time.Now())
		},
	})
	d.restorer = &restore.Restorer{
		Finisher: finisher, Databases: w, Clusters: d.Controller, StateDir: w.dir, Transfers: semaphore.NewWeighted(1),
	}

	ctx, cancel := context.WithCancel(context.Background())
	queue := workqueue.NewTypedRateLimitingQueue(workqueue.DefaultTypedItemBasedRateLimiter[reconcile.Request]())
	w.check(d.queue.Start(ctx, queue))
	changes, err := w.objects.Watch(ctx, new(api.ClusterList))
	w.check(err)
	d.Enqueue(w.key)
	var running sync.WaitGroup
	for _, service := range []func(context.Context) error{spares.Start, finisher.Start, d.orphans.Start} {
		running.Go(func() { _ = service(ctx) })
	}
	running.Go(func() {
		for change := range changes.ResultChan() {
			cluster := change.Object.(*api.Cluster)
			w.reasons.Store(cluster.Condition(api.ConditionReady).Reason, true)
			d.Enqueue(client.ObjectKeyFromObject(cluster))
		}
	})
	running.Go(func() {
		atOnce := map[time.Time]int{}
		for request, closed := queue.Get(); !closed; request, closed = queue.Get() {
			if atOnce[time.Now()]++; atOnce[time.Now()] > 200 {
				w.t.Errorf("the controller spins; the status is %+v", w.cluster().Status)
				return
			}
			if result, _ := d.Reconcile(ctx, request); result.RequeueAfter > 0 {
				queue.AddAfter(request, result.RequeueAfter)
			}
			queue.Done(request)
		}
	})
	d.stop = func() {
		cancel()
		changes.Stop()
		queue.ShutDown()
		running.Wait()
		spares.Close()
		d.Close()
	}
	w.daemon = d
}

// A closingListener reports its end as a real one does. After any other error, a relay would go on accepting.
type closingListener struct{ *bufconn.Listener }

func (l closingListener) Accept() (net.Conn, error) {
	conn, err := l.Listener.Accept()
	if err != nil {
		return nil, net.ErrClosed
	}
	return conn, nil
}

// restartIfCrashed stops the old daemon while its steps still have no effect, so its processes stay.
func (w *world) restartIfCrashed() {
	if w.steps.Crashed() {
		w.stop()
		w.steps.Restart()
		w.start()
	}
}

// eventually lets up to an hour pass.
func (w *world) eventually(what string, holds func() bool) {
	w.t.Helper()
	for began := time.Now(); ; time.Sleep(10*time.Millisecond + time.Since(began)/20) {
		synctest.Wait()
		if w.steps.Crashed() {
			w.restartIfCrashed()
		} else if holds() {
			return
		} else if time.Since(began) > time.Hour {
			w.t.Fatalf("waited in vain for %s; the status is %+v", what, w.cluster().Status)
		}
	}
}

// cluster returns an empty one if it is gone.
func (w *world) cluster() *api.Cluster {
	cluster := new(api.Cluster)
	w.check(client.IgnoreNotFound(w.objects.Get(w.t.Context(), w.key, cluster)))
	return cluster
}

func (w *world) await(reason string) *api.Cluster {
	w.t.Helper()
	w.eventually("the reason "+reason, func() bool {
		c := w.cluster()
		ready := c.Condition(api.ConditionReady)
		// The status may be a crashed daemon's.
		return ready.Reason == reason && ready.ObservedGeneration == c.Generation && w.find(w.key) != nil &&
			(reason != api.ReasonServing || w.find(w.key).Endpoint.Proxy.Traffic().Open)
	})
	return w.cluster()
}

// awaitPassing returns once the cluster has had a reason since the last such call.
func (w *world) awaitPassing(reason string) {
	w.t.Helper()
	w.eventually("the reason "+reason, func() bool {
		_, seen := w.reasons.LoadAndDelete(reason)
		return seen
	})
}

func (w *world) create(edits ...func(*api.ClusterSpec)) {
	cluster := api.NewCluster(w.key.Name, owner)
	for _, edit := range edits {
		edit(&cluster.Spec)
	}
	w.check(w.objects.Create(w.t.Context(), cluster))
}

// createReady has no crash in it.
func (w *world) createReady(edits ...func(*api.ClusterSpec)) (ready *api.Cluster) {
	w.t.Helper()
	w.steps.SetUp(func() {
		w.create(edits...)
		ready = w.await(api.ReasonServing)
	})
	return ready
}

func (w *world) edit(edit func(*api.ClusterSpec)) {
	synctest.Wait()
	cluster := w.cluster()
	edit(&cluster.Spec)
	w.check(w.objects.Update(w.t.Context(), cluster))
}

// machine changes what the machine has of the cluster's instance.
func (w *world) machine(edit func(*controlplanetest.Instance)) {
	w.Machine.With(w.cluster().Status.Instance, edit)
}

func (w *world) onMachine() controlplanetest.Instance {
	return w.Machine.Get(w.cluster().Status.Instance)
}

// wantOnly waits until the host has nothing but these instances, each whole.
func (w *world) wantOnly(ids ...string) {
	w.t.Helper()
	slices.Sort(ids)
	w.eventually(fmt.Sprint("the host to have only ", ids), func() bool {
		recorded, _ := w.Records.Instances(w.t.Context())
		restores, _ := w.Records.Restores(w.t.Context())
		return slices.Equal(w.Machine.IDs(), ids) && len(w.Vault.Paths()) == len(ids) && len(restores) == 0 &&
			slices.EqualFunc(recorded, ids, func(record records.Instance, id string) bool { return record.ID == id })
	})
}

func (w *world) issue() (issued api.Kubeconfig) {
	w.t.Helper()
	w.eventually("a kubeconfig", func() bool {
		var err error
		issued, err = w.options.Credentials.Issue(w.t.Context(), w.key, api.KubeconfigRequest{})
		return err == nil
	})
	return issued
}

// get sends a request with a kubeconfig. The fake apiserver answers with its version.
func (w *world) get(issued api.Kubeconfig) (status int, body string) {
	w.t.Helper()
	cfg, err := clientcmd.RESTConfigFromKubeConfig([]byte(issued.Kubeconfig))
	w.check(err)
	secure, err := rest.TLSConfigFor(cfg)
	w.check(err)
	transport := &http.Transport{TLSClientConfig: secure, DisableKeepAlives: true, DialContext: func(_ context.Context, _, address string) (net.Conn, error) {
		_, port, _ := net.SplitHostPort(address)
		listener, _ := w.listeners.Load(net.JoinHostPort(w.options.Host.Config().Network.Bind, port))
		return listener.(*bufconn.Listener).Dial()
	}}
	response, err := (&http.Client{Transport: transport}).Get(cfg.Host + "/version")
	w.check(err)
	defer response.Body.Close()
	text, err := io.ReadAll(response.Body)
	w.check(err)
	return response.StatusCode, string(text)
}

func (w *world) wantAnswer(issued api.Kubeconfig, wantStatus int, wantText string) {
	w.t.Helper()
	if status, body := w.get(issued); status != wantStatus || !strings.Contains(body, wantText) {
		w.t.Errorf("the answer is %d %s, want %d with %q", status, body, wantStatus, wantText)
	}
}

// Load implements restore.Databases.
func (w *world) Load(_ context.Context, r records.Restore, _ *backup.Reader, _ func() (*kine.Object, error)) error {
	return w.Machine.Step(r.Instance, func(in *controlplanetest.Instance) { in.Database = true })
}

type fakeBackups struct{}

func (fakeBackups) Take(_ context.Context, c *api.Cluster) (string, error) {
	return "backup of " + c.Status.Version, nil
}
func (fakeBackups) Remove(string) error { return nil }

// fakeNodes has a number of nodes to release, and notes the last event.
type fakeNodes struct {
	unreleased atomic.Int32
	last       atomic.Int32
}

func (n *fakeNodes) InstanceChanged(_ context.Context, event registry.Event) error {
	n.last.Store(int32(event.Kind))
	return nil
}

func (n *fakeNodes) Park(string, bool)                  {}
func (n *fakeNodes) LocalMemory(string) int64           { return 0 }
func (n *fakeNodes) Summary(string) *claimstate.Summary { return nil }
func (n *fakeNodes) Unreleased(context.Context, *api.Cluster) (int, error) {
	return int(n.unreleased.Load()), nil
}
func (n *fakeNodes) HandOver(context.Context, types.NamespacedName, string, string) error { return nil }

func (n *fakeNodes) VolumesMissing(context.Context, types.NamespacedName, func() (map[string]bool, error)) (api.RentedVolumes, error) {
	return api.RentedVolumes{}, nil
}
