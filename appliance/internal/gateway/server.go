//go:build linux

package gateway

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"net/http"
	"net/url"
	"strconv"
	"sync/atomic"
	"time"

	"k8s.io/apimachinery/pkg/types"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/appliance/internal/gateway/accounts"
	"github.com/berth/berth/appliance/internal/gateway/service"
	"github.com/berth/berth/appliance/internal/gateway/web"
	"github.com/berth/berth/appliance/internal/quota"
	"github.com/berth/berth/appliance/internal/tenant"
	"github.com/berth/berth/components/atproto"
	"github.com/berth/berth/components/ingress"
	"github.com/berth/berth/components/pki"
	"github.com/berth/berth/components/vault"
)

const keyVersion = 1

// A server is one gateway's origin and what serves it.
type server struct {
	spec    listenerSpec
	site    *ingress.Site
	address tenant.Token
	network *atproto.Network
	// life ends when the server is closed, and ends its streams.
	life                  context.Context
	cancel, closeListener func()

	// gateway is the object with its last valid spec. service is nil until the gateway has a DID.
	gateway atomic.Pointer[api.Gateway]
	service atomic.Pointer[service.Service]
	// operator is the last one whose DID was resolved.
	operator string
}

// A listenerSpec has the settings that cannot change while a server runs.
type listenerSpec struct {
	uid     types.UID
	profile string
	ingress api.MarketEndpoint
	network api.MarketAccess
}

func openServer(ctx context.Context, o Options, g *api.Gateway, spec listenerSpec, network *atproto.Network) (_ *server, err error) {
	s := &server{spec: spec, network: network, closeListener: func() {}}
	switch {
	case spec.profile == api.ProfileRequester:
		s.site, s.closeListener, err = listenLocally(o, g)
		s.address.CA = string(o.CA.CertPEM())
	case spec.ingress == api.MarketEndpoint{}:
		s.address.Address, s.address.CA = spec.network.Hosts[spec.network.IngressHost], spec.network.CABundle
		fallthrough
	default:
		s.site, err = o.Endpoints.Open(ctx, g.Name, api.MarketAppSpec{Endpoint: spec.ingress, Network: spec.network})
	}
	if err != nil {
		return nil, err
	}
	s.address.URL = s.site.Origin
	s.life, s.cancel = context.WithCancel(context.Background())
	return s, nil
}

func (s *server) Close() {
	s.cancel()
	s.site.Close()
	s.closeListener()
	s.network.Close()
}

// listenLocally keeps the port that the status names, if that is free.
func listenLocally(o Options, g *api.Gateway) (site *ingress.Site, closeListener func(), err error) {
	last, _ := url.Parse(g.Status.Endpoint) // the controller wrote it
	listener, err := net.Listen("tcp", "127.0.0.1:"+last.Port())
	if err != nil {
		listener, err = net.Listen("tcp", "127.0.0.1:0")
	}
	if err != nil {
		return nil, nil, err
	}
	certificate := &pki.Serving{CA: o.CA, Name: "gateway", Wanted: func() ([]string, time.Duration) { return []string{"localhost"}, 30 * 24 * time.Hour }}
	front := ingress.NewFront(listener, o.Log)
	site, err = front.Add("localhost", strconv.Itoa(listener.Addr().(*net.TCPAddr).Port), certificate.GetCertificate)
	return site, front.Close, err
}

// update applies a gateway's settings. For one that has failed, it takes the new status and keeps the last valid spec.
func (s *server) update(g *api.Gateway) {
	next := g.DeepCopy()
	next.Status.Endpoint = s.site.Origin
	if last := s.gateway.Load(); last != nil && g.Status.Phase == api.GatewayFailed {
		next.Spec = last.Spec
	}
	s.gateway.Store(next)
}

// serve mounts the routes at the first call.
func (s *server) serve(ctx context.Context, o Options, g *api.Gateway) (err error) {
	if s.service.Load() != nil {
		return nil
	}
	s.update(g)
	key := client.ObjectKeyFromObject(g)
	served := &service.Service{Shared: o.Shared, Way: s.address, Accounts: &accounts.Accounts{
		Gateway: s.gateway.Load, Network: s.network, Records: o.Records, Grants: o.Grants, Session: o.Requesters.Session,
		Granted: func(did string) {
			o.GatewayQueue.Enqueue(key)
			o.RequesterQueue.Enqueue(types.NamespacedName(quota.AccountRequester(s.gateway.Load(), did)))
		},
	}}
	mux := http.NewServeMux()
	options := web.Options{Service: served, Origin: s.site.Origin, Log: o.Log.With("gateway", key.String())}
	if s.spec.profile != api.ProfileRequester {
		if options.OAuthKey, err = oauthKey(ctx, o.Vault, g); err != nil {
			return err
		}
		options.SSH = func(ctx context.Context) string { return sshURL(ctx, o.Cache, key) }
		o.Requesters.Share(mux, s.site.Origin)
		mux.Handle("/", o.Console)
	}
	if err := web.Mount(mux, options); err != nil {
		return err
	}
	s.site.Serve(http.HandlerFunc(func(w http.ResponseWriter, request *http.Request) {
		ctx, cancel := context.WithCancel(request.Context())
		defer cancel()
		defer context.AfterFunc(s.life, cancel)()
		mux.ServeHTTP(w, request.WithContext(ctx))
	}))
	s.service.Store(served)
	return nil
}

func keyPath(g *api.Gateway) string { return fmt.Sprintf("gateways/%s/oauth-key", g.UID) }

func oauthKey(ctx context.Context, secrets vault.Vault, g *api.Gateway) ([]byte, error) {
	stored := struct {
		Version int    `json:"version"`
		Key     []byte `json:"key"`
	}{Version: keyVersion}
	text, err := secrets.Get(ctx, keyPath(g))
	if errors.Is(err, vault.ErrNotFound) {
		if stored.Key, err = atproto.NewClientKey(); err == nil {
			text, _ = json.Marshal(stored) // nothing in it can fail
			err = secrets.Create(ctx, keyPath(g), text)
		}
	}
	if err != nil {
		return nil, fmt.Errorf("load the gateway's key: %w", err)
	}
	if json.Unmarshal(text, &stored) != nil || stored.Version > keyVersion {
		return nil, fmt.Errorf("%s in the vault is damaged or has a newer format: run the Berth that wrote it", keyPath(g))
	}
	return stored.Key, nil
}

func sshURL(ctx context.Context, cache client.Reader, gateway types.NamespacedName) string {
	var list api.SshGatewayList
	_ = cache.List(ctx, &list, client.InNamespace(gateway.Namespace)) // the console then offers none
	for _, s := range list.Items {
		if s.Spec.Gateway == gateway.Name && len(s.Status.Listeners) > 0 {
			return s.Status.Listeners[0].URL
		}
	}
	return ""
}
