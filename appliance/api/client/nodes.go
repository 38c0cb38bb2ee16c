package client

import (
	"context"
	"io"
	"net/http"
	"net/url"

	"github.com/berth/berth/appliance/api"
)

// NodeToken makes a claim for a machine of one's own, and returns the token by which that joins a cluster.
func (c *Client) NodeToken(ctx context.Context, cluster *api.Cluster, request api.NodeTokenRequest) (api.NodeToken, error) {
	return send[api.NodeToken](ctx, c, http.MethodPost, clusterPath(cluster)+"/node-tokens", request)
}

// LoadImage stores a tar archive of images for a cluster's nodes, and returns once those that are ready have imported it.
func (c *Client) LoadImage(ctx context.Context, cluster *api.Cluster, archive io.Reader, name string) (api.Image, error) {
	return call[api.Image](ctx, c, http.MethodPost, clusterPath(cluster)+"/images?"+url.Values{"name": {name}}.Encode(), archive)
}

// Images lists a cluster's archives.
func (c *Client) Images(ctx context.Context, cluster *api.Cluster) (api.ImageList, error) {
	return call[api.ImageList](ctx, c, http.MethodGet, clusterPath(cluster)+"/images", nil)
}

// UnloadImage removes the archives that hold an image.
func (c *Client) UnloadImage(ctx context.Context, cluster *api.Cluster, name string) error {
	return c.do(ctx, http.MethodDelete, clusterPath(cluster)+"/images?"+url.Values{"name": {name}}.Encode())
}

// DeleteVolume destroys a volume that is kept without a PersistentVolume.
func (c *Client) DeleteVolume(ctx context.Context, cluster *api.Cluster, name string) error {
	return c.do(ctx, http.MethodDelete, clusterPath(cluster)+"/volumes?"+url.Values{"name": {name}}.Encode())
}
