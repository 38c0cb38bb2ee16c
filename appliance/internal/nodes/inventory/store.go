//go:build linux

package inventory

import (
	"context"
	"errors"
	"fmt"
	"log/slog"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/appliance/internal/controller"
	"github.com/berth/berth/appliance/internal/nodes/claimstate"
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
