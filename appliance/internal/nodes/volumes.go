//go:build linux

package nodes

import (
	"context"
	"slices"

	"github.com/berth/berth/appliance/internal/controlplane/registry"
	"github.com/berth/berth/components/volume/store"
)

// serveVolumes lets a cluster's nodes use its volumes. Until then, and after stopVolumes, their I/O waits.
func (i *Instances) serveVolumes(cluster *registry.Entry) {
	i.volumes.Of(cluster.Instance.ID).Start(store.Access{Held: cluster.Held, Rate: int64(i.volumes.Config().Volumes.Rate), Log: cluster.Log})
}

func (i *Instances) stopVolumes(ctx context.Context, instance string) {
	i.syncVolumes(ctx, instance)
	i.volumes.Of(instance).Stop()
}

func (i *Instances) syncVolumes(ctx context.Context, instance string) {
	all, _ := i.volumes.Of(instance).List() // a directory that cannot be read takes no writes either
	i.hub.SyncVolumes(ctx, instance, connectedNodes(all))
}

// SnapshotVolumes returns an instance's volumes as they are now, with what its pods have not synced if their nodes answer in time.
func (i *Instances) SnapshotVolumes(ctx context.Context, instance string) (*store.Snapshot, error) {
	i.syncVolumes(ctx, instance)
	return i.volumes.Of(instance).Store.Snapshot()
}

func connectedNodes(volumes []store.Status) (nodes []string) {
	for _, v := range volumes {
		if v.Connected && !slices.Contains(nodes, v.Node) {
			nodes = append(nodes, v.Node)
		}
	}
	return nodes
}
