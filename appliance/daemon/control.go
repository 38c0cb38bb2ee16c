//go:build linux

package daemon

import (
	"context"
	"net"
	"net/http"
	"os"
	"time"

	"k8s.io/apiserver/pkg/authentication/authenticator"
	"k8s.io/apiserver/pkg/authorization/authorizer"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/collectors"
	"github.com/prometheus/client_golang/prometheus/promhttp"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/appliance/internal/access"
	"github.com/berth/berth/appliance/internal/admission"
	"github.com/berth/berth/appliance/internal/citokens"
	"github.com/berth/berth/appliance/internal/console"
	"github.com/berth/berth/appliance/internal/doctor"
	"github.com/berth/berth/appliance/internal/gateway"
	"github.com/berth/berth/appliance/internal/httpapi"
	"github.com/berth/berth/appliance/internal/settings"
	"github.com/berth/berth/appliance/internal/status"
	"github.com/berth/berth/components/controlapi"
	"github.com/berth/berth/components/programs"
	"github.com/berth/berth/internal/refusal"
)

// handlers serve what the control API has besides objects. They need the controllers, which need the control API, so
// they are made last and may be read only once the daemon has started.
type handlers struct {
	routes, metrics http.Handler
	// The operator's console is served on the control API's port and on the gateways, each with a rate limit of its own.
	console, gatewayConsole http.Handler
	status                  *status.Reporter
	tokens                  *citokens.Service
}

func (d *daemon) startControlAPI(ctx context.Context) error {
	own, group, err := d.stores.OpenObjects(ctx)
	if err != nil {
		return err
	}
	elsewhere := map[string]string{}
	if group != "" {
		elsewhere["clusters"] = group
	}
	d.access = &access.Access{Config: d.config.Load, Network: d.host.fabric, Control: d.host.listener.Addr().(*net.TCPAddr)}
	if err := d.access.WriteFiles(d.state(), d.host.stamp.Appliance); err != nil {
		return err
	}
	d.control, err = controlapi.Start(ctx, controlapi.Options{
		Listener: d.host.listener, StoreSocket: own, Elsewhere: elsewhere, Certificate: d.access.ServingCertificate(),
		RoutePrefix: api.RoutePrefix, Routes: d.onceStarted(&d.handlers.routes), Metrics: d.onceStarted(&d.handlers.metrics), Ready: d.ready,
		PagesPrefix: console.OperatorPath, Pages: d.onceStarted(&d.handlers.console), Tokens: startedTokens{d}, Admit: d.admission().Admit,
	})
	if err != nil {
		return err
	}
	d.services.onStop(d.control.Close)
	d.services.essential("the control API", d.control.Wait)
	return d.control.Define(ctx, api.Definitions())
}

func (d *daemon) admission() admission.Checker {
	return admission.Checker{Config: d.config.Load, Versions: d.kubernetesVersions}
}

// startedTokens knows no token until the daemon has started.
type startedTokens struct{ *daemon }

func (s startedTokens) AuthenticateToken(ctx context.Context, bearer string) (*authenticator.Response, bool, error) {
	if !s.services.started.Load() {
		return nil, false, nil
	}
	return s.handlers.tokens.AuthenticateToken(ctx, bearer)
}

func (s startedTokens) Allows(ctx context.Context, a authorizer.Attributes) (bool, error) {
	if !s.services.started.Load() {
		return false, nil
	}
	return s.handlers.tokens.Allows(ctx, a)
}

func notStarted() error {
	return refusal.New(http.StatusServiceUnavailable, "the daemon is starting or stopping")
}

// onceStarted refuses requests until the daemon has started, and then passes them to one of d.handlers.
func (d *daemon) onceStarted(handler *http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if !d.services.started.Load() {
			httpapi.WriteError(w, notStarted())
			return
		}
		(*handler).ServeHTTP(w, r)
	})
}

func (d *daemon) ready(ctx context.Context) error {
	if !d.services.started.Load() {
		return notStarted()
	}
	return d.handlers.status.Ready(ctx)
}

