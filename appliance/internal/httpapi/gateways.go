//go:build linux

package httpapi

import (
	"context"
	"net/http"
	"strings"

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
	Access   Access
	// NewConsoleLink returns a link that signs one browser in to the console at an origin.
	NewConsoleLink func(ctx context.Context, origin string) (api.ConsoleLink, error)
}

func (g GatewayRoutes) register(mux *http.ServeMux) {
	mux.Handle("GET /tokens", answerAbout(g.choose, func(r *http.Request, t Tokens) (api.TokenList, error) { return t.Tokens(r.Context(), "") }))
	mux.Handle("POST /tokens", answerAbout(g.choose, func(r *http.Request, t Tokens) (api.Token, error) {
		var request api.TokenRequest
		if err := readBody(r, &request, `{"name": "ci", "ttlSeconds": 86400, "maxClusters": 2}`); err != nil {
			return api.Token{}, err
		}
		return t.CreateToken(r.Context(), "", request)
	}))
	mux.Handle("DELETE /tokens/{id}", answerAbout(g.choose, func(r *http.Request, t Tokens) (struct{}, error) {
		return struct{}{}, t.RevokeToken(r.Context(), "", r.PathValue("id"))
	}))
	mux.Handle("POST /console", answer(g.postConsole))
}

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
	case len(names) == 0:
		return nil, badRequest("there is no gateway: run `berth market up`, or configure gateway")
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
