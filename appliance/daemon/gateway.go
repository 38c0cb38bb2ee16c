//go:build linux

package daemon

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/http"
	"strings"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/manager"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/appliance/config"
	"github.com/berth/berth/appliance/internal/gateway"
	"github.com/berth/berth/appliance/internal/gateway/service"
	"github.com/berth/berth/appliance/internal/sshgateway"
	"github.com/berth/berth/components/atproto"
)

// startGateways comes after the clusters.
func (d *daemon) startGateways(mgr manager.Manager) (err error) {
	d.gateways, err = gateway.New(mgr, gateway.Host{
		Host: &service.Host{Objects: d.objects, Clusters: d.clusters, HasVersion: func(version string) bool {
			_, err := d.kubernetesSource(d.cfg.Load()).Find(version)
			return err == nil
		}},
		Records: d.records, Vault: d.vault, Grants: d.grants, Market: d.market, Endpoints: d.endpoints, Downloads: d.downloads,
		CA: d.ca, Console: d.console(), Log: d.Log,
	})
	if err != nil {
		return err
	}
	d.onStop(func() error {
		d.gateways.Close()
		return nil
	})
	ssh, err := sshgateway.New(mgr, sshgateway.Host{
		Objects: d.objects, Vault: d.vault, Market: d.market, Gateway: d.gateways.Service, Renting: d.nodes.Renting(), Log: d.Log,
		Dial: func(ctx context.Context, c *api.ComputeContract) (net.Conn, error) { return d.dialGuest(ctx, c) },
	})
	d.onStop(func() error {
		ssh.Close()
		return nil
	})
	return err
}

// followGateway gives the configured gateway and its SSH gateway their specs.
func (d *daemon) followGateway(ctx context.Context, wanted *config.Gateway, network api.MarketAccess) error {
	g := &api.Gateway{ObjectMeta: metav1.ObjectMeta{Namespace: api.OperatorNamespace, Name: "gateway"}}
	ssh := &api.SshGateway{ObjectMeta: metav1.ObjectMeta{Namespace: api.OperatorNamespace, Name: "ssh"}}
	return errors.Join(
		d.configure(ctx, "gateway", g, &g.Spec.Suspend, wanted != nil, func() { g.Spec = wanted.Spec(network) }),
		d.configure(ctx, "gateway.ssh", ssh, &ssh.Spec.Suspend, wanted != nil && wanted.SSH != nil, func() { ssh.Spec = wanted.SSH.Spec(g.Name) }))
}

// describeGateways adds a line for each gateway to a status, and an alert for one that has failed.
func (d *daemon) describeGateways(ctx context.Context, status *api.Status) {
	var gateways api.GatewayList
	var doors api.SshGatewayList
	if err := errors.Join(d.objects.List(ctx, &gateways), d.objects.List(ctx, &doors)); err != nil {
		status.Alerts = append(status.Alerts, "the gateways cannot be listed: "+err.Error())
	}
	describe := func(name string, s api.GatewayStatus) {
		line := string(s.Phase)
		for _, listener := range s.Listeners {
			line += " at " + listener.URL
		}
		status.Gateways = append(status.Gateways, strings.TrimSuffix(line+": "+s.Message, ": "))
		if s.Phase == api.GatewayFailed {
			status.Alerts = append(status.Alerts, name+": "+s.Message)
		}
	}
	for _, g := range gateways.Items {
		describe(g.Name, g.Status)
	}
	for _, ssh := range doors.Items {
		describe(ssh.Name, ssh.Status)
	}
}

// chooseGateway returns the open gateway that has a name or a namespace/name. Without one it is the only one there is.
func (d *daemon) chooseGateway(ctx context.Context, name string) (*service.Service, error) {
	var list api.GatewayList
	if err := d.objects.List(ctx, &list); err != nil {
		return nil, err
	}
	var names []string
	var found []client.ObjectKey
	for _, g := range list.Items {
		key := client.ObjectKeyFromObject(&g)
		if names = append(names, key.String()); name == "" || name == g.Name || name == key.String() {
			found = append(found, key)
		}
	}
	switch {
	case len(names) == 0:
		return nil, apierrors.NewBadRequest("there is no gateway: run `berth market up`, or configure gateway")
	case len(found) != 1:
		return nil, apierrors.NewBadRequest("choose one of these with --gateway: " + strings.Join(names, ", "))
	}
	open := d.gateways.Service(found[0])
	if open == nil {
		return nil, apierrors.NewServiceUnavailable(fmt.Sprintf("the gateway %s is not open: `berth status` says why", found[0]))
	}
	return open, nil
}

// tokenRoutes serve the operator's own tokens for CI.
func (d *daemon) tokenRoutes(mux *http.ServeMux) {
	mux.Handle("GET /tokens", onGateway(d, func(r *http.Request, s *service.Service) (api.TokenList, error) { return s.Tokens(r.Context(), "") }))
	mux.Handle("POST /tokens", onGateway(d, func(r *http.Request, s *service.Service) (api.Token, error) {
		var request api.TokenRequest
		if err := readBody(r, &request, `{"name": "ci", "ttlSeconds": 86400, "maxClusters": 2}`); err != nil {
			return api.Token{}, err
		}
		return s.CreateToken(r.Context(), "", request)
	}))
	mux.Handle("DELETE /tokens/{id}", onGateway(d, func(r *http.Request, s *service.Service) (struct{}, error) {
		return struct{}{}, s.RevokeToken(r.Context(), "", r.PathValue("id"))
	}))
}

func onGateway[T any](d *daemon, route func(*http.Request, *service.Service) (T, error)) http.Handler {
	return answer(func(r *http.Request) (result T, err error) {
		chosen, err := d.chooseGateway(r.Context(), r.URL.Query().Get("gateway"))
		if err == nil {
			result, err = route(r, chosen)
		}
		if refusal := atproto.AsRefusal(err); refusal != nil {
			err = &apierrors.StatusError{ErrStatus: metav1.Status{Code: int32(refusal.StatusCode), Message: refusal.Message}}
		}
		return result, err
	})
}
