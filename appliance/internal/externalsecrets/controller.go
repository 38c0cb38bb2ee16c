// Package externalsecrets copies values from a cluster's vault into its Secrets, as the cluster's ExternalSecrets ask. It runs
// inside the daemon, so it needs no node.
//
// Package recipe makes the decisions. Each cluster has one loop, which keeps only the names and versions of its objects, and
// reads each whole when it reconciles it. It talks to that cluster's apiserver and vault and to nothing else.
package externalsecrets

import (
	"context"
	"errors"
	"fmt"
	"sync/atomic"
	"time"

	"golang.org/x/time/rate"
	core "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/client-go/dynamic"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/metadata"
	"k8s.io/client-go/rest"

	"github.com/berth/berth/appliance/internal/externalsecrets/recipe"
	"github.com/berth/berth/appliance/internal/informer"
	"github.com/berth/berth/internal/channel"
)

const (
	// reconcileRate and readRate are how many ExternalSecrets a cluster reconciles in a second, and how often it reads the vault.
	reconcileRate = 10
	readRate      = 100
	// batchDelay is how long changes are collected for one round, and roundSize is the most reconciles in one.
	batchDelay = 100 * time.Millisecond
	roundSize  = 10
	// stepTimeout leaves room for a webhook that does not answer.
	stepTimeout = 30 * time.Second
)

// ErrStarting is the state of a controller whose kinds are not served yet.
var ErrStarting = errors.New("the kinds of External Secrets are being installed")

func resource(name string) schema.GroupVersionResource {
	return schema.GroupVersionResource{Group: "external-secrets.io", Version: "v1", Resource: name}
}

// Health is what a vault can do now.
type Health int

// While a vault is Starting, ExternalSecrets wait. While it is Failing, their status says so.
const (
	Starting Health = iota
	Serving
	Failing
)

// Options describe one cluster's controller.
type Options struct {
	Client kubernetes.Interface
	Vault  recipe.Vault
	Health func() Health
	// Changed is called when Err has changed. It must not block.
	Changed func()
}

// Controller serves one cluster. It is safe for concurrent use.
type Controller struct {
	options Options
	objects dynamic.Interface
	headers metadata.Interface
	queued  chan struct{}
	failure atomic.Pointer[error]
	// written holds the keys that have changed since the last round, and moved is true if a cache has.
	written atomic.Uint64
	moved   atomic.Bool

	// Only Run uses these.
	limiter  *rate.Limiter
	vault    recipe.Vault
	store    storeState
	schedule schedule
	wanted   *informer.Cache[header]
	secrets  *informer.Cache[header]
}

// New returns a controller that is starting, once Run is called.
func New(options Options) (*Controller, error) {
	c := &Controller{
		options: options, queued: make(chan struct{}, 1), limiter: rate.NewLimiter(reconcileRate, 5*reconcileRate), schedule: schedule{},
		vault: pacedVault{options.Vault, rate.NewLimiter(readRate, readRate)},
	}
	c.failure.Store(&ErrStarting)
	// The client's own transport follows renewals and upgrades.
	base, ok := options.Client.CoreV1().RESTClient().(*rest.RESTClient)
	if !ok {
		return nil, errors.New("the cluster's client has no transport to share")
	}
	server := base.Get().URL()
	cfg := &rest.Config{Host: server.Scheme + "://" + server.Host, QPS: -1, WarningHandler: rest.NoWarnings{}}
	var errObjects, errHeaders error
	c.objects, errObjects = dynamic.NewForConfigAndClient(cfg, base.Client)
	c.headers, errHeaders = metadata.NewForConfigAndClient(cfg, base.Client)
	if err := errors.Join(errObjects, errHeaders); err != nil {
		return nil, fmt.Errorf("make a client for External Secrets: %w", err)
	}
	return c, nil
}

// Err is nil while ExternalSecrets are served.
func (c *Controller) Err() error { return *c.failure.Load() }

// HealthChanged says that the vault's health has changed. It never blocks.
func (c *Controller) HealthChanged() { c.enqueue() }

func (c *Controller) enqueue() { channel.Notify(c.queued) }

// Written says that a key of the vault has changed.
func (c *Controller) Written(key string) {
	c.written.Or(uint64(recipe.KeySet(key)))
	c.enqueue()
}

// Run serves the cluster until ctx ends.
func (c *Controller) Run(ctx context.Context) {
	for tick := time.Tick(time.Second); ctx.Err() == nil; time.Sleep(batchDelay) {
		err := c.round(ctx)
		if before := c.failure.Swap(&err); fmt.Sprint(*before) != fmt.Sprint(err) && ctx.Err() == nil {
			c.options.Changed()
		}
		select {
		case <-ctx.Done():
		case <-c.queued:
		case <-tick:
		}
	}
}

func (c *Controller) round(ctx context.Context) error {
	health := c.options.Health()
	if health == Serving && c.store.health != Serving {
		c.written.Store(uint64(recipe.AllKeys))
	}
	failure := c.keepStore(ctx, health)
	if c.wanted == nil {
		if failure != nil {
			return failure
		}
		c.watch(ctx)
	}
	if c.moved.Swap(false) {
		// While a list cannot be read, the last one stays in force.
		var unread error
		if wanted, secrets := c.wanted.List(&unread), c.secrets.List(&unread); unread == nil {
			c.schedule.update(wanted, secrets)
		}
	}
	c.schedule.touch(recipe.Keys(c.written.Swap(0)))
	if health == Starting {
		return failure
	}
	for i, due := range c.schedule.due(time.Now()) {
		if i == roundSize || c.limiter.Wait(ctx) != nil {
			c.enqueue()
			break
		}
		due.record(c.reconcile(ctx, due), time.Now())
	}
	return failure
}

func (c *Controller) watch(ctx context.Context) {
	moved := func() {
		c.moved.Store(true)
		c.enqueue()
	}
	c.wanted = informer.Start(ctx, c.headers.Resource(resource("externalsecrets")), func(object *metav1.PartialObjectMetadata) (header, bool) {
		return headerOf(object, editVersion(object)), object.DeletionTimestamp == nil
	}, moved)
	c.secrets = informer.Start(ctx, managed{c.headers.Resource(core.SchemeGroupVersion.WithResource("secrets"))}, func(object *metav1.PartialObjectMetadata) (header, bool) {
		return headerOf(object, object.ResourceVersion), true
	}, moved)
}

// managed is the Secrets that the controller has written.
type managed struct{ all metadata.ResourceInterface }

func (m managed) List(ctx context.Context, options metav1.ListOptions) (*metav1.PartialObjectMetadataList, error) {
	options.LabelSelector = managedLabel
	return m.all.List(ctx, options)
}

func (m managed) Watch(ctx context.Context, options metav1.ListOptions) (watch.Interface, error) {
	options.LabelSelector = managedLabel
	return m.all.Watch(ctx, options)
}

type pacedVault struct {
	vault recipe.Vault
	pace  *rate.Limiter
}

func (p pacedVault) Read(ctx context.Context, key string, version int) (data, metadata map[string]any, err error) {
	if err := p.pace.Wait(ctx); err != nil {
		return nil, nil, err
	}
	return p.vault.Read(ctx, key, version)
}

func (p pacedVault) List(ctx context.Context, folder string) ([]string, error) {
	if err := p.pace.Wait(ctx); err != nil {
		return nil, err
	}
	return p.vault.List(ctx, folder)
}
