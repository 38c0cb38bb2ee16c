package ingresses

import (
	"context"
	"net/http"
	"sync/atomic"
	"time"

	networking "k8s.io/api/networking/v1"

	"github.com/berth/berth/appliance/internal/informer"
	"github.com/berth/berth/appliance/internal/ingresses/routes"
	"github.com/berth/berth/components/ingress"
	"github.com/berth/berth/components/kube"
)

const (
	// gather is how long changes are collected for one plan.
	gather = 100 * time.Millisecond
	// reviewInterval is the pause between plans when nothing changes, which is how warnings are repeated.
	reviewInterval = 10 * time.Minute
)

// served is what the controller holds of one cluster. Only run uses it.
type served struct {
	Cluster
	domain   *ingress.Domain
	zone     routes.Zone
	tenant   ingress.Tenant
	proxy    *proxy
	reporter *reporter
	changed  chan struct{}

	// backends is nil while the cluster has no Ingress.
	backends *backends
	names    map[string]*name
}

type backends struct {
	classes  *informer.Mirror[routes.Class]
	services *informer.Mirror[routes.Service]
	slices   *informer.Mirror[routes.Slice]
	stop     context.CancelFunc
}

// A name is one label on the shared port.
type name struct {
	site   *ingress.Site
	routes atomic.Pointer[routes.Site]
	// end ends its requests, since a WebSocket would outlast it.
	end context.CancelFunc
}

func (s *served) poke() {
	select {
	case s.changed <- struct{}{}:
	default:
	}
}

func (s *served) run(ctx context.Context) {
	defer s.proxy.close()
	defer s.apply(ctx, routes.Plan{})
	ingresses := informer.Follow(ctx, s.Client.NetworkingV1().Ingresses(""), routes.ReduceIngress, s.poke)
	for review := time.Tick(reviewInterval); ; time.Sleep(gather) {
		select {
		case <-ctx.Done():
			return
		case <-s.changed:
		case <-review:
		}
		// While a list cannot be read, the last plan stays in force.
		if facts, err := s.facts(ctx, ingresses); err == nil {
			plan := routes.Decide(s.zone, facts)
			s.apply(ctx, plan)
			s.reporter.offer(plan.Outcomes)
		}
	}
}

// facts watches the rest only while there is an Ingress.
func (s *served) facts(ctx context.Context, ingresses *informer.Mirror[*networking.Ingress]) (facts routes.Facts, err error) {
	if facts.Ingresses = ingresses.All(&err); err != nil {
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
			classes:  informer.Follow(ctx, s.Client.NetworkingV1().IngressClasses(), routes.ReduceClass(kube.IngressController), s.poke),
			services: informer.Follow(ctx, s.Client.CoreV1().Services(""), routes.ReduceService, s.poke),
			slices:   informer.Follow(ctx, s.Client.DiscoveryV1().EndpointSlices(""), routes.ReduceSlice, s.poke),
			stop:     stop,
		}
	}
	facts.Classes, facts.Services, facts.Slices = s.backends.classes.All(&err), s.backends.services.All(&err), s.backends.slices.All(&err)
	return facts, err
}

// apply serves a plan's names and no others, and adds to its outcomes what is wrong with them.
func (s *served) apply(ctx context.Context, plan routes.Plan) {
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

func (s *served) serve(ctx context.Context, label string, site *routes.Site) (err error) {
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
