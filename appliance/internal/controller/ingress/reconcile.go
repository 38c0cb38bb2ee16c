package ingress

import (
	"context"
	"net/http"
	"sync/atomic"
	"time"

	networking "k8s.io/api/networking/v1"
	"k8s.io/client-go/kubernetes"

	"github.com/berth/berth/appliance/internal/controller/ingress/routes"
	"github.com/berth/berth/appliance/internal/informer"
	sharedport "github.com/berth/berth/components/ingress"
	"github.com/berth/berth/components/kube"
	"github.com/berth/berth/internal/channel"
)

const (
	// batchDelay is how long changes are collected for one plan.
	batchDelay = 100 * time.Millisecond
	// resyncInterval is the pause between plans when nothing changes, which is how warnings are repeated.
	resyncInterval = 10 * time.Minute
)

// A reconciler serves one cluster's Ingresses. Only the goroutine of run uses its fields.
type reconciler struct {
	client   kubernetes.Interface
	domain   *sharedport.Domain
	zone     routes.Zone
	tenant   sharedport.Tenant
	proxy    *proxy
	reporter *reporter
	changed  chan struct{}

	// backends is nil while the cluster has no Ingress.
	backends *backends
	names    map[string]*name
}

type backends struct {
	classes  *informer.Cache[routes.Class]
	services *informer.Cache[routes.Service]
	slices   *informer.Cache[routes.Slice]
	stop     context.CancelFunc
}

// A name is one label on the shared port.
type name struct {
	site   *sharedport.Site
	routes atomic.Pointer[routes.Site]
	// end ends its requests, since a WebSocket would outlast it.
	end context.CancelFunc
}

func (s *reconciler) enqueue() { channel.Notify(s.changed) }

func (s *reconciler) run(ctx context.Context) {
	defer s.proxy.transport.CloseIdleConnections()
	defer s.apply(ctx, routes.Plan{})
	ingresses := informer.Start(ctx, s.client.NetworkingV1().Ingresses(""), routes.ReduceIngress, s.enqueue)
	for resync := time.Tick(resyncInterval); ; time.Sleep(batchDelay) {
		select {
		case <-ctx.Done():
			return
		case <-s.changed:
		case <-resync:
		}
		// While a list cannot be read, the last plan stays in force.
		if facts, err := s.observe(ctx, ingresses); err == nil {
			plan := routes.Decide(s.zone, facts)
			s.apply(ctx, plan)
			s.reporter.offer(plan.Outcomes)
		}
	}
}

// observe watches classes, Services and EndpointSlices only while there is an Ingress.
func (s *reconciler) observe(ctx context.Context, ingresses *informer.Cache[*networking.Ingress]) (facts routes.Facts, err error) {
	if facts.Ingresses = ingresses.List(&err); err != nil {
		return facts, err
	}
	if len(facts.Ingresses) == 0 {
		if s.backends != nil {
			s.backends.stop()
			s.backends = nil
		}
		return facts, nil
	}
	if s.backends == nil {
		ctx, stop := context.WithCancel(ctx)
		s.backends = &backends{
			classes:  informer.Start(ctx, s.client.NetworkingV1().IngressClasses(), routes.ReduceClass(kube.IngressController), s.enqueue),
			services: informer.Start(ctx, s.client.CoreV1().Services(""), routes.ReduceService, s.enqueue),
			slices:   informer.Start(ctx, s.client.DiscoveryV1().EndpointSlices(""), routes.ReduceSlice, s.enqueue),
			stop:     stop,
		}
	}
	facts.Classes, facts.Services, facts.Slices = s.backends.classes.List(&err), s.backends.services.List(&err), s.backends.slices.List(&err)
	return facts, err
}

// apply serves a plan's names and no others, and adds to its outcomes what is wrong with them.
func (s *reconciler) apply(ctx context.Context, plan routes.Plan) {
	for label, n := range s.names {
		if plan.Sites[label] == nil {
			n.site.Close()
			n.end()
			delete(s.names, label)
		}
	}
	problems := map[string]error{}
	for label, site := range plan.Sites {
		problems[label] = s.serve(ctx, label, site)
	}
	for i := range plan.Outcomes {
		for _, label := range plan.Outcomes[i].Labels {
			if err := problems[label]; err != nil {
				plan.Outcomes[i].Warn("NoCertificate", "%s cannot be served: %.600v", s.zone.Host(label), err)
			}
		}
	}
}

func (s *reconciler) serve(ctx context.Context, label string, site *routes.Site) (err error) {
	if n := s.names[label]; n != nil {
		n.routes.Store(site)
		return n.site.Err()
	}
	ctx, end := context.WithCancel(ctx)
	n := &name{end: end}
	n.routes.Store(site)
	n.site, err = s.domain.Add(label, s.tenant, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		request, cancel := context.WithCancel(r.Context())
		defer cancel()
		defer context.AfterFunc(ctx, cancel)()
		s.proxy.serve(w, r.WithContext(request), n.routes.Load())
	}))
	if err != nil {
		end()
		return err
	}
	s.names[label] = n
	return n.site.Err()
}
