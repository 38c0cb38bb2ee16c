// Package controlapi embeds the Kubernetes server for custom resources. It has no core types: what is not an
// object is a route on the same server, behind the same authentication.
package controlapi

import (
	"cmp"
	"context"
	"crypto/x509"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/url"
	"strings"
	"time"

	"k8s.io/apiserver/pkg/admission"
	"k8s.io/apiserver/pkg/authentication/request/bearertoken"
	"k8s.io/apiserver/pkg/authentication/request/union"

	"k8s.io/apiextensions-apiserver/pkg/apiserver"
	"k8s.io/apiextensions-apiserver/pkg/cmd/server/options"
	generatedopenapi "k8s.io/apiextensions-apiserver/pkg/generated/openapi"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	certauth "k8s.io/apiserver/pkg/authentication/request/x509"
	openapinamer "k8s.io/apiserver/pkg/endpoints/openapi"
	"k8s.io/apiserver/pkg/endpoints/request"
	"k8s.io/apiserver/pkg/registry/generic"
	genericserver "k8s.io/apiserver/pkg/server"
	"k8s.io/apiserver/pkg/server/dynamiccertificates"
	"k8s.io/apiserver/pkg/server/healthz"
	"k8s.io/apiserver/pkg/util/openapi"
	"k8s.io/apiserver/pkg/util/webhook"
	"k8s.io/client-go/rest"

	"github.com/berth/berth/components/pki"
)

// Options describe the server.
type Options struct {
	Listener net.Listener
	// StoreSocket is the unix socket of the etcd API that keeps the objects.
	StoreSocket string
	// Elsewhere has the socket of another store for some resources, by their plural names.
	Elsewhere map[string]string
	// Certificate is the server's, and names localhost. Its CA also signs the clients.
	Certificate *pki.Serving
	// Routes serves every path under RoutePrefix. Its requests may last.
	RoutePrefix string
	Routes      http.Handler
	Metrics     http.Handler
	// Pages serves every path under PagesPrefix to browsers, which have no certificate. It authenticates them itself.
	PagesPrefix string
	Pages       http.Handler
	Tokens      Tokens
	// Admit may refuse an object that is created or updated.
	Admit func(context.Context, admission.Attributes) error
	// Ready is part of /readyz.
	Ready func(context.Context) error
}

// Server is a running control API.
type Server struct {
	// Loopback is the daemon's own way in, with every right.
	Loopback *rest.Config

	certificate *servingCertificate
	cancel      context.CancelFunc
	done        chan struct{}
	err         error
}

// Start serves the API until Close.
func Start(ctx context.Context, o Options) (*Server, error) {
	certificate := &servingCertificate{Serving: o.Certificate}
	cfg, err := configure(o, certificate)
	if err != nil {
		return nil, fmt.Errorf("configure the control API: %w", err)
	}
	completed := cfg.Complete()
	// Complete turns discovery off, expecting an aggregator in front.
	completed.GenericConfig.EnableDiscovery = true
	built, err := completed.New(genericserver.NewEmptyDelegate())
	if err != nil {
		return nil, fmt.Errorf("build the control API: %w", err)
	}
	server := built.GenericAPIServer
	server.Handler.NonGoRestfulMux.HandlePrefix(o.RoutePrefix+"/", o.Routes)
	server.Handler.NonGoRestfulMux.Handle(metricsPath, o.Metrics)
	server.ShutdownTimeout = 2 * time.Second

	ctx, cancel := context.WithCancel(context.WithoutCancel(ctx))
	s := &Server{Loopback: rest.CopyConfig(server.LoopbackClientConfig), certificate: certificate, cancel: cancel, done: make(chan struct{})}
	prepared := server.PrepareRun()
	go func() {
		defer close(s.done)
		s.err = prepared.RunWithContext(ctx)
	}()
	return s, nil
}

