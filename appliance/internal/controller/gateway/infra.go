//go:build linux

package gateway

import (
	"context"
	"fmt"
	"log/slog"
	"reflect"
	"slices"
	"strings"
	"sync"
	"time"

	"k8s.io/apimachinery/pkg/types"
	"sigs.k8s.io/controller-runtime/pkg/builder"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/controller"
	"sigs.k8s.io/controller-runtime/pkg/handler"
	"sigs.k8s.io/controller-runtime/pkg/manager"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/appliance/internal/gateway/accounts"
	"github.com/berth/berth/appliance/internal/nodes/claimstate"
	"github.com/berth/berth/components/atproto"
)

const (
	publishTimeout = 30 * time.Second
	// republishInterval is how long it takes to overwrite a record that someone else has edited.
	republishInterval = 10 * time.Minute
	maxEntries        = 64
)

// infra is a computer.socialweb.infra record. It is public, so it has names and phases alone.
type infra struct {
	Description string       `json:"description"`
	Contracts   []infraEntry `json:"contracts"`
	Status      infraStatus  `json:"status"`
	CreatedAt   string       `json:"createdAt"`
}

type infraEntry struct {
	Name   string `json:"name"`
	State  string `json:"state"`
	VMName string `json:"vmName"`
}

type infraStatus struct {
	Phase     string             `json:"phase"`
	Contracts []infraEntryStatus `json:"contracts"`
	EndedAt   string             `json:"endedAt,omitempty"`
	EndReason string             `json:"endReason,omitempty"`
}

type infraEntryStatus struct {
	Name   string `json:"name"`
	Phase  string `json:"phase"`
	Winner string `json:"winner,omitempty"`
}

func describeInfra(c *api.Cluster, claims []api.NodeClaim) infra {
	record := infra{
		Description: "The nodes of the Kubernetes cluster " + c.Name, CreatedAt: atproto.Timestamp(c.CreationTimestamp.Time),
		Contracts: []infraEntry{}, Status: infraStatus{Phase: "deployed", Contracts: []infraEntryStatus{}},
	}
	if c.DeletionTimestamp != nil {
		record.Status.Phase, record.Status.EndedAt, record.Status.EndReason = "ended", atproto.Timestamp(c.DeletionTimestamp.Time), "deleted"
		return record
	}
	slices.SortFunc(claims, func(a, b api.NodeClaim) int { return strings.Compare(a.Name, b.Name) })
	for _, claim := range claims {
		entry := claim.Status.Infra
		if claim.Spec.ClusterRef.Name != c.Name || entry.State == "" || claim.Spec.OwnMachine || len(record.Contracts) == maxEntries {
			continue
		}
		phase := entryPhase(&claim)
		if phase == "staged" || phase == "requesting" {
			record.Status.Phase = "deploying"
		}
		record.Contracts = append(record.Contracts, infraEntry{Name: entry.Entry, State: strings.ToLower(string(entry.State)), VMName: claim.Name})
		record.Status.Contracts = append(record.Status.Contracts, infraEntryStatus{Name: entry.Entry, Phase: phase, Winner: claim.Status.Contract.Winner})
	}
	return record
}

func entryPhase(claim *api.NodeClaim) string {
	switch phase := claim.Phase(); {
	case phase == api.ClaimFailed || phase == api.ClaimLost:
		return "failed"
	case phase == api.ClaimReleased:
		return "released"
	case claim.DeletionTimestamp != nil:
		return "releasing"
	case phase == api.ClaimPending:
		return "staged"
	case phase == api.ClaimRunning:
		return "deployed"
	}
	return "requesting"
}

// A publisher is a second controller. It copies the nodes of each cluster with spec.publishInfra to its owner's repo.
type publisher struct {
	cache   client.Reader
	servers Servers
	log     *slog.Logger
	// published has each cluster's last record, so that a change which leaves the record as it is asks no server.
	published sync.Map
}

type published struct {
	record infra
	at     time.Time
}

func (p *publisher) register(mgr manager.Manager) error {
	clusterOf := handler.TypedEnqueueRequestsFromMapFunc(func(_ context.Context, claim client.Object) []reconcile.Request {
		return []reconcile.Request{{NamespacedName: types.NamespacedName{Namespace: claim.GetNamespace(), Name: claim.(*api.NodeClaim).Spec.ClusterRef.Name}}}
	})
	return builder.ControllerManagedBy(mgr).Named("infra").For(&api.Cluster{}).Watches(&api.NodeClaim{}, clusterOf).
		WithOptions(controller.Options{MaxConcurrentReconciles: workers}).Complete(p)
}

func (p *publisher) Reconcile(ctx context.Context, request reconcile.Request) (reconcile.Result, error) {
	ctx, cancel := context.WithTimeout(ctx, publishTimeout)
	defer cancel()
	c := new(api.Cluster)
	_, wasPublished := p.published.Load(request.NamespacedName)
	if err := p.cache.Get(ctx, request.NamespacedName, c); err != nil || !c.Spec.PublishInfra && !wasPublished || c.Status.Instance == "" {
		p.published.Delete(request.NamespacedName)
		return reconcile.Result{}, client.IgnoreNotFound(err)
	}
	step := p.publish
	if !c.Spec.PublishInfra {
		step = p.withdraw
	}
	if err := step(ctx, request.NamespacedName, c); err != nil {
		p.log.Debug("cannot publish a cluster's nodes", "cluster", request.String(), "err", err)
		return reconcile.Result{RequeueAfter: publishTimeout}, nil
	}
	return reconcile.Result{RequeueAfter: republishInterval}, nil
}

// withdraw deletes a record that would otherwise go on showing nodes that are gone.
func (p *publisher) withdraw(ctx context.Context, key types.NamespacedName, c *api.Cluster) error {
	repo, err := p.servers.Repo(ctx, c)
	if err == nil {
		err = repo.Delete(ctx, accounts.InfraNSID, claimstate.Group(c.Namespace, c.Status.Instance))
	}
	if err == nil {
		p.published.Delete(key)
	}
	return err
}

func (p *publisher) publish(ctx context.Context, key types.NamespacedName, c *api.Cluster) error {
	var claims api.NodeClaimList
	if err := p.cache.List(ctx, &claims, client.InNamespace(c.Namespace)); err != nil {
		return fmt.Errorf("list the NodeClaims: %w", err)
	}
	record := describeInfra(c, claims.Items)
	if last, ok := p.published.Load(key); ok && reflect.DeepEqual(last.(published).record, record) && time.Since(last.(published).at) < republishInterval {
		return nil
	}
	repo, err := p.servers.Repo(ctx, c)
	if err != nil {
		return err
	}
	var stored infra
	name := claimstate.Group(c.Namespace, c.Status.Instance)
	if _, err = repo.Own(ctx, accounts.InfraNSID, name, &stored); atproto.Settled(err) && !reflect.DeepEqual(stored, record) {
		_, err = repo.Put(ctx, accounts.InfraNSID, name, record)
	}
	if err == nil {
		p.published.Store(key, published{record, time.Now()})
	}
	return err
}
