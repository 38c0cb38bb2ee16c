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
	"reflect"
	"strconv"
	"sync/atomic"
	"time"

	"k8s.io/apimachinery/pkg/types"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/appliance/internal/endpoint"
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

// A door is a gateway's origin and what serves it. It is opened anew only when its frame changes.
type door struct {
	frame   frame
	site    *ingress.Site
	way     tenant.Token
	network *atproto.Network
	// life ends with the door, and ends its streams.
	life  context.Context
	close func()

	// gateway is the object as it was last in order. service is nil until the gateway has a DID.
	gateway atomic.Pointer[api.Gateway]
	service atomic.Pointer[service.Service]
	// operator is the last one whose DID was resolved.
	operator string
}

type frame struct {
	uid     types.UID
	profile string
	ingress api.MarketEndpoint
	network api.MarketAccess
}

func (r *Reconciler) door(key types.NamespacedName) *door {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.doors[key]
}

func (r *Reconciler) shut(key types.NamespacedName) {
	r.mu.Lock()
	d := r.doors[key]
	delete(r.doors, key)
	r.mu.Unlock()
	if d != nil {
		d.close()
	}
}

// follow puts a gateway's settings in force. A spec that is not in order leaves the last good one, but for its status.
func (d *door) follow(g *api.Gateway) {
	next := g.DeepCopy()
	if last := d.gateway.Load(); last != nil && g.Status.Phase == api.GatewayFailed {
		next.Spec = last.Spec
	}
	d.gateway.Store(next)
}

// open returns the gateway's door, and notes its origin in the status.
func (p *pass) open(ctx context.Context, access api.MarketAccess) (*door, error) {
	g, d := p.g, p.door(p.key)
	wanted := frame{g.UID, g.Spec.Profile, g.Spec.Ingress, access}
	if d == nil || !reflect.DeepEqual(d.frame, wanted) {
		// Settings that cannot be used leave the door that is open.
		network, err := endpoint.Dial(access)
		if err != nil {
			return nil, failure{fmt.Errorf("network: %w", err)}
		}
		p.shut(p.key)
		if d, err = p.build(ctx, wanted, network); err != nil {
			network.Close()
			return nil, err
		}
		p.mu.Lock()
		p.doors[p.key] = d
		p.mu.Unlock()
	}
	g.Status.Endpoint, g.Status.Listeners = d.site.Origin, []api.Listener{{Name: "api", URL: d.site.Origin}}
	if g.Spec.Profile != api.ProfileRequester && g.Spec.Identity == nil {
		g.Status.DID = web.DID(d.site.Origin)
	}
	return d, nil
}

func (p *pass) build(ctx context.Context, f frame, network *atproto.Network) (_ *door, err error) {
	d, release := &door{frame: f, network: network}, func() {}
	switch {
	case f.profile == api.ProfileRequester:
		d.site, release, err = p.listenLocally()
		d.way.CA = string(p.CA.CertPEM())
	case f.ingress == api.MarketEndpoint{}:
		d.way.Address, d.way.CA = f.network.Hosts[f.network.IngressHost], f.network.CABundle
		fallthrough
	default:
		d.site, err = p.Endpoints.Open(ctx, p.g.Name, api.MarketAppSpec{Endpoint: f.ingress, Network: f.network})
	}
	if err != nil {
		return nil, err
	}
	life, end := context.WithCancel(context.Background())
	d.way.URL, d.life, d.close = d.site.Origin, life, func() {
		end()
		d.site.Close()
		release()
		d.network.Close()
	}
	return d, nil
}

