package client

import (
	"context"
	"net/http"
	"net/url"

	"github.com/berth/berth/appliance/api"
)

// Orphans lists the clusters whose objects are gone and whose data is still kept.
func (c *Client) Orphans(ctx context.Context) (api.OrphanList, error) {
	return call[api.OrphanList](ctx, c, http.MethodGet, "/orphans", nil)
}

// RecoverOrphan makes an orphan's Cluster again, under its old name if name is empty.
func (c *Client) RecoverOrphan(ctx context.Context, instance, name string) (*api.Cluster, error) {
	return call[*api.Cluster](ctx, c, http.MethodPost, "/orphans/"+url.PathEscape(instance)+"/recover?name="+url.QueryEscape(name), nil)
}

// PurgeOrphan removes an orphan's data now.
func (c *Client) PurgeOrphan(ctx context.Context, instance string) error {
	_, err := call[struct{}](ctx, c, http.MethodDelete, "/orphans/"+url.PathEscape(instance), nil)
	return err
}
