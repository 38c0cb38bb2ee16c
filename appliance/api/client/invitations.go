package client

import (
	"context"
	"net/http"
	"net/url"

	"github.com/berth/berth/appliance/api"
)

// Invite returns a new invitation for a remote app of a local market, and ends its earlier one.
func (c *Client) Invite(ctx context.Context, network *api.MarketNetwork, app string) (api.Invitation, error) {
	path := "/namespaces/" + url.PathEscape(network.Namespace) + "/marketnetworks/" + url.PathEscape(network.Name) + "/invitations/" + url.PathEscape(app)
	return call[api.Invitation](ctx, c, http.MethodPost, path, nil)
}

func joinedPasswordPath(namespace, name string) string {
	return "/namespaces/" + url.PathEscape(namespace) + "/joined-passwords/" + url.PathEscape(name)
}

// SetJoinedPassword stores an invitation's password at api.JoinedPasswordRef.
func (c *Client) SetJoinedPassword(ctx context.Context, namespace, name, password string) error {
	_, err := send[struct{}](ctx, c, http.MethodPut, joinedPasswordPath(namespace, name), api.JoinedPassword{Password: password})
	return err
}

// DeleteJoinedPassword deletes what SetJoinedPassword stored, if that is there.
func (c *Client) DeleteJoinedPassword(ctx context.Context, namespace, name string) error {
	return c.do(ctx, http.MethodDelete, joinedPasswordPath(namespace, name))
}