// listenLocally keeps the port that the status names, if that is free.
func (p *pass) listenLocally() (site *ingress.Site, release func(), err error) {
	last, _ := url.Parse(p.g.Status.Endpoint) // the gateway wrote it
	listener, err := net.Listen("tcp", "127.0.0.1:"+last.Port())
	if err != nil {
		listener, err = net.Listen("tcp", "127.0.0.1:0")
	}
	if err != nil {
		return nil, nil, err
	}
	certificate := &pki.Serving{CA: p.CA, Name: "gateway", Wanted: func() ([]string, time.Duration) { return []string{"localhost"}, 30 * 24 * time.Hour }}
	front := ingress.NewFront(listener, p.Log)
	site, err = front.Add("localhost", strconv.Itoa(listener.Addr().(*net.TCPAddr).Port), certificate.GetCertificate)
	return site, front.Close, err
}

// serve has an open door answer.
func (p *pass) serve(ctx context.Context, d *door) (err error) {
	if d.service.Load() != nil {
		return nil
	}
	d.follow(p.g)
	r, key := p.Reconciler, p.key
	served := &service.Service{Host: r.Host.Host, Way: d.way, Accounts: &accounts.Accounts{
		Gateway: d.gateway.Load, Network: d.network, Records: r.Records, Grants: r.Grants, Session: r.Market.Session,
		Granted: func(did string) {
			r.poke(d.gateway.Load())
			r.Market.Retry(types.NamespacedName(quota.AccountRequester(d.gateway.Load(), did)))
		},
	}}
	mux := http.NewServeMux()
	options := web.Options{Service: served, Origin: d.site.Origin, Log: r.Log.With("gateway", key.String())}
	if d.frame.profile != api.ProfileRequester {
		if options.OAuthKey, err = p.oauthKey(ctx); err != nil {
			return err
		}
		options.SSH = func(ctx context.Context) string { return r.sshURL(ctx, key) }
		r.Market.Share(mux, d.site.Origin)
		mux.Handle("/", r.Console)
	}
	if err := web.Mount(mux, options); err != nil {
		return err
	}
	d.site.Serve(http.HandlerFunc(func(w http.ResponseWriter, request *http.Request) {
		ctx, cancel := context.WithCancel(request.Context())
		defer cancel()
		defer context.AfterFunc(d.life, cancel)()
		mux.ServeHTTP(w, request.WithContext(ctx))
	}))
	d.service.Store(served)
	return nil
}

func keyPath(g *api.Gateway) string { return fmt.Sprintf("gateways/%s/oauth-key", g.UID) }

func (p *pass) oauthKey(ctx context.Context) ([]byte, error) {
	stored := struct {
		Version int    `json:"version"`
		Key     []byte `json:"key"`
	}{Version: keyVersion}
	text, err := p.Vault.Get(ctx, keyPath(p.g))
	if errors.Is(err, vault.ErrNotFound) {
		if stored.Key, err = atproto.NewClientKey(); err == nil {
			text, _ = json.Marshal(stored) // nothing in it can fail
			err = p.Vault.Create(ctx, keyPath(p.g), text)
		}
	}
	if err != nil {
		return nil, fmt.Errorf("load the gateway's key: %w", err)
	}
	if json.Unmarshal(text, &stored) != nil || stored.Version > keyVersion {
		return nil, fmt.Errorf("%s in the vault is damaged or has a newer format: run the Berth that wrote it", keyPath(p.g))
	}
	return stored.Key, nil
}

func (r *Reconciler) sshURL(ctx context.Context, gateway types.NamespacedName) string {
	var list api.SshGatewayList
	_ = r.Cache.List(ctx, &list, client.InNamespace(gateway.Namespace)) // the console then offers none
	for _, s := range list.Items {
		if s.Spec.Gateway == gateway.Name && len(s.Status.Listeners) > 0 {
			return s.Status.Listeners[0].URL
		}
	}
	return ""
}

// findOperator returns nil once the operator's DID has been resolved, since no vouch can be read without it.
func (d *door) findOperator(ctx context.Context, g *api.Gateway) error {
	operator := accounts.Operator(g)
	if d.operator == operator || g.Spec.Profile == api.ProfileRequester {
		return nil
	}
	if _, err := d.network.Identity(ctx, operator); err != nil {
		return fmt.Errorf("waiting for the operator's identity: %w", err)
	}
	d.operator = operator
	return nil
}
