package client

import (
	"context"
	"fmt"
	"net/http"
	"net/url"

	"github.com/berth/berth/appliance/api"
)

// ConsoleLink returns a link that signs one browser in to the operator's console. With local it leads to the control
// API's port even if there is a gateway.
func (c *Client) ConsoleLink(ctx context.Context, local bool) (api.ConsoleLink, error) {
	return call[api.ConsoleLink](ctx, c, http.MethodPost, fmt.Sprintf("/console?local=%t", local), nil)
}

// CreateToken makes a token of the operator's. gateway is a name or a namespace/name, and may be "" if there is only one.
func (c *Client) CreateToken(ctx context.Context, gateway string, request api.TokenRequest) (api.Token, error) {
	return send[api.Token](ctx, c, http.MethodPost, "/tokens?gateway="+url.QueryEscape(gateway), request)
}

// Tokens lists the operator's tokens at a gateway.
func (c *Client) Tokens(ctx context.Context, gateway string) (api.TokenList, error) {
	return call[api.TokenList](ctx, c, http.MethodGet, "/tokens?gateway="+url.QueryEscape(gateway), nil)
}

// RevokeToken ends one of the operator's tokens, and the kubeconfigs of its clusters.
func (c *Client) RevokeToken(ctx context.Context, gateway, id string) error {
	return c.do(ctx, http.MethodDelete, "/tokens/"+url.PathEscape(id)+"?gateway="+url.QueryEscape(gateway))
}
