//go:build linux

// Package loadbalancer serves clusters' Services of type LoadBalancer on the appliance's own address.
//
// Each port of such a Service gets a port of the host, which a record keeps for it while the cluster sleeps or is stopped.
// What arrives there goes down a node's link to a pod.
package loadbalancer

import (
	"context"
	"net"
	"net/netip"
	"sync"
	"sync/atomic"

	"k8s.io/client-go/kubernetes"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/appliance/internal/controlplane/registry"
	"github.com/berth/berth/appliance/internal/quota"
	"github.com/berth/berth/internal/channel"
)

// operatorPorts is how many one of the operator's clusters has, unless its spec says otherwise.
const operatorPorts = 32

// Nodes reaches a serving cluster, and its pods through their nodes.
type Nodes interface {
	Client(instance string) kubernetes.Interface
	// These are given addresses that the tenant wrote, and must not dial them from this machine.
	DialPod(ctx context.Context, instance string, pod netip.AddrPort) (net.Conn, error)
	DialPodUDP(ctx context.Context, instance string, pod netip.AddrPort) (net.Conn, error)
}

// Controller subscribes to the registry. It is safe for concurrent use.
type Controller struct {
	Nodes Nodes
	Ports *Ports
	// Gateways has their quotas.
	Gateways client.Reader
	// Address returns the one that clients are told.
	Address func() netip.Addr

	// served has a *served for each instance whose Services are.
	served sync.Map
}

type served struct {
	terms   atomic.Pointer[terms]
	changed chan struct{}
	stop    func()
}

// terms are what the operator has decided for a cluster.
type terms struct {
	address netip.Addr
	// ofCluster and ofAccount are how many ports each may have. ofAccount is negative if only the first counts.
	ofCluster, ofAccount int64
}

func (c *Controller) termsOf(ctx context.Context, cluster *api.Cluster) (terms, error) {
	t := terms{address: c.Address(), ofCluster: operatorPorts, ofAccount: -1}
	if own := cluster.Spec.Limits.LoadBalancerPorts; own != nil {
		t.ofCluster = int64(*own)
	} else if cluster.Spec.Account != "" {
		settings, err := quota.ForCluster(ctx, c.Gateways, cluster)
		t.ofAccount = settings.Limits.LoadBalancerPortsPerAccount
		return t, err
	}
	return t, nil
}

// InstanceChanged implements registry.Subscriber. It closes a revoked owner's ports, since their own machines may go on running their pods.
func (c *Controller) InstanceChanged(ctx context.Context, event registry.Event) error {
	id := event.Instance.ID
	found, running := c.served.Load(id)
	switch {
	case event.Kind == registry.Serving && !event.Revoked && c.Nodes.Client(id) != nil:
		now, err := c.termsOf(ctx, event.Cluster)
		if err != nil {
			return err
		} else if !running {
			c.served.Store(id, c.serve(event.Entry, now))
		} else if s := found.(*served); *s.terms.Swap(&now) != now {
			channel.Notify(s.changed)
		}
	case running && (event.Kind == registry.OwnerRevoked || event.Kind == registry.Stopping):
		c.served.Delete(id)
		found.(*served).stop()
	}
	return nil
}

func (c *Controller) serve(cluster *registry.Entry, first terms) *served {
	s := &served{changed: make(chan struct{}, 1)}
	s.terms.Store(&first)
	id := cluster.Instance.ID
	r := &reconciler{
		served: s, ports: c.Ports, instance: id, account: cluster.Account, client: c.Nodes.Client(id), log: cluster.Log, open: map[portKey]*port{},
		pods: &pods{nodes: c.Nodes, instance: id, visits: &cluster.Visits, places: make(chan struct{}, maxFlows)},
	}
	ctx, cancel := context.WithCancel(context.Background())
	var loop sync.WaitGroup
	loop.Go(func() { r.run(ctx) })
	s.stop = func() {
		cancel()
		loop.Wait()
	}
	return s
}
