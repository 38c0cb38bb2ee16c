//go:build linux

package inventory

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"slices"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/appliance/internal/controller"
	"github.com/berth/berth/appliance/internal/jobpods"
	"github.com/berth/berth/appliance/internal/nodes/claimstate"
	"github.com/berth/berth/appliance/internal/quota"
	"github.com/berth/berth/appliance/internal/records"
	"github.com/berth/berth/components/kube"
)

// Finalizer keeps a claim until its node is released.
const Finalizer = api.Group + "/node"

// Records is the part of the appliance's database that says which machines may be in a cluster.
type Records interface {
	Nodes(ctx context.Context, instance string) ([]records.Node, error)
	Node(ctx context.Context, instance, name string) (records.Node, error)
	NextNode(ctx context.Context, instance string) (int, error)
	PutNode(ctx context.Context, node records.Node) error
	DropNode(ctx context.Context, instance, name string) error
	Denied(ctx context.Context, account string) (bool, error)
}

// Store reads and writes claims and records.
type Store struct {
	// Objects has no cache, so a reconcile always sees the claims and contracts that the last one created.
	Objects client.Client
	Cache   client.Reader
	Records Records
	Log     *slog.Logger
}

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

// NextName returns a name that no node of the instance has had.
func (st *Store) NextName(ctx context.Context, s *Snapshot) (string, error) {
	number, err := st.Records.NextNode(ctx, s.Instance)
	return claimstate.NodeName(s.Instance, number), err
}

// CreateClaim stores a new claim.
func (st *Store) CreateClaim(ctx context.Context, s *Snapshot, claim *api.NodeClaim) error {
	if err := st.Objects.Create(ctx, claim); err != nil {
		return fmt.Errorf("create the claim %s: %w", claim.Name, err)
	}
	s.Claims, s.stored[claim.Name], s.Busy = append(s.Claims, claim), new(api.NodeClaimStatus), true
	return nil
}

// SaveClaim writes a claim's status if that has changed. A node that joined or failed to join counts towards the autoscaler's backoff.
func (st *Store) SaveClaim(ctx context.Context, s *Snapshot, claim *api.NodeClaim) error {
	if s.Removed(claim) {
		return nil
	}
	status, stored := &claim.Status, s.stored[claim.Name]
	if status.Infra.Entry != "" {
		status.Infra.State = claimstate.Entry(claim)
	}
	before := claim.DeepCopy()
	before.Status = *stored
	if err := controller.PatchStatus(ctx, st.Objects, claim, before); client.IgnoreNotFound(err) != nil {
		return fmt.Errorf("save the claim %s: %w", claim.Name, err)
	}
	if status.Phase != stored.Phase || status.Phase == api.ClaimPending && status.Message != stored.Message {
		st.Log.Info("a node's claim changed", "cluster", s.Key.String(), "node", claim.Name, "phase", status.Phase, "message", status.Message)
	}
	failed := status.Phase.Ended() && !stored.Phase.Ended() && status.ReadyAt == nil && claim.DeletionTimestamp == nil && !claim.Spec.OwnMachine
	switch backoff := &s.Memory.Scaling; {
	case status.ReadyAt != nil && stored.ReadyAt == nil:
		backoff.Join()
	case failed && backoff.FailedAt != s.Now: // claims that fail together count once
		backoff.Fail(s.Now, status.Message)
	}
	s.stored[claim.Name] = status.DeepCopy()
	return nil
}

// DeleteClaim begins a claim's deletion, which its finalizer delays until the node is released.
func (st *Store) DeleteClaim(ctx context.Context, s *Snapshot, claim *api.NodeClaim) error {
	if s.Tenant != nil && s.Release != ReleaseAll && s.Reports[claim.Name].LinkUp {
		keep := func(ctx context.Context) error { return jobpods.Keep(ctx, s.Tenant.Client.CoreV1(), claim.Name) }
		// A log is not worth a machine that stays rented.
		if err := s.Tenant.Write(ctx, "keep the logs of its Jobs", keep); err != nil {
			st.Log.Warn("a node is released without all of its logs", "cluster", s.Key.String(), "node", claim.Name, "err", err)
		}
	}
	if err := st.Objects.Delete(ctx, claim.DeepCopy(), client.Preconditions{UID: &claim.UID}); client.IgnoreNotFound(err) != nil {
		return fmt.Errorf("delete the claim %s: %w", claim.Name, err)
	}
	claim.DeletionTimestamp, s.Busy = new(metav1.NewTime(s.Now)), true
	return nil
}

// RemoveClaim finishes a claim's deletion. It reads the claim again, because the other writes leave its resource version behind.
func (st *Store) RemoveClaim(ctx context.Context, s *Snapshot, claim *api.NodeClaim) error {
	current := new(api.NodeClaim)
	err := st.Objects.Get(ctx, client.ObjectKeyFromObject(claim), current)
	if err == nil && current.UID == claim.UID {
		err = controller.RemoveFinalizer(ctx, st.Objects, current, Finalizer)
	}
	if client.IgnoreNotFound(err) != nil {
		return err
	}
	delete(s.stored, claim.Name)
	return nil
}

// CreateRecord allocates a pod range to a new node, and stores its record.
func (st *Store) CreateRecord(ctx context.Context, s *Snapshot, node records.Node) error {
	taken := map[int]bool{}
	for _, other := range s.Records {
		taken[other.PodRange] = true
	}
	for taken[node.PodRange] {
		node.PodRange++
	}
	if node.PodRange >= kube.PodRanges {
		return errors.New("every pod range is taken")
	}
	node.Instance = s.Instance
	return st.SaveRecord(ctx, s, node)
}

// SaveRecord stores a node's record.
func (st *Store) SaveRecord(ctx context.Context, s *Snapshot, node records.Node) error {
	err := st.Records.PutNode(ctx, node)
	if err == nil {
		s.Records[node.Name] = node
	}
	return err
}

// DeleteRecord ends a node's right to be in an instance, which need not be the snapshot's.
func (st *Store) DeleteRecord(ctx context.Context, s *Snapshot, instance, name string) error {
	if instance == s.Instance {
		delete(s.Records, name)
		delete(s.Memory.Worked, name)
	}
	return st.Records.DropNode(ctx, instance, name)
}
