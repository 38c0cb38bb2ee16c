// Package ingress puts tenants' apps on the web. It is the controller of each cluster's default IngressClass, and the
// proxy behind their names on the shared port.
//
// Package routes makes the decisions. Each cluster has one loop that watches its objects and serves the plan, and another
// that writes statuses and Events, so that a tenant's webhook delays no route.
package ingress

import (
	"context"
	"fmt"
	"net"
	"net/http"
	"net/netip"
	"strconv"
	"strings"
	"sync"

	"k8s.io/client-go/kubernetes"

	"github.com/berth/berth/appliance/internal/controller/ingress/routes"
	"github.com/berth/berth/appliance/internal/controlplane"
	"github.com/berth/berth/appliance/internal/controlplane/registry"
	sharedport "github.com/berth/berth/components/ingress"
)

// maxConnections is how many connections an account's API proxies have together, and how many its Ingresses have. So no
// account fills a dispatcher, and the visitors of its apps cannot lock its owner out.
const maxConnections = 512

// Controller serves the Ingresses of one appliance's clusters. It is safe for concurrent use.
type Controller struct {
	domain *sharedport.Domain
	nodes  Nodes
	// stops has the function that stops serving, for each instance that is served.
	stops sync.Map

	mu sync.Mutex
	// limits are kept by account, so that a tenant gains nothing by creating more clusters.
	limits map[string]*limits
}

// limits are what one account may use of the shared port.
type limits struct {
	api, visitors *sharedport.Limit
	orders        *sharedport.Budget
}

// New returns a controller for the names below a domain.
func New(domain *sharedport.Domain, nodes Nodes) (*Controller, error) {
	// A label without a dash is a cluster's, and kubectl would only report a confusing certificate error.
	err := domain.Otherwise(func(label string) bool { return strings.Contains(label, "-") }, http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		page(w, http.StatusNotFound, "No app has this name, or its cluster is stopped or asleep.", "`kubectl get ingress` shows the names that are served.")
	}))
	if err != nil {
		return nil, fmt.Errorf("answer for the names that no Ingress has: %w", err)
	}
	return &Controller{domain: domain, nodes: nodes, limits: map[string]*limits{}}, nil
}

// Nodes reaches a serving cluster, and its pods through their nodes.
type Nodes interface {
	Client(instance string) kubernetes.Interface
	// DialPod is given addresses that the tenant wrote, and must not dial them from this machine.
	DialPod(ctx context.Context, instance string, pod netip.AddrPort) (net.Conn, error)
}

// InstanceChanged implements registry.Subscriber. It leaves a revoked owner's apps off the web, since their own machines may go on running them.
func (c *Controller) InstanceChanged(_ context.Context, event registry.Event) error {
	switch id := event.Instance.ID; event.Kind {
	case registry.Serving:
		if _, served := c.stops.Load(id); !served && !event.Revoked && c.nodes.Client(id) != nil {
			c.stops.Store(id, c.serve(event.Entry, event.Cluster.HostLabel()))
		}
	case registry.OwnerRevoked, registry.Stopping:
		if stop, served := c.stops.LoadAndDelete(id); served {
			stop.(func())()
		}
	}
	return nil
}

// serve serves a cluster's Ingresses, whose host names end in label. When stop returns, those are free and their requests are ending.
func (c *Controller) serve(cluster *registry.Entry, label string) (stop func()) {
	id := cluster.Instance.ID
	client := c.nodes.Client(id)
	port, _ := strconv.ParseUint(c.domain.Port, 10, 16) // the URL was checked
	dial := func(ctx context.Context, pod netip.AddrPort) (net.Conn, error) {
		return c.nodes.DialPod(ctx, id, pod)
	}
	s := &reconciler{
		client: client, domain: c.domain, zone: routes.Zone{Instance: label, Domain: c.domain.Name, Port: int32(port)},
		proxy: newProxy(dial, cluster.Log), reporter: newReporter(client, cluster.Log),
		names: map[string]*name{}, changed: make(chan struct{}, 1),
	}
	allowed := c.limitsOf(cluster.Account)
	s.tenant = sharedport.Tenant{Connections: allowed.visitors, Orders: allowed.orders, Certificates: controlplane.CertificatesPath(id), Failed: s.enqueue}
	ctx, cancel := context.WithCancel(context.Background())
	var loops sync.WaitGroup
	loops.Go(func() { s.run(ctx) })
	loops.Go(func() { s.reporter.run(ctx) })
	return func() {
		cancel()
		loops.Wait()
	}
}

// Host implements apiproxy.SharedPort.
func (c *Controller) Host(label string) string { return c.domain.Host(label) }

// Origin implements apiproxy.SharedPort.
func (c *Controller) Origin(label string) string { return c.domain.Origin(label) }

// Route implements apiproxy.SharedPort.
func (c *Controller) Route(label, account string, receive func(net.Conn)) (remove func(), err error) {
	site, err := c.domain.Pass(label, c.limitsOf(account).api, receive)
	if err != nil {
		return nil, err
	}
	return site.Close, nil
}

// limitsOf returns an account's limits. Each of the operator's clusters has connection limits of its own.
func (c *Controller) limitsOf(account string) limits {
	c.mu.Lock()
	defer c.mu.Unlock()
	fresh := limits{sharedport.NewLimit(maxConnections), sharedport.NewLimit(maxConnections), new(sharedport.Budget)}
	if c.limits[account] == nil {
		c.limits[account] = &fresh
	}
	if account == "" {
		return limits{fresh.api, fresh.visitors, c.limits[account].orders}
	}
	return *c.limits[account]
}