func (d *daemon) newHandlers(applier *settings.Applier, startedAt time.Time) handlers {
	c, records, handles := &d.controllers, d.stores.Records, gateway.NewHandles(d.controllers.gateways)
	reporter := d.newReporter(startedAt, handles)
	backups := httpapi.BackupRoutes{Objects: c.objects, Backups: c.clusters.backups, Appliance: c.clusters.whole, Orphans: c.clusters.orphans, Log: d.Log}
	clusters := httpapi.ClusterRoutes{
		Objects: c.objects, Placement: c.clusters.placement, Lifecycle: c.clusters.controller, Logs: c.clusters.logs, Nodes: c.nodes.Tokens, Images: c.nodes.Images,
		Volumes: c.keptVolumes(),
	}
	market := httpapi.MarketRoutes{
		Objects: c.objects, Vouches: c.market.trust, Inspector: c.market.inspector, Guests: c.market.guests, Secrets: c.market.contracts, DialSSH: c.guests.DialSSH,
	}
	tokens := &citokens.Service{Records: records, Objects: c.objects, Credentials: c.clusters.credentials, CA: string(d.access.CA.CertPEM())}
	routes := httpapi.New(clusters, market, backups,
		httpapi.CreateRoutes{
			Objects: c.objects, Placement: c.clusters.placement, Admission: d.admission(), Tokens: tokens, Clones: c.clusters.backups, Vault: d.stores.Vault,
		},
		httpapi.ApplianceRoutes{
			Status: reporter, Access: d.access, Config: applier, Link: d.links, Versions: d.kubernetesVersions,
			InstallKubernetes: func(ctx context.Context, version string, report programs.Progress) (string, error) {
				return d.Programs().InstallKubernetes(ctx, d.config.Load(), version, report)
			},
		},
		httpapi.InvitationRoutes{Objects: c.objects, Markets: d.markets, Vault: d.stores.Vault, Apps: &c.market},
		httpapi.CredentialRoutes{Objects: c.objects, Credentials: c.clusters.credentials, Records: records},
		httpapi.GatewayRoutes{
			Objects: c.objects, Gateways: openGateways{c.gateways}, Direct: tokens, Access: d.access,
			NewConsoleLink: func(ctx context.Context, origin string) (api.ConsoleLink, error) {
				return console.NewLink(ctx, records, origin)
			},
		})
	data := httpapi.ConsoleRoutes{
		Objects: c.objects, Status: reporter, Load: &d.host.load, DaemonLog: &d.logTail, HandleOf: handles.Of, Clusters: clusters, Market: market, Backups: backups,
	}
	return handlers{
		routes: routes, metrics: d.newMetrics(), status: reporter, tokens: tokens,
		console: console.Operator(records, data.Handler()), gatewayConsole: console.Operator(records, data.Handler()),
	}
}

func (d *daemon) newReporter(startedAt time.Time, handles *gateway.Handles) *status.Reporter {
	c, h, checks := &d.controllers, &d.host, doctor.Doctor{Programs: d.Programs()}
	host := status.Host{
		Appliance: h.stamp.Appliance, ExternalDatabase: d.config.Load().Postgres.URL != "", Doctor: checks, Fence: h.fabric, Disk: &h.disk, Clock: h.clock,
	}
	reporter := &status.Reporter{
		Fixed: api.Status{
			Version: d.Version, Appliance: h.stamp.Appliance, PID: os.Getpid(), StartedAt: startedAt,
			Range: h.allocation.Range.String(), Ports: h.allocation.Ports.String(),
		},
		Objects: c.objects, Cache: c.cache, Config: d.config.Load, Stores: d.stores, Spares: c.clusters.host.Meter, CheckKVM: checks.CheckKVM,
		Checkers: []status.Checker{host, d.links},
		Alerters: []status.Alerter{host, c.clusters.orphans, d.stores, d.links.Fronts, c.market.guests, c.market.streams, c.clusters.schedules.Whole},
		Backups:  c.clusters.schedules.Summary, HandleOf: handles.Of,
	}
	if c.group != nil {
		reporter.Group = c.group
	}
	return reporter
}

func (d *daemon) newMetrics() http.Handler {
	registry := prometheus.NewRegistry()
	registry.MustRegister(
		d.controllers.clusters.host.Metrics, collectors.NewGoCollector(), collectors.NewProcessCollector(collectors.ProcessCollectorOpts{}),
		prometheus.NewGaugeFunc(prometheus.GaugeOpts{Name: "berth_postgres_connections", Help: "Connections that the clusters hold."},
			func() float64 { return float64(d.stores.Postgres.Connections()) }),
		prometheus.NewGaugeFunc(prometheus.GaugeOpts{
			Name: "berth_build_info", Help: "Always 1.", ConstLabels: prometheus.Labels{"version": d.Version, "appliance": d.host.stamp.Appliance},
		}, func() float64 { return 1 }),
	)
	return promhttp.HandlerFor(registry, promhttp.HandlerOpts{ErrorHandling: promhttp.ContinueOnError})
}

func (d *daemon) kubernetesVersions() api.KubernetesVersionList {
	return d.Programs().KubernetesVersions(d.config.Load(), d.host.clock.Now())
}
