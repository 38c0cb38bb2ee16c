// Package ingress puts tenants' apps on the web. It is the controller of each cluster's default IngressClass, and the
// proxy behind their names on the shared port.
//
// Package routes makes the decisions. Each cluster has one loop that watches its objects and serves the plan, and another
// that writes statuses and Events, so that a tenant's webhook delays no route.
package ingress

import (
	"context"
	"fmt"
	"log/slog"
	"net"
	"net/http"
	"net/netip"
	"strconv"
	"strings"
	"sync"

	"k8s.io/client-go/kubernetes"

	"github.com/berth/berth/appliance/internal/controller/ingress/routes"
	sharedport "github.com/berth/berth/components/ingress"
)

// maxConnections is how many connections an account's API proxies have together, and how many its Ingresses have. So no
// account fills a dispatcher, and the visitors of its apps cannot lock its owner out.
const maxConnections = 512

// Controller serves the Ingresses of one appliance's clusters. It is safe for concurrent use.
type Controller struct {
	domain *sharedport.Domain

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
func New(domain *sharedport.Domain) (*Controller, error) {
	// A label without a dash is a cluster's, and kubectl would only report a confusing certificate error.
	err := domain.Otherwise(func(label string) bool { return strings.Contains(label, "-") }, http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		page(w, http.StatusNotFound, "No app has this name, or its cluster is stopped or asleep.", "`kubectl get ingress` shows the names that are served.")
	}))
	if err != nil {
		return nil, fmt.Errorf("answer for the names that no Ingress has: %w", err)
	}
	return &Controller{domain: domain, limits: map[string]*limits{}}, nil
}

// Nodes reaches pods through the nodes of their cluster.
type Nodes interface {
	// DialPod is given addresses that the tenant wrote, and must not dial them from this machine.
	DialPod(ctx context.Context, instance string, pod netip.AddrPort) (net.Conn, error)
}

// Cluster is one that is awake.
type Cluster struct {
	// Label ends the cluster's host names. Unlike the instance id, it stays the same after a restore.
	Instance, Label string
	// Account is empty for the operator.
	Account string
	// Certificates is the path in the vault for those of its names.
	Certificates string
	Client       kubernetes.Interface
	Nodes        Nodes
	Log          *slog.Logger
}

// Serve serves a cluster's Ingresses. When stop returns, their names are free and their requests are ending.
func (c *Controller) Serve(cluster Cluster) (stop func()) {
	port, _ := strconv.ParseUint(c.domain.Port, 10, 16) // the URL was checked
	dial := func(ctx context.Context, pod netip.AddrPort) (net.Conn, error) {
		return cluster.Nodes.DialPod(ctx, cluster.Instance, pod)
	}
	s := &reconciler{
		client: cluster.Client, domain: c.domain, zone: routes.Zone{Instance: cluster.Label, Domain: c.domain.Name, Port: int32(port)},
		proxy: newProxy(dial, cluster.Log), reporter: newReporter(cluster.Client, cluster.Log),
		names: map[string]*name{}, changed: make(chan struct{}, 1),
	}
	allowed := c.limitsOf(cluster.Account)
	s.tenant = sharedport.Tenant{Connections: allowed.visitors, Orders: allowed.orders, Certificates: cluster.Certificates, Failed: s.enqueue}
	ctx, cancel := context.WithCancel(context.Background())
	var loops sync.WaitGroup
	loops.Go(func() { s.run(ctx) })
	loops.Go(func() { s.reporter.run(ctx) })
	return func() {
		cancel()
		loops.Wait()
	}
}

// APIConnections returns the limit on connections to the API proxies of an account's clusters.
func (c *Controller) APIConnections(account string) *sharedport.Limit { return c.limitsOf(account).api }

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
