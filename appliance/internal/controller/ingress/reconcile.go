//go:build linux

package ingress

import (
	"context"
	"log/slog"
	"slices"
	"time"

	networking "k8s.io/api/networking/v1"
	"k8s.io/client-go/kubernetes"

	"github.com/berth/berth/appliance/internal/controller"
	"github.com/berth/berth/appliance/internal/controller/ingress/routes"
	"github.com/berth/berth/appliance/internal/informer"
	"github.com/berth/berth/components/kube"
	"github.com/berth/berth/internal/channel"
)

const (
	// batchDelay is how long changes are collected for one plan.
	batchDelay = 100 * time.Millisecond
	// resyncInterval is the pause between plans when nothing changes, which is how warnings are repeated.
	resyncInterval = 10 * time.Minute
)

// A reconciler serves one cluster's Ingresses while that is awake. Only the goroutine of run uses its fields.
type reconciler struct {
	client   kubernetes.Interface
	zone     routes.Zone
	names    *names
	hosts    *hosts
	reporter *controller.Reporter
	log      *slog.Logger
	changed  chan struct{}

	// backends is nil while the cluster has no Ingress.
	backends *backends
	secrets  map[routes.SecretKey]secret
}

type backends struct {
	classes  *informer.Cache[routes.Class]
	services *informer.Cache[routes.Service]
	slices   *informer.Cache[routes.Slice]
	stop     context.CancelFunc
}

type secret struct {
	*informer.Cache[routes.Secret]
	stop context.CancelFunc
}

func (s *reconciler) enqueue() { channel.Notify(s.changed) }

func (s *reconciler) run(ctx context.Context) {
	defer s.names.proxy.closeIdle()
	ingresses := informer.Start(ctx, s.client.NetworkingV1().Ingresses(""), routes.ReduceIngress, s.enqueue)
	for again := time.After(resyncInterval); ; time.Sleep(batchDelay) {
		select {
		case <-ctx.Done():
			return
		case <-s.changed:
		case <-again:
		}
		again = time.After(s.reconcile(ctx, ingresses))
	}
}

// reconcile returns when the next is due. While a list cannot be read, the last plan stays in force.
func (s *reconciler) reconcile(ctx context.Context, ingresses *informer.Cache[*networking.Ingress]) time.Duration {
	facts, err := s.observe(ctx, ingresses)
	if err != nil {
		return hostRetry
	}
	plan := routes.Decide(s.zone, facts)
	s.apply(plan)
	s.reporter.Offer(reportsOf(s.client, plan.Outcomes))
	if err := s.hosts.record(ctx, plan); err != nil && ctx.Err() == nil {
		s.log.Warn("cannot record the names of the cluster's Ingresses; retrying", "err", err)
		return hostRetry
	}
	for _, refused := range facts.Hosts {
		if refused != nil {
			return hostRetry
		}
	}
	return resyncInterval
}

func (s *reconciler) observe(ctx context.Context, ingresses *informer.Cache[*networking.Ingress]) (facts routes.Facts, err error) {
	if facts.Ingresses = ingresses.List(&err); err != nil {
		return facts, err
	}
	if s.watchBackends(ctx, len(facts.Ingresses) > 0); s.backends != nil {
		facts.Classes, facts.Services, facts.Slices = s.backends.classes.List(&err), s.backends.services.List(&err), s.backends.slices.List(&err)
	}
	if err != nil {
		return facts, err
	}
	needs := routes.NeedsOf(s.zone, facts)
	s.watchSecrets(ctx, needs.Secrets)
	facts.Secrets = map[routes.SecretKey]routes.Secret{}
	for key, watched := range s.secrets {
		for _, data := range watched.List(&err) {
			facts.Secrets[key] = data
		}
	}
	if err == nil {
		facts.Hosts, err = s.hosts.grant(ctx, needs.Hosts)
	}
	return facts, err
}

// watchBackends watches classes, Services and EndpointSlices only while there is an Ingress.
func (s *reconciler) watchBackends(ctx context.Context, wanted bool) {
	if !wanted && s.backends != nil {
		s.backends.stop()
		s.backends = nil
	} else if wanted && s.backends == nil {
		ctx, stop := context.WithCancel(ctx)
		s.backends = &backends{
			classes:  informer.Start(ctx, s.client.NetworkingV1().IngressClasses(), routes.ReduceClass(kube.IngressController), s.enqueue),
			services: informer.Start(ctx, s.client.CoreV1().Services(""), routes.ReduceService, s.enqueue),
			slices:   informer.Start(ctx, s.client.DiscoveryV1().EndpointSlices(""), routes.ReduceSlice, s.enqueue),
			stop:     stop,
		}
	}
}

// watchSecrets watches each by itself, so that the daemon holds no other.
func (s *reconciler) watchSecrets(ctx context.Context, wanted []routes.SecretKey) {
	for key, watched := range s.secrets {
		if !slices.Contains(wanted, key) {
			watched.stop()
			delete(s.secrets, key)
		}
	}
	for _, key := range wanted {
		if _, watched := s.secrets[key]; !watched {
			ctx, stop := context.WithCancel(ctx)
			s.secrets[key] = secret{informer.Start(ctx, informer.Named(s.client.CoreV1().Secrets(key.Namespace), key.Name), routes.ReduceSecret, s.enqueue), stop}
		}
	}
}

// apply serves a plan's names and no others, and adds to its outcomes what is wrong with them.
func (s *reconciler) apply(plan routes.Plan) {
	problems := map[string]error{}
	for label, site := range plan.Sites {
		problems[s.zone.Host(label)] = s.names.set(s.zone.Host(label), site, site.Certificate != nil)
	}
	s.names.keep(func(host string) bool {
		_, planned := problems[host]
		return planned
	})
	if s.names.asleep.Load() {
		s.names.wokeAt.Store(new(time.Now()))
		s.names.asleep.Store(false)
	}
	for i := range plan.Outcomes {
		o := &plan.Outcomes[i]
		for _, label := range o.Labels {
			if err := problems[s.zone.Host(label)]; err != nil {
				o.Warn("NoCertificate", "%s cannot be served: %.600v", s.zone.Host(label), err)
			}
		}
		if !slices.ContainsFunc(o.Labels, func(label string) bool { return s.names.byHost[s.zone.Host(label)] != nil }) && len(o.Labels) > 0 {
			o.Addresses = nil
		}
	}
}
