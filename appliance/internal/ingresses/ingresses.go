// Package ingresses puts tenants' apps on the web. It is the controller of each cluster's default IngressClass, and the
// proxy behind their names on the shared port.
//
// Package routes makes the decisions. Each cluster has one loop that follows its objects and serves the plan, and another
// that writes statuses and Events, so that a tenant's webhook delays no route.
package ingresses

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

	"github.com/berth/berth/appliance/internal/ingresses/routes"
	"github.com/berth/berth/components/ingress"
)

// maxConnections is how many connections an account's fronts have together, and how many its Ingresses have. So no
// account fills a dispatcher, and its visitors do not shut its owner out.
const maxConnections = 512

// Controller serves the Ingresses of one appliance's clusters. It is safe for concurrent use.
type Controller struct {
	domain *ingress.Domain

	mu sync.Mutex
	// shares are by account, so that a new cluster brings no new one.
	shares map[string]*Share
}

// Share is what one account has of the shared port.
type Share struct {
	Fronts, visitors *ingress.Limit
	orders           *ingress.Budget
}

// New returns a controller for the names below a domain.
func New(domain *ingress.Domain) (*Controller, error) {
	// A label without a dash is a cluster's, and kubectl would only stumble over the certificate.
	err := domain.Otherwise(func(label string) bool { return strings.Contains(label, "-") }, http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		page(w, http.StatusNotFound, "No app has this name, or its cluster is stopped or asleep.", "`kubectl get ingress` shows the names that are served.")
	}))
	if err != nil {
		return nil, fmt.Errorf("answer for the names that no Ingress has: %w", err)
	}
	return &Controller{domain: domain, shares: map[string]*Share{}}, nil
}

// Cluster is one that is awake.
type Cluster struct {
	Instance string
	// Account is empty for the operator.
	Account string
	// Certificates is the path in the vault for those of its names.
	Certificates string
	Client       kubernetes.Interface
	// Visit connects to a pod. It is given addresses that the tenant wrote, and must not dial them from this machine.
	Visit func(context.Context, netip.AddrPort) (net.Conn, error)
	Log   *slog.Logger
}

// Serve serves a cluster's Ingresses. When stop returns, their names are free and their requests are ending.
func (c *Controller) Serve(cluster Cluster) (stop func()) {
	port, _ := strconv.ParseUint(c.domain.Port, 10, 16) // the URL was checked
	s := &served{
		Cluster: cluster, domain: c.domain, zone: routes.Zone{Instance: cluster.Instance, Domain: c.domain.Name, Port: int32(port)},
		proxy: newProxy(cluster.Visit, cluster.Log), reporter: newReporter(cluster.Client, cluster.Log),
		names: map[string]*name{}, changed: make(chan struct{}, 1),
	}
	share := c.ShareOf(cluster.Account)
	s.tenant = ingress.Tenant{Connections: share.visitors, Orders: share.orders, Certificates: cluster.Certificates, Failed: s.poke}
	ctx, cancel := context.WithCancel(context.Background())
	var loops sync.WaitGroup
	loops.Go(func() { s.run(ctx) })
	loops.Go(func() { s.reporter.run(ctx) })
	return func() {
		cancel()
		loops.Wait()
	}
}

// ShareOf returns an account's. Each of the operator's clusters has connections of its own.
func (c *Controller) ShareOf(account string) Share {
	c.mu.Lock()
	defer c.mu.Unlock()
	fresh := Share{ingress.NewLimit(maxConnections), ingress.NewLimit(maxConnections), new(ingress.Budget)}
	if c.shares[account] == nil {
		c.shares[account] = &fresh
	}
	if account == "" {
		return Share{fresh.Fronts, fresh.visitors, c.shares[account].orders}
	}
	return *c.shares[account]
}
