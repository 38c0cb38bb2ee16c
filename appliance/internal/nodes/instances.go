//go:build linux

package nodes

import (
	"cmp"
	"context"
	"fmt"
	"net"
	"net/http"
	"net/netip"
	"path/filepath"
	"sync"
	"sync/atomic"
	"time"

	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"

	"github.com/berth/berth/appliance/internal/controller"
	"github.com/berth/berth/appliance/internal/controlplane/registry"
	"github.com/berth/berth/appliance/internal/nodes/claimstate"
	"github.com/berth/berth/appliance/internal/nodes/hub"
	"github.com/berth/berth/appliance/internal/nodes/images"
	"github.com/berth/berth/appliance/internal/nodes/inventory"
	"github.com/berth/berth/appliance/internal/nodes/local"
	"github.com/berth/berth/appliance/internal/nodes/metricsapi"
	"github.com/berth/berth/appliance/internal/nodes/view"
	"github.com/berth/berth/appliance/internal/volumes"
	"github.com/berth/berth/components/kube"
)

// batchDelay is how long changes in a cluster are collected for one reconcile.
const batchDelay = 150 * time.Millisecond

// Instances learns from the registry which control planes serve. It is safe for concurrent use, but the events of
// one instance must not overlap.
type Instances struct {
	dir     string
	hub     linkHub
	volumes *volumes.Service
	local   *local.Host
	queue   controller.Queue

	mu   sync.Mutex
	byID map[string]*instance
	// byCluster says which instance each cluster had at its last reconcile.
	byCluster map[types.NamespacedName]string
}

// An instance is what the daemon keeps in memory about the nodes of one control plane.
type instance struct {
	images images.Store
	// attached is nil unless the control plane is awake.
	attached atomic.Pointer[attachment]
	summary  atomic.Pointer[claimstate.Summary]

	// mu is locked during a reconcile, and guards the rest.
	mu     sync.Mutex
	memory inventory.Memory
	// handedOver is true once a restore has given the nodes to another instance.
	handedOver bool
}

// An attachment is the connection to a control plane that is awake.
type attachment struct {
	identity                 *kube.Identity
	proxy                    hub.Proxy
	store                    interface{ Full() bool }
	client                   kubernetes.Interface
	watcher                  *view.Watcher
	stopWatching, stopEgress func()
	local                    *local.Nodes
	metrics                  *metricsapi.Server
	// enqueue asks for a reconcile of its cluster.
	enqueue func()
	// access is replaced when the daemon's certificate is renewed, and by an upgrade.
	access atomic.Pointer[kube.Access]
	// paused is true while the cluster does not serve, and parked while it gives up its nodes to sleep.
	paused, parked atomic.Bool
}

// RoundTrip uses the current access, so that the client follows the cluster from slot to slot.
func (a *attachment) RoundTrip(r *http.Request) (*http.Response, error) {
	access := a.access.Load()
	r = r.Clone(r.Context())
	r.URL.Host, r.Host = access.Address, access.Address
	return access.Admin().RoundTrip(r)
}

// InstanceChanged implements registry.Subscriber.
func (i *Instances) InstanceChanged(ctx context.Context, event registry.Event) error {
	switch in := i.find(event.Instance.ID); event.Kind {
	case registry.Serving:
		if !event.Revoked {
			i.serveVolumes(event.Entry)
		}
		return i.attach(event.Entry)
	case registry.OwnerRevoked:
		i.stopVolumes(ctx, event.Instance.ID)
	case registry.Paused:
		in.pause()
	case registry.Stopping:
		// Local nodes write their volumes out as they stop.
		if a := in.attached.Load(); a != nil {
			a.local.Close()
		}
		i.stopVolumes(ctx, event.Instance.ID)
		in.detach()
		return i.local.Kill(event.Instance.ID)
	case registry.Destroying:
		in.detach()
		// Its directory is about to be deleted, so uploads must fail from now on.
		in.images.Close()
	}
	return nil
}

