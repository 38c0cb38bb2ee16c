//go:build linux

package httpapi

import (
	"context"
	"errors"
	"net/http"
	"strings"

	"github.com/berth/berth/appliance/internal/records"

	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/internal/refusal"
)

// Tokens keeps one gateway's tokens for CI. The operator's own have the empty account.
type Tokens interface {
	Tokens(ctx context.Context, account string) (api.TokenList, error)
	CreateToken(ctx context.Context, account string, request api.TokenRequest) (api.Token, error)
	RevokeToken(ctx context.Context, account, id string) error
}

// Gateways finds the gateways that are open.
type Gateways interface {
	// Tokens returns nil unless the gateway is open.
	Tokens(client.ObjectKey) Tokens
	// TrustedOrigin returns the gateway's URL if it is open with a certificate that any browser trusts, or else nothing.
	TrustedOrigin(client.ObjectKey) string
}

// GatewayRoutes hand out the operator's tokens for CI, and links to the console.
type GatewayRoutes struct {
	Objects  client.Reader
	Gateways Gateways
	// Direct keeps the tokens that need no gateway.
	Direct interface {
		Create(ctx context.Context, origin string, request api.TokenRequest) (api.Token, error)
		List(context.Context) ([]api.Token, error)
		Revoke(ctx context.Context, id string) error
	}
	Access Access
	// NewConsoleLink returns a link that signs one browser in to the console at an origin.
	NewConsoleLink func(ctx context.Context, origin string) (api.ConsoleLink, error)
}

func (g GatewayRoutes) register(mux *http.ServeMux) {
	mux.Handle("GET /tokens", answer(g.listTokens))
	mux.Handle("POST /tokens", answer(g.createToken))
	mux.Handle("DELETE /tokens/{id}", action(g.revokeToken))
	mux.Handle("POST /console", answer(g.postConsole))
}

func (g GatewayRoutes) listTokens(r *http.Request) (list api.TokenList, err error) {
	gateway, err := g.choose(r)
	if err == nil {
		list, err = gateway.Tokens(r.Context(), "")
	}
	if err != nil && !errors.Is(err, errNoGateway) {
		return list, err
	}
	direct, err := g.Direct.List(r.Context())
	return api.TokenList{Items: append(append([]api.Token{}, list.Items...), direct...)}, err
}

func (g GatewayRoutes) createToken(r *http.Request) (api.Token, error) {
	var request api.TokenRequest
	if err := readBody(r, &request, `{"name": "ci", "ttlSeconds": 86400, "maxClusters": 2}`); err != nil {
		return api.Token{}, err
	}
	switch gateway, err := g.choose(r); {
	case request.Direct || request.LocalNodes != 0 || errors.Is(err, errNoGateway):
		return g.Direct.Create(r.Context(), g.Access.Origin(r.Host), request)
	case err != nil:
		return api.Token{}, err
	default:
		return gateway.CreateToken(r.Context(), "", request)
	}
}

func (g GatewayRoutes) revokeToken(r *http.Request) error {
	id := r.PathValue("id")
	if err := g.Direct.Revoke(r.Context(), id); !errors.Is(err, records.ErrNoToken) {
		return err
	}
	gateway, err := g.choose(r)
	if errors.Is(err, errNoGateway) {
		return notFound("there is no token %.32q: `berth token list` shows the ids", id)
	} else if err != nil {
		return err
	}
	return gateway.RevokeToken(r.Context(), "", id)
}

var errNoGateway = errors.New("there is no gateway")

// choose finds an open gateway by its name or namespace/name. The name may be empty if there is only one gateway.
func (g GatewayRoutes) choose(r *http.Request) (Tokens, error) {
	name := r.URL.Query().Get("gateway")
	var list api.GatewayList
	if err := g.Objects.List(r.Context(), &list); err != nil {
		return nil, err
	}
	var names []string
	var found []client.ObjectKey
	for _, gateway := range list.Items {
		key := client.ObjectKeyFromObject(&gateway)
		names = append(names, key.String())
		if name == "" || name == key.Name || name == key.String() {
			found = append(found, key)
		}
	}
	switch {
	case len(names) == 0 && name == "":
		return nil, errNoGateway
	case len(names) == 0:
		return nil, badRequest("there is no gateway: leave out --gateway")
	case len(found) != 1:
		return nil, badRequest("choose one of these with --gateway: %s", strings.Join(names, ", "))
	}
	tokens := g.Gateways.Tokens(found[0])
	if tokens == nil {
		return nil, refusal.New(http.StatusServiceUnavailable, "the gateway %s is not open: `berth status` says why", found[0])
	}
	return tokens, nil
}

// postConsole prefers a gateway that any browser trusts to the control API's own port.
func (g GatewayRoutes) postConsole(r *http.Request) (api.ConsoleLink, error) {
	var list api.GatewayList
	if err := g.Objects.List(r.Context(), &list); err != nil {
		return api.ConsoleLink{}, err
	}
	for _, gateway := range list.Items {
		if origin := g.Gateways.TrustedOrigin(client.ObjectKeyFromObject(&gateway)); origin != "" && r.URL.Query().Get("local") != "true" {
			return g.NewConsoleLink(r.Context(), origin)
		}
	}
	return g.NewConsoleLink(r.Context(), g.Access.Origin(r.Host))
}
