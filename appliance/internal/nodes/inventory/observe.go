//go:build linux

package inventory

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"k8s.io/apimachinery/pkg/types"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/appliance/internal/nodes/view"
	"github.com/berth/berth/appliance/internal/quota"
	"github.com/berth/berth/appliance/internal/records"
	"github.com/berth/berth/components/kube"
)

// ClusterField selects the NodeClaims and ClusterLinks of one cluster.
const ClusterField = "spec.clusterRef.name"

// Claims lists a cluster's claims, oldest first.
func (st *Store) Claims(ctx context.Context, cluster types.NamespacedName) (claims []*api.NodeClaim, err error) {
	var list api.NodeClaimList
	if err := st.Objects.List(ctx, &list, client.InNamespace(cluster.Namespace), client.MatchingFields{ClusterField: cluster.Name}); err != nil {
		return nil, fmt.Errorf("list the claims: %w", err)
	}
	for i := range list.Items {
		claims = append(claims, &list.Items[i])
	}
	slices.SortStableFunc(claims, func(a, b *api.NodeClaim) int { return a.CreationTimestamp.Compare(b.CreationTimestamp.Time) })
	return claims, nil
}

// Contract returns nil if there is no such contract. An empty namespace means that none was requested yet.
func (st *Store) Contract(ctx context.Context, namespace, name string) (*api.ComputeContract, error) {
	if namespace == "" {
		return nil, nil
	}
	contract := new(api.ComputeContract)
	if err := st.Objects.Get(ctx, client.ObjectKey{Namespace: namespace, Name: name}, contract); err != nil {
		return nil, client.IgnoreNotFound(err)
	}
	return contract, nil
}

// Observe reads the quota, the records and the claims into a snapshot that has its cluster. It changes nothing.
// elsewhere is true if the snapshot has no cluster because another appliance runs it.
func (st *Store) Observe(ctx context.Context, s *Snapshot, elsewhere bool) (err error) {
	s.Release, s.Records, s.stored = ReleaseAll, map[string]records.Node{}, map[string]*api.NodeClaimStatus{}
	if s.Cluster != nil {
		if err := st.observeOwner(ctx, s); err != nil {
			return err
		}
	}
	claims, err := st.Claims(ctx, s.Key)
	if err != nil {
		return err
	}
	nodes, err := st.Records.Nodes(ctx, s.Instance)
	if err != nil {
		return err
	}
	for _, node := range nodes {
		s.Records[node.Name] = node
	}
	for _, claim := range claims {
		s.stored[claim.Name] = claim.Status.DeepCopy()
		switch orphan, err := st.isOrphan(ctx, s, claim, elsewhere); {
		case err != nil:
			return err
		case orphan:
			s.Orphans = append(s.Orphans, claim)
		default:
			s.Claims = append(s.Claims, claim)
		}
	}
	return nil
}

// observeOwner reads what depends on the cluster's gateway and account.
func (st *Store) observeOwner(ctx context.Context, s *Snapshot) (err error) {
	if s.Quota, err = quota.ForCluster(ctx, st.Cache, s.Cluster); err != nil {
		return err
	}
	revoked := false
	if account := s.Cluster.Spec.Account; account != "" {
		revoked, err = st.Records.Denied(ctx, account)
	}
	s.Release = ReleaseOf(s.Cluster, revoked)
	return err
}

// isOrphan reports whether a claim is kept for an instance that has lost its Cluster or has moved to another appliance.
// Only own machines and nodes with volumes are kept, and only as long as their record, which goes with the instance's data.
func (st *Store) isOrphan(ctx context.Context, s *Snapshot, claim *api.NodeClaim, elsewhere bool) (bool, error) {
	switch status := claim.Status; {
	case !claim.Live() || status.Instance == "" || status.Instance == s.Instance:
		return false, nil
	case claim.Spec.OwnMachine:
		// It can join the other appliance only after this one has released it.
		if elsewhere {
			return false, nil
		}
	case !claim.HoldsVolumes() || status.ExpiresAt == nil || s.Now.After(status.ExpiresAt.Time):
		return false, nil
	default:
		contract, err := st.Contract(ctx, status.Infra.Requester.Namespace, status.Infra.Contract)
		if contract == nil || contract.Status.Phase.Finished() {
			return false, err
		}
	}
	_, err := st.Records.Node(ctx, claim.Status.Instance, claim.Name)
	if errors.Is(err, records.ErrNoNode) {
		return false, nil
	}
	return err == nil, err
}

// SetView adds the cluster's objects to a snapshot. A Node with another pod range than its record came back with a backup,
// from an earlier machine of the same name. A pod range cannot be changed, so that Node is moved to the view's stale ones.
func (s *Snapshot) SetView(v *view.View) {
	s.View = v
	for name, node := range v.Nodes {
		if s.Joined(name) && node.PodRange != kube.NodeRange(s.Records[name].PodRange).String() {
			v.StaleNodes = append(v.StaleNodes, node)
			delete(v.Nodes, name)
		}
	}
}