// attach connects to a cluster that serves. Calling it again replaces the access, and ends a pause.
func (i *Instances) attach(cluster *registry.Entry) (err error) {
	in, plane, state := i.get(cluster.Instance.ID), cluster.Instance.Config(), cluster.Instance.State()
	id, key, access := cluster.Instance.ID, cluster.Key, state.API.Transports()
	// For nodes/NAME/proxy, the apiserver checks that the name resolves. It then asks the egress socket for the name all the same.
	plane.Network.ResolveWith(func(name string) (netip.Addr, bool) { return i.hub.NodeAddress(id, name) })
	if a := in.attached.Load(); a != nil {
		a.access.Store(access)
		if a.paused.Swap(false) {
			a.enqueue()
		}
		return nil
	}
	a := &attachment{identity: plane.Identity, proxy: cluster.Endpoint, store: state.Store, enqueue: func() { i.Enqueue(key) }}
	a.access.Store(access)
	cfg := &rest.Config{Host: "https://" + access.Address, QPS: -1, UserAgent: "berth", WarningHandler: rest.NoWarnings{}}
	if a.client, err = kubernetes.NewForConfigAndClient(cfg, &http.Client{Transport: a}); err != nil {
		return fmt.Errorf("create a client for the apiserver: %w", err)
	}
	a.local, a.metrics = i.local.Open(id, cluster.Instance.Number, cluster.Log, a.enqueue), metricsapi.New(a.client, a.identity)
	if a.stopEgress, err = i.hub.ServeEgress(id, plane.EgressSocket(), plane.User, a.metrics); err != nil {
		return err
	}
	watching, cancel := context.WithCancel(context.Background())
	a.watcher, a.stopWatching = view.Watch(watching, a.client, a.enqueue), cancel
	in.attached.Store(a)
	a.enqueue()
	return nil
}

// pause is for an instance that does not serve now. Until the next attach, no node is blamed, rented or scaled in.
func (in *instance) pause() {
	if a := in.attached.Load(); a != nil {
		a.paused.Store(true)
	}
}

// detach is for an instance whose processes are about to stop. Its nodes stay rented.
func (in *instance) detach() {
	if a := in.attached.Swap(nil); a != nil {
		a.paused.Store(true)
		a.stopWatching()
		a.stopEgress()
		a.metrics.Close()
		a.enqueue()
	}
}

// Client returns Berth's own client for an instance, which follows renewals and upgrades. It is nil unless the instance is attached.
func (i *Instances) Client(instance string) kubernetes.Interface {
	if a := i.find(instance).attached.Load(); a != nil {
		return a.client
	}
	return nil
}

// DialPod connects to a pod over the link of its node. The tenant may have made the address up.
func (i *Instances) DialPod(ctx context.Context, instance string, pod netip.AddrPort) (net.Conn, error) {
	return i.hub.DialPod(ctx, instance, pod)
}

// DialPodUDP is DialPod for a tunnel that carries datagrams.
func (i *Instances) DialPodUDP(ctx context.Context, instance string, pod netip.AddrPort) (net.Conn, error) {
	return i.hub.DialPodUDP(ctx, instance, pod)
}

// Enqueue asks for a reconcile of a cluster's nodes.
func (i *Instances) Enqueue(cluster types.NamespacedName) { i.queue.EnqueueAfter(cluster, batchDelay) }

// EnqueueAll asks for a reconcile of every cluster that is awake, after a change of the configuration or of the host's addresses.
func (i *Instances) EnqueueAll() {
	i.mu.Lock()
	defer i.mu.Unlock()
	for cluster, id := range i.byCluster {
		if in := i.byID[id]; in != nil && in.attached.Load() != nil {
			i.queue.Enqueue(cluster)
		}
	}
}

// Of returns the cluster that had an instance at its last reconcile.
func (i *Instances) Of(instance string) (types.NamespacedName, bool) {
	i.mu.Lock()
	defer i.mu.Unlock()
	for cluster, id := range i.byCluster {
		if id == instance {
			return cluster, true
		}
	}
	return types.NamespacedName{}, false
}

// get returns an instance, and adds it if it is new.
func (i *Instances) get(id string) *instance {
	i.mu.Lock()
	defer i.mu.Unlock()
	if i.byID[id] == nil {
		i.byID[id] = &instance{images: images.Store{Dir: filepath.Join(i.dir, id, "images")}, memory: inventory.Memory{Worked: map[string]bool{}}}
	}
	return i.byID[id]
}

// find returns an instance. For an unknown id it returns an empty one, and adds nothing.
func (i *Instances) find(id string) *instance {
	i.mu.Lock()
	defer i.mu.Unlock()
	return cmp.Or(i.byID[id], new(instance))
}

// track notes a cluster's instance. It forgets the cluster's earlier instance, and returns that one's id.
func (i *Instances) track(cluster types.NamespacedName, id string) (forgotten string) {
	i.mu.Lock()
	defer i.mu.Unlock()
	if earlier := i.byCluster[cluster]; earlier != id && i.byID[earlier] != nil {
		// One that is still attached is forgotten by the reconcile that follows its detach.
		if i.byID[earlier].attached.Load() != nil {
			return ""
		}
		forgotten = earlier
		delete(i.byID, earlier)
	}
	if id == "" {
		delete(i.byCluster, cluster)
	} else {
		i.byCluster[cluster] = id
	}
	return forgotten
}
