//go:build linux

package nodes

import (
	"context"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/netip"
	"slices"
	"sync/atomic"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/appliance/internal/nodes/view"
	"github.com/berth/berth/appliance/internal/records"
	"github.com/berth/berth/components/kube"
)

// This file has what the cluster reconciler tells the manager, and asks of it.

// Serving is a control plane that admits its tenant.
type Serving struct {
	Plane  *kube.Plane
	Access *kube.Access
	// Adopt hands the front a connection of a node.
	Adopt func(conn net.Conn, node string)
	// Full reports whether the store takes no new object.
	Full func() bool
}

// A plane is the manager's way into a cluster that is awake.
type plane struct {
	identity *kube.Identity
	adopt    func(net.Conn, string)
	full     func() bool
	client   kubernetes.Interface
	watcher  *view.Watcher
	egress   io.Closer
	cancel   context.CancelFunc
	// access is replaced when the daemon's certificate is renewed, and by an upgrade.
	access atomic.Pointer[kube.Access]
	paused atomic.Bool
}

func (p *plane) Adopt(conn net.Conn, node string) { p.adopt(conn, node) }

// RoundTrip makes a plane the transport of its client, which so follows the cluster from slot to slot.
func (p *plane) RoundTrip(r *http.Request) (*http.Response, error) {
	access := p.access.Load()
	r = r.Clone(r.Context())
	r.URL.Host, r.Host = access.Address, access.Address
	return access.Admin().RoundTrip(r)
}

// Attach says that a cluster serves. It is called again and again, and never at the same time as Pause or Detach.
func (m *Manager) Attach(key types.NamespacedName, s Serving) error {
	instance := s.Plane.Identity.Instance
	f := m.fleet(instance)
	if p := m.planeOf(f); p != nil {
		if p.access.Store(s.Access); p.paused.Swap(false) {
			m.poke(key)
		}
		return nil
	}
	p := &plane{identity: s.Plane.Identity, adopt: s.Adopt, full: s.Full}
	p.access.Store(s.Access)
	var err error
	cfg := &rest.Config{Host: "https://" + s.Access.Address, QPS: -1, UserAgent: "berth", WarningHandler: rest.NoWarnings{}}
	if p.client, err = kubernetes.NewForConfigAndClient(cfg, &http.Client{Transport: p}); err != nil {
		return fmt.Errorf("make a client for the apiserver: %w", err)
	}
	if p.egress, err = m.hub.ServeEgress(instance, s.Plane.EgressSocket(), s.Plane.User); err != nil {
		return err
	}
	watching, cancel := context.WithCancel(context.Background())
	p.watcher, p.cancel = view.Watch(watching, p.client, func() { m.poke(key) }), cancel
	m.mu.Lock()
	f.plane = p
	m.mu.Unlock()
	m.poke(key)
	return nil
}

func (m *Manager) planeOf(f *fleet) *plane {
	m.mu.Lock()
	defer m.mu.Unlock()
	return f.plane
}

// Client returns Berth's own way into an instance, which follows renewals. It is nil unless the instance is attached.
func (m *Manager) Client(instance string) kubernetes.Interface {
	if p := m.planeOf(m.fleet(instance)); p != nil {
		return p.client
	}
	return nil
}

// DialPod connects to a pod of an instance, down the link of its node. The address may be a tenant's invention.
func (m *Manager) DialPod(ctx context.Context, instance string, pod netip.AddrPort) (net.Conn, error) {
	return m.hub.DialPod(ctx, instance, pod)
}

// Pause says that an instance does not serve now. Until the next Attach, no node is blamed, rented or scaled in.
func (m *Manager) Pause(instance string) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if f := m.fleets[instance]; f != nil && f.plane != nil {
		f.plane.paused.Store(true)
	}
}

// Detach says that a cluster's members are about to stop. Its nodes stay rented.
func (m *Manager) Detach(key types.NamespacedName, instance string) {
	var p *plane
	m.mu.Lock()
	if f := m.fleets[instance]; f != nil {
		p, f.plane = f.plane, nil
	}
	m.mu.Unlock()
	if p != nil {
		p.paused.Store(true)
		p.cancel()
		_ = p.egress.Close() // nothing is buffered
		m.poke(key)
	}
}

// Summary is a cluster's nodes as its status has them.
type Summary struct {
	Nodes      api.ClusterNodes
	Expiry     *int64
	Conditions []metav1.Condition
	// Stuck is what keeps a stopped or deleted cluster from releasing them, or empty.
	Stuck string
}

// Summary returns nil until this daemon has looked at an instance's nodes. The caller must not change the result.
func (m *Manager) Summary(instance string) *Summary {
	m.mu.Lock()
	defer m.mu.Unlock()
	if f := m.fleets[instance]; f != nil {
		return f.summary
	}
	return nil
}

// Unreleased counts the nodes that a stopped or deleted cluster still has to give up, and asks for that.
// A stopped one keeps its own machines, and the rented nodes that hold volumes. The cluster's stored status must say that its path is shut.
func (m *Manager) Unreleased(ctx context.Context, cluster *api.Cluster) (int, error) {
	key, deleted := client.ObjectKeyFromObject(cluster), cluster.DeletionTimestamp != nil
	claims, err := m.claimsOf(ctx, key)
	if err != nil {
		return 0, err
	}
	known, err := m.Records.Nodes(ctx, cluster.Status.Instance)
	if err != nil {
		return 0, err
	}
	// An earlier cluster of this name may have left some.
	claims = slices.DeleteFunc(claims, func(claim *api.NodeClaim) bool {
		return claim.Live() && claim.Status.Instance != "" && claim.Status.Instance != cluster.Status.Instance
	})
	if deleted {
		m.fleet(cluster.Status.Instance).images.Close()
	} else {
		known = slices.DeleteFunc(known, func(node records.Node) bool {
			return node.TokenSum != nil || slices.ContainsFunc(claims, func(claim *api.NodeClaim) bool { return claim.Name == node.Name && claim.HoldsVolumes() })
		})
		claims = slices.DeleteFunc(claims, func(claim *api.NodeClaim) bool { return claim.Spec.OwnMachine || claim.HoldsVolumes() })
	}
	left := max(len(claims), len(known))
	if left > 0 {
		m.poke(key)
	}
	return left, nil
}
