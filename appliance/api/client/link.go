package client

import (
	"context"
	"net/http"

	"github.com/berth/berth/appliance/api"
)

// Link describes the daemon's link, which it opens if need be.
func (c *Client) Link(ctx context.Context) (api.Link, error) {
	return call[api.Link](ctx, c, http.MethodPost, "/link", nil)
}
