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
	"sync"
	"sync/atomic"

	"k8s.io/client-go/kubernetes"

	"github.com/berth/berth/appliance/internal/controller"
	"github.com/berth/berth/appliance/internal/controller/ingress/routes"
	"github.com/berth/berth/appliance/internal/controlplane"
	"github.com/berth/berth/appliance/internal/controlplane/registry"
	sharedport "github.com/berth/berth/components/ingress"
	"github.com/berth/berth/internal/channel"
)

// maxConnections is how many connections an account's API proxies have together, and how many its Ingresses have. So no
// account fills a dispatcher, and the visitors of its apps cannot lock its owner out.
const maxConnections = 512

// Options are what the controller works with.
type Options struct {
	Domain  *sharedport.Domain
	Nodes   Nodes
	Records Records
	// Reserved returns the appliance's own names.
	Reserved  func() []string
	LookupTXT func(ctx context.Context, name string) ([]string, error)
	// Room returns nil if the host has the memory for so many more control planes, and for some bytes besides.
	Room func(clusters int, moreBytes int64) error
}

// Nodes reaches a serving cluster, and its pods through their nodes.
type Nodes interface {
	Client(instance string) kubernetes.Interface
	// DialPod is given addresses that the tenant wrote, and must not dial them from this machine.
	DialPod(ctx context.Context, instance string, pod netip.AddrPort) (net.Conn, error)
}

// Controller serves the Ingresses of one appliance's clusters. It is safe for concurrent use.
type Controller struct {
	options Options
	wakes   wakes
	// clusters has a *cluster for each instance that has names.
	clusters sync.Map

	mu sync.Mutex
	// limits are kept by account, so that a tenant gains nothing by creating more clusters.
	limits map[string]*limits
}

// A cluster is what is kept of one instance. Only its events change it.
type cluster struct {
	*names
	changed chan struct{}
	// stop is nil unless its reconciler runs.
	stop func()
	// wakeBytes is what its local nodes need.
	wakeBytes atomic.Int64
}

// limits are what one account may use of the shared port.
type limits struct {
	api, visitors *sharedport.Limit
	orders        *sharedport.Budget
}

// New returns a controller for the names below a domain, and for those that tenants lead there.
func New(o Options) (*Controller, error) {
	// For a cluster's own name, kubectl would only report a confusing certificate error.
	err := o.Domain.Otherwise(func(label string) bool { return !routes.IsAPILabel(label) }, http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		page(w, http.StatusNotFound, "No app has this name, or its cluster is stopped or asleep.", "`kubectl get ingress` shows the names that are served.")
	}))
	if err != nil {
		return nil, fmt.Errorf("answer for the names that no Ingress has: %w", err)
	}
	return &Controller{options: o, wakes: wakes{room: o.Room, recent: map[string]reservation{}}, limits: map[string]*limits{}}, nil
}

// InstanceChanged implements registry.Subscriber. It leaves a revoked owner's apps off the web, since their own machines may go on running them.
func (c *Controller) InstanceChanged(ctx context.Context, event registry.Event) error {
	id := event.Instance.ID
	found, _ := c.clusters.Load(id)
	known, _ := found.(*cluster)
	switch event.Kind {
	case registry.Serving, registry.Paused:
		return c.follow(ctx, event, known)
	case registry.Stopping:
		if known != nil && known.sleeps.Load() {
			known.pause()
			return nil
		}
	}
	c.forget(id, known)
	return nil
}

// follow serves a cluster that serves, and holds the names of one that a visitor may wake.
func (c *Controller) follow(ctx context.Context, event registry.Event, known *cluster) error {
	id, object := event.Instance.ID, event.Cluster
	sleeps := object.Spec.SleepWorkloads && object.IsRunning() && object.DeletionTimestamp == nil
	serves := event.Kind == registry.Serving && c.options.Nodes.Client(id) != nil
	if event.Revoked || !sleeps && !serves && (known == nil || known.stop == nil) {
		c.forget(id, known)
		return nil
	}
	if known == nil {
		known = c.newCluster(event.Entry)
		if sleeps {
			if err := known.recall(ctx, c.options.Records); err != nil {
				return err
			}
		}
		c.clusters.Store(id, known)
	}
	known.sleeps.Store(sleeps)
	known.wakeBytes.Store(object.Status.WakeBytes)
	if serves && known.stop == nil {
		c.serve(known, object.HostLabel())
	}
	return nil
}

