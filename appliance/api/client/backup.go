package client

import (
	"context"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"time"

	"k8s.io/apimachinery/pkg/types"
	objects "sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/berth/berth/appliance/api"
)

// Backup opens a new backup of a cluster, which is not encrypted.
func (c *Client) Backup(ctx context.Context, cluster *api.Cluster) (io.ReadCloser, error) {
	return c.open(ctx, http.MethodGet, clusterPath(cluster)+"/backup", nil)
}

// BackupWithoutVolumes is Backup for all but the data of the cluster's volumes.
func (c *Client) BackupWithoutVolumes(ctx context.Context, cluster *api.Cluster) (io.ReadCloser, error) {
	return c.open(ctx, http.MethodGet, clusterPath(cluster)+"/backup?volumes=false", nil)
}

// BackedUp records in a cluster's status that a backup is safely stored, which only its receiver knows.
func (c *Client) BackedUp(ctx context.Context, cluster *api.Cluster, at time.Time) error {
	return c.Status().Patch(ctx, cluster, objects.RawPatch(types.MergePatchType, cluster.BackupPatch(at)))
}

// ApplianceBackup is Backup for the whole appliance.
func (c *Client) ApplianceBackup(ctx context.Context) (io.ReadCloser, error) {
	return c.open(ctx, http.MethodGet, "/backup", nil)
}

// ApplianceBackedUp is BackedUp for the whole appliance.
func (c *Client) ApplianceBackedUp(ctx context.Context) error {
	body, err := c.open(ctx, http.MethodPost, "/backup/stored", nil)
	if err != nil {
		return err
	}
	return body.Close()
}

// Restore makes a cluster from a backup that is not encrypted, or replaces the data of the one with that name.
// Unless the request allows that, it fails with api.ReasonVolumesAtRisk rather than destroy a volume's data.
func (c *Client) Restore(ctx context.Context, r api.RestoreRequest, backup io.Reader) (*api.Cluster, error) {
	query := url.Values{"name": {r.Name}, "owner": {r.Owner}, "deleteVolumes": {fmt.Sprint(r.DeleteVolumes)}, "keepKeys": {fmt.Sprint(r.KeepKeys)}}
	if r.LocalNodes != nil {
		query.Set("localNodes", fmt.Sprint(*r.LocalNodes))
	}
	return call[*api.Cluster](ctx, c, http.MethodPost, "/restores?"+query.Encode(), backup)
}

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
	return c.do(ctx, http.MethodDelete, "/orphans/"+url.PathEscape(instance))
}
