//go:build linux

package nodes

import (
	"context"
	"fmt"
	"reflect"
	"slices"

	"k8s.io/apimachinery/pkg/types"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/appliance/internal/controller"
	"github.com/berth/berth/appliance/internal/nodes/claimstate"
	"github.com/berth/berth/appliance/internal/nodes/inventory"
	"github.com/berth/berth/appliance/internal/records"
)

// Claims answers what the cluster controller asks about a cluster's nodes. It is safe for concurrent use.
type Claims struct {
	store       *inventory.Store
	records     Records
	instances   *Instances
	subscribers []func(types.NamespacedName)
}

// Summary returns nil until this daemon has reconciled an instance's nodes. The caller must not change the result.
func (c *Claims) Summary(instance string) *claimstate.Summary {
	return c.instances.find(instance).summary.Load()
}

// Subscribe has changed called with each cluster whose summary has changed. It must not block.
// Subscribe before the manager starts.
func (c *Claims) Subscribe(changed func(types.NamespacedName)) {
	c.subscribers = append(c.subscribers, changed)
}

func (c *Claims) publish(cluster types.NamespacedName, in *instance, summary *claimstate.Summary) {
	if reflect.DeepEqual(summary, in.summary.Swap(summary)) {
		return
	}
	for _, changed := range c.subscribers {
		changed(cluster)
	}
}

// Park has a cluster that serves give up its nodes, or get them back. It ends when the cluster stops.
func (c *Claims) Park(instance string, parked bool) {
	if a := c.instances.find(instance).attached.Load(); a != nil && a.parked.Swap(parked) != parked {
		a.enqueue()
	}
}

// LocalMemory returns what an instance's local nodes and their pods have.
func (c *Claims) LocalMemory(instance string) int64 { return c.instances.local.Usage(instance).Memory }

// Unreleased counts the nodes that a stopped or deleted cluster still has to release, and enqueues it if there are any.
// A stopped one keeps its own machines, and the rented nodes with volumes. The cluster's stored status must say TenantPathShut.
func (c *Claims) Unreleased(ctx context.Context, cluster *api.Cluster) (int, error) {
	key := client.ObjectKeyFromObject(cluster)
	claims, err := c.store.Claims(ctx, key)
	if err != nil {
		return 0, err
	}
	recorded, err := c.records.Nodes(ctx, cluster.Status.Instance)
	if err != nil {
		return 0, err
	}
	// An earlier cluster of this name may have left some.
	claims = slices.DeleteFunc(claims, func(claim *api.NodeClaim) bool {
		return claim.Live() && claim.Status.Instance != "" && claim.Status.Instance != cluster.Status.Instance
	})
	if cluster.DeletionTimestamp == nil {
		recorded = slices.DeleteFunc(recorded, func(node records.Node) bool {
			return node.TokenSum != nil || slices.ContainsFunc(claims, func(claim *api.NodeClaim) bool { return claim.Name == node.Name && claim.HoldsVolumes() })
		})
		claims = slices.DeleteFunc(claims, func(claim *api.NodeClaim) bool { return claim.Spec.OwnMachine || claim.HoldsVolumes() })
	}
	left := max(len(claims), len(recorded))
	if left > 0 {
		c.instances.Enqueue(key)
	}
	return left, nil
}

// HandOver gives a cluster's nodes to the instance that replaces its present one, and ends all changes to the present one's
// images. A guest that has not joined yet stays behind, since its bundle names the old instance. It can be repeated.
func (c *Claims) HandOver(ctx context.Context, cluster types.NamespacedName, from, to string) error {
	in := c.instances.get(from)
	in.images.Close()
	in.mu.Lock()
	defer in.mu.Unlock()
	in.handedOver = true
	if err := c.records.MoveNodes(ctx, from, to); err != nil {
		return err
	}
	moved, err := c.records.Nodes(ctx, to)
	if err != nil {
		return err
	}
	claims, err := c.store.Claims(ctx, cluster)
	if err != nil {
		return err
	}
	for _, claim := range claims {
		if claim.Status.Instance != from || !slices.ContainsFunc(moved, func(node records.Node) bool { return node.Name == claim.Name }) {
			continue
		}
		before, status := claim.DeepCopy(), &claim.Status
		status.Instance, status.Ready, status.LinkUp = to, false, false
		// The backup may lack the Node, which is created only for a claim that is Joining.
		if status.Phase == api.ClaimRunning {
			status.Phase, status.Message = api.ClaimJoining, "waiting for the restored cluster"
		}
		if err := controller.PatchStatus(ctx, c.store.Objects, claim, before); client.IgnoreNotFound(err) != nil {
			return fmt.Errorf("hand the claim %s over: %w", claim.Name, err)
		}
	}
	return nil
}

// VolumesMissing returns the volumes on a cluster's rented nodes that a backup does not have. A restore makes the cluster
// forget them, and their nodes are then released like any other. inBackup is called only if there are such volumes at all.
func (c *Claims) VolumesMissing(ctx context.Context, cluster types.NamespacedName, inBackup func() (map[string]bool, error)) (missing api.RentedVolumes, err error) {
	claims, err := c.store.Claims(ctx, cluster)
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
