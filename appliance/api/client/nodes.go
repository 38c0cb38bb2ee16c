package client

import (
	"context"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"net/url"

	"github.com/berth/berth/appliance/api"
)

// NodeToken makes a claim for a machine of one's own, and returns the token by which that joins a cluster.
func (c *Client) NodeToken(ctx context.Context, cluster *api.Cluster, request api.NodeTokenRequest) (api.NodeToken, error) {
	body, err := json.Marshal(request)
	if err != nil {
		return api.NodeToken{}, err
	}
	return call[api.NodeToken](ctx, c, http.MethodPost, clusterPath(cluster)+"/node-tokens", body)
}

// LoadImage stores a tar archive of images for a cluster's nodes, and returns once those that are ready have imported it.
func (c *Client) LoadImage(ctx context.Context, cluster *api.Cluster, archive io.Reader) (image api.Image, err error) {
	body, err := c.stream(ctx, http.MethodPost, clusterPath(cluster)+"/images", archive)
	if err != nil {
		return image, err
	}
	defer body.Close()
	if err := json.NewDecoder(body).Decode(&image); err != nil {
		return image, fmt.Errorf("read the daemon's answer: %w", err)
	}
	return image, nil
}

// Images lists a cluster's archives.
func (c *Client) Images(ctx context.Context, cluster *api.Cluster) (api.ImageList, error) {
	return call[api.ImageList](ctx, c, http.MethodGet, clusterPath(cluster)+"/images", nil)
}

// UnloadImage removes the archives that hold an image.
func (c *Client) UnloadImage(ctx context.Context, cluster *api.Cluster, name string) error {
	_, err := call[struct{}](ctx, c, http.MethodDelete, clusterPath(cluster)+"/images?"+url.Values{"name": {name}}.Encode(), nil)
	return err
}