func (c *Controller) forget(id string, known *cluster) {
	if known != nil {
		known.pause()
		known.keep(func(string) bool { return false })
		c.clusters.Delete(id)
	}
}

func (c *Controller) newCluster(entry *registry.Entry) *cluster {
	id, allowed, k := entry.Instance.ID, c.limitsOf(entry.Account), &cluster{changed: make(chan struct{}, 1)}
	k.names = &names{
		cluster: entry, domain: c.options.Domain, byHost: map[string]*name{}, held: make(chan struct{}, maxHeld),
		tenant: sharedport.Tenant{
			Connections: allowed.visitors, Orders: allowed.orders, Certificates: controlplane.CertificatesPath(id), Failed: func() { channel.Notify(k.changed) },
		},
		proxy: newProxy(func(ctx context.Context, pod netip.AddrPort) (net.Conn, error) {
			return c.options.Nodes.DialPod(ctx, id, pod)
		}, entry.Log),
		wake: func() (err error) {
			if k.asleep.Load() {
				if err = c.wakes.reserve(id, k.wakeBytes.Load()); err == nil {
					entry.Wake()
				}
			}
			return err
		},
	}
	k.asleep.Store(true)
	return k
}

// recall holds the names that the cluster had when it was last awake.
func (k *cluster) recall(ctx context.Context, records Records) error {
	hosts, err := records.Hosts(ctx, k.cluster.Instance.ID)
	for _, host := range hosts {
		_ = k.set(host.Name, nil, host.OwnCertificate) // its Ingress hears of any trouble after the wake
	}
	return err
}

// pause stops the reconciler, and leaves the names.
func (k *cluster) pause() {
	if k.stop != nil {
		k.stop()
		k.stop = nil
	}
	k.asleep.Store(true)
}

// serve starts the reconciler of a cluster whose own host names end in label.
func (c *Controller) serve(k *cluster, label string) {
	entry := k.cluster
	client := c.options.Nodes.Client(entry.Instance.ID)
	port, _ := strconv.ParseUint(c.options.Domain.Port, 10, 16) // the URL was checked
	zone := routes.Zone{Instance: label, Domain: c.options.Domain.Name, Port: int32(port)}
	s := &reconciler{
		client: client, zone: zone, names: k.names, reporter: controller.NewReporter(client, entry.Log), log: entry.Log, changed: k.changed,
		hosts: &hosts{Options: &c.options, instance: entry.Instance.ID, account: entry.Account, zone: zone}, secrets: map[routes.SecretKey]secret{},
	}
	ctx, cancel := context.WithCancel(context.Background())
	var loops sync.WaitGroup
	loops.Go(func() { s.run(ctx) })
	loops.Go(func() { s.reporter.Run(ctx) })
	k.stop = func() {
		cancel()
		loops.Wait()
	}
}

// Host implements apiproxy.SharedPort.
func (c *Controller) Host(label string) string { return c.options.Domain.Host(label) }

// Origin implements apiproxy.SharedPort.
func (c *Controller) Origin(label string) string { return c.options.Domain.Origin(label) }

// Route implements apiproxy.SharedPort.
func (c *Controller) Route(label, account string, receive func(net.Conn)) (remove func(), err error) {
	site, err := c.options.Domain.Pass(label, c.limitsOf(account).api, receive)
	if err != nil {
		return nil, err
	}
	return site.Close, nil
}

// Publish implements apiproxy.SharedPort.
func (c *Controller) Publish(label, instance, account string, handler http.Handler) (remove func(), err error) {
	allowed := c.limitsOf(account)
	tenant := sharedport.Tenant{Connections: allowed.visitors, Orders: allowed.orders, Certificates: controlplane.CertificatesPath(instance), Failed: func() {}}
	site, err := c.options.Domain.Add(label, tenant, handler)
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