func configure(o Options, certificate *servingCertificate) (*apiserver.Config, error) {
	defaults := options.NewCustomResourceDefinitionsServerOptions(io.Discard, io.Discard)
	recommended := defaults.RecommendedOptions
	// These would all ask a kube-apiserver.
	recommended.Authentication, recommended.Authorization, recommended.CoreAPI, recommended.Admission = nil, nil, nil, nil
	recommended.Features.EnablePriorityAndFairness, recommended.Features.EnableProfiling = false, false
	recommended.Etcd.StorageConfig.Transport.ServerList = []string{"unix://" + o.StoreSocket}
	recommended.SecureServing.Listener = o.Listener
	recommended.SecureServing.ServerCert.GeneratedCert = certificate
	// Without one, the library looks for a default route, and the host need not have any.
	defaults.ServerRunOptions.AdvertiseAddress = net.IPv4(127, 0, 0, 1)
	defaults.ServerRunOptions.ShutdownWatchTerminationGracePeriod = time.Second
	if err := defaults.Complete(); err != nil {
		return nil, err
	}

	cfg := genericserver.NewRecommendedConfig(apiserver.Codecs)
	err := errors.Join(
		defaults.ServerRunOptions.ApplyTo(&cfg.Config),
		recommended.ApplyTo(cfg),
		defaults.APIEnablement.ApplyTo(&cfg.Config, apiserver.DefaultAPIResourceConfigSource(), apiserver.Scheme))
	if err != nil {
		return nil, err
	}
	if cfg.SecureServing.ClientCA, err = dynamiccertificates.NewStaticCAContent("control-ca", o.Certificate.CA.CertPEM()); err != nil {
		return nil, err
	}
	// The library's own certificate for this is never renewed.
	cfg.LoopbackClientConfig.TLSClientConfig = rest.TLSClientConfig{CAData: o.Certificate.CA.CertPEM(), ServerName: "localhost"}
	verify := x509.VerifyOptions{Roots: o.Certificate.CA.Pool(), KeyUsages: []x509.ExtKeyUsage{x509.ExtKeyUsageClientAuth}}
	cfg.Authentication.Authenticator = union.New(certauth.New(verify, certauth.CommonNameUserConversion), bearertoken.New(o.Tokens))
	cfg.Authorization.Authorizer = newAuthorizer(o.RoutePrefix, o.Tokens)
	cfg.AdmissionControl = validator(o.Admit)
	cfg.EnableMetrics = false
	cfg.BuildHandlerChainFunc = func(objects http.Handler, c *genericserver.Config) http.Handler {
		guarded := genericserver.DefaultBuildHandlerChain(objects, c)
		return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			if o.Pages != nil && strings.HasPrefix(r.URL.Path, o.PagesPrefix) {
				o.Pages.ServeHTTP(w, r)
			} else {
				guarded.ServeHTTP(w, r)
			}
		})
	}
	isWatch := cfg.LongRunningFunc
	cfg.LongRunningFunc = func(r *http.Request, info *request.RequestInfo) bool {
		return strings.HasPrefix(r.URL.Path, o.RoutePrefix+"/") || isWatch(r, info)
	}
	cfg.AddReadyzChecks(healthz.NamedCheck("berth", func(r *http.Request) error { return o.Ready(r.Context()) }))

	definitions := openapi.GetOpenAPIDefinitionsWithoutDisabledFeatures(generatedopenapi.GetOpenAPIDefinitions)
	namer := openapinamer.NewDefinitionNamer(apiserver.Scheme)
	cfg.OpenAPIConfig = genericserver.DefaultOpenAPIConfig(definitions, namer)
	cfg.OpenAPIV3Config = genericserver.DefaultOpenAPIV3Config(definitions, namer)
	stores := storeByResource{}
	for resource, socket := range o.Elsewhere {
		etcd := *recommended.Etcd
		etcd.StorageConfig.Transport.ServerList = []string{"unix://" + socket}
		stores[resource] = options.NewCRDRESTOptionsGetter(etcd, cfg.ResourceTransformers, cfg.StorageObjectCountTracker)
	}
	stores[""] = options.NewCRDRESTOptionsGetter(*recommended.Etcd, cfg.ResourceTransformers, cfg.StorageObjectCountTracker)
	return &apiserver.Config{GenericConfig: cfg, ExtraConfig: apiserver.ExtraConfig{
		CRDRESTOptionsGetter: stores,
		ServiceResolver:      noServices{},
		AuthResolverWrapper:  func(r webhook.AuthenticationInfoResolver) webhook.AuthenticationInfoResolver { return r },
	}}, nil
}

// storeByResource has the store of all other resources under the empty name.
type storeByResource map[string]generic.RESTOptionsGetter

func (s storeByResource) GetRESTOptions(resource schema.GroupResource, example runtime.Object) (generic.RESTOptions, error) {
	return cmp.Or(s[resource.Resource], s[""]).GetRESTOptions(resource, example)
}

type noServices struct{}

func (noServices) ResolveEndpoint(string, string, int32) (*url.URL, error) {
	return nil, errors.New("the control API has no Services")
}

// Close stops the server and waits for it.
func (s *Server) Close() error {
	s.cancel()
	<-s.done
	return s.err
}

// Wait returns why the server has stopped, or nil when ctx ends first.
func (s *Server) Wait(ctx context.Context) error {
	select {
	case <-s.done:
		return s.err
	case <-ctx.Done():
		return nil
	}
}
