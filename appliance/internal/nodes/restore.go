//go:build linux

package nodes

import (
	"context"
	"fmt"
	"slices"

	"k8s.io/apimachinery/pkg/types"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/appliance/internal/records"
)

// restoring reports whether a restore in place is committed, and has yet to give the cluster its new instance.
func restoring(cluster *api.Cluster) bool {
	id := cluster.Annotations[api.RestoredAnnotation]
	return id != "" && id != cluster.Status.Instance
}

// HandOver gives a cluster's nodes to the instance that replaces its present one, and ends all changes to the present one's
// images. A guest that has not joined yet stays behind, since its bundle names the old instance. It can be repeated.
func (m *Manager) HandOver(ctx context.Context, key types.NamespacedName, from, to string) error {
	f := m.fleet(from)
	f.images.Close()
	f.passing.Lock()
	defer f.passing.Unlock()
	f.handedOver = true
	if err := m.Records.MoveNodes(ctx, from, to); err != nil {
		return err
	}
	moved, err := m.Records.Nodes(ctx, to)
	if err != nil {
		return err
	}
	claims, err := m.claimsOf(ctx, key)
	if err != nil {
		return err
	}
	for _, claim := range claims {
		if claim.Status.Instance != from || !slices.ContainsFunc(moved, func(node records.Node) bool { return node.Name == claim.Name }) {
			continue
		}
		before, status := claim.DeepCopy(), &claim.Status
		status.Instance, status.Ready, status.LinkUp = to, false, false
		// The backup may lack the Node, which is made only for a claim that is Joining.
		if status.Phase == api.ClaimRunning {
			status.Phase, status.Message = api.ClaimJoining, "waiting for the restored cluster"
		}
		if err := m.Objects.Status().Patch(ctx, claim, client.MergeFrom(before)); client.IgnoreNotFound(err) != nil {
			return fmt.Errorf("hand the claim %s over: %w", claim.Name, err)
		}
	}
	return nil
}

// VolumesMissing returns the volumes on a cluster's rented nodes that a backup does not have. A restore makes the cluster
// forget them, and their nodes are then released like any other. inBackup is asked only if there are any.
func (m *Manager) VolumesMissing(ctx context.Context, key types.NamespacedName, inBackup func() (map[string]bool, error)) (missing api.RentedVolumes, err error) {
	claims, err := m.claimsOf(ctx, key)
	if err != nil || !slices.ContainsFunc(claims, (*api.NodeClaim).HoldsVolumes) {
		return missing, err
	}
	saved, err := inBackup()
	if err != nil {
		return missing, err
	}
	for _, claim := range claims {
		status, listed := &claim.Status, len(claim.Status.Volumes)
		status.Volumes = slices.DeleteFunc(status.Volumes, func(v api.NodeVolume) bool { return saved[v.Name] })
		status.VolumeCount -= int32(listed - len(status.Volumes))
		missing.Add(claim)
	}
	return missing, nil
}
