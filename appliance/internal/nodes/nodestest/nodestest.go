//go:build linux

// Package nodestest has what the unit tests of the nodes' controllers share.
package nodestest

import (
	"crypto/sha256"
	"log/slog"
	"testing"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime/serializer"
	clienttest "k8s.io/client-go/testing"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/appliance/config"
	"github.com/berth/berth/appliance/internal/controller/controllertest"
	"github.com/berth/berth/appliance/internal/nodes/claimstate"
	"github.com/berth/berth/appliance/internal/nodes/inventory"
	"github.com/berth/berth/appliance/internal/nodes/view"
	"github.com/berth/berth/appliance/internal/records"
)

// Instance is the id of the cluster in Snapshot.
const Instance = "abc"

// NewAPI returns a fake control API that can select by inventory.ClusterField.
func NewAPI(objects ...client.Object) client.WithWatch {
	// The default tracker keeps managed fields, which takes a third of these tests' time.
	scheme := api.NewScheme()
	tracker := clienttest.NewObjectTracker(scheme, serializer.NewCodecFactory(scheme).UniversalDecoder())
	return controllertest.NewAPI().WithObjectTracker(tracker).WithObjects(objects...).
		WithIndex(new(api.NodeClaim), inventory.ClusterField, func(o client.Object) []string { return []string{o.(*api.NodeClaim).Spec.ClusterRef.Name} }).
		WithIndex(new(api.ClusterLink), inventory.ClusterField, func(o client.Object) []string { return []string{o.(*api.ClusterLink).Spec.ClusterRef.Name} }).
		Build()
}

// Full is a cluster's store that is full or not.
type Full bool

// Full implements the interface of a store.
func (f Full) Full() bool { return bool(f) }

// Requester returns the operator's requester, which is ready.
func Requester() *api.MarketRequester {
	return &api.MarketRequester{
		ObjectMeta: metav1.ObjectMeta{Namespace: api.OperatorNamespace, Name: "requester"},
		Status:     api.MarketAppStatus{Phase: api.AppReady, Endpoint: "https://requester.test"},
	}
}

// Snapshot returns the cluster web, which serves and has no node, and a store with these objects in its control API.
func Snapshot(t *testing.T, objects ...client.Object) (*inventory.Snapshot, *inventory.Store) {
	t.Helper()
	cluster, control := api.NewCluster("web", ""), NewAPI(objects...)
	cluster.Status = api.ClusterStatus{Instance: Instance, Version: "1.34.3"}
	cluster.Status.Front.Port = 6443
	s := &inventory.Snapshot{
		Key: client.ObjectKeyFromObject(cluster), Cluster: cluster, Instance: Instance, Config: config.Default().Nodes, Now: time.Now(),
		Memory: &inventory.Memory{Worked: map[string]bool{}}, Reports: map[string]inventory.Report{}, View: &view.View{Nodes: map[string]view.Node{}},
		Tenant: &inventory.Tenant{Store: Full(false), Deadline: time.Now().Add(time.Hour)},
	}
	s.Link = api.ClusterLinkStatus{Phase: api.LinkListening, Ticket: "ticket"}
	s.Memory.Timers.Begin(s.Now)
	store := &inventory.Store{Objects: control, Cache: control, Records: new(Records), Log: slog.New(slog.DiscardHandler)}
	if err := store.Observe(t.Context(), s, false); err != nil {
		t.Fatal(err)
	}
	return s, store
}

// AddNode adds a node that is ready to a snapshot, and not to its store.
func AddNode(s *inventory.Snapshot, name string, own bool) *api.NodeClaim {
	key, claim, hourAgo := sha256.Sum256([]byte(name)), s.NewClaim(name), new(metav1.NewTime(s.Now.Add(-time.Hour)))
	record := records.Node{Instance: s.Instance, Name: name, PodRange: len(s.Records), LinkKey: key[:]}
	claim.Status = api.NodeClaimStatus{Phase: api.ClaimRunning, Instance: s.Instance, Ready: true, LinkUp: true, JoinedAt: hourAgo, ReadyAt: hourAgo}
	if claim.Spec.OwnMachine = own; own {
		record.TokenSum = key[:]
	} else {
		claim.Status.Infra, claim.Status.ExpiresAt = claimstate.Place(claim, s.Instance), new(metav1.NewTime(s.Now.Add(20*time.Hour)))
		record.Contract = claim.Status.Infra.Contract
	}
	s.Claims, s.Records[name], s.Reports[name] = append(s.Claims, claim), record, inventory.Report{LinkUp: true}
	s.View.Nodes[name] = view.Node{Name: name, Cluster: s.Instance, Reported: true, Ready: true, Version: s.Cluster.Status.Version}
	return claim
}

// Elapse moves a snapshot's time on. Each state that observe asks about lasts through it.
func Elapse(s *inventory.Snapshot, span time.Duration, observe func()) {
	for end := s.Now.Add(span); s.Now.Before(end); s.Memory.Timers.Begin(s.Now) {
		observe()
		s.Now = s.Now.Add(min(30*time.Second, end.Sub(s.Now)))
	}
}
