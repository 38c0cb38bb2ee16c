//go:build linux

package nodes

import (
	"cmp"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"log/slog"
	"net/http"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/types"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/appliance/internal/nodes/claimstate"
	"github.com/berth/berth/appliance/internal/nodes/inventory"
	"github.com/berth/berth/appliance/internal/nodes/wire"
	"github.com/berth/berth/appliance/internal/records"
	"github.com/berth/berth/appliance/internal/trade/workload"
	"github.com/berth/berth/components/kube"
	"github.com/berth/berth/components/link"
	"github.com/berth/berth/internal/refusal"
)

const maxTokenTTL = 24 * time.Hour

// Tokens issues the tokens by which own machines join.
type Tokens struct {
	observer *observer
	store    *inventory.Store
	hub      linkHub
}

// Issue creates a claim for someone's own machine, and returns its token.
func (t *Tokens) Issue(ctx context.Context, cluster types.NamespacedName, request api.NodeTokenRequest) (issued api.NodeToken, err error) {
	if request.TTLSeconds < 0 || request.TTLSeconds > int64(maxTokenTTL.Seconds()) {
		return issued, apierrors.NewBadRequest("a join token lasts from a second to a day")
	}
	if request.Name != "" && api.CheckName(request.Name) != nil {
		return issued, apierrors.NewBadRequest(fmt.Sprintf("%.80q is not a node's name: use 1 to 63 lowercase letters, digits and dashes", request.Name))
	}
	ticket, err := t.hub.Ticket(ctx)
	if err != nil {
		return issued, err
	}
	token := wire.NewToken(ticket)
	sum, expires := sha256.Sum256(token.Secret[:]), time.Now().Add(cmp.Or(time.Duration(request.TTLSeconds)*time.Second, time.Hour)).Truncate(time.Second)
	err = t.observer.withSnapshot(ctx, cluster, func(s *inventory.Snapshot, _ *instance) error {
		name, err := t.createClaim(ctx, s, request.Name)
		if err != nil {
			return err
		}
		issued = api.NodeToken{Node: name, Token: token.Text(), ExpiresAt: expires}
		return t.store.CreateRecord(ctx, s, records.Node{Name: name, TokenSum: sum[:], ExpiresAt: &expires})
	})
	if err == nil && issued.Token == "" {
		err = apierrors.NewServiceUnavailable(fmt.Sprintf("cluster %s is not hosted here yet: try again", cluster.Name))
	}
	return issued, err
}

// createClaim returns the claim's name, which it chooses if the given one is empty.
func (t *Tokens) createClaim(ctx context.Context, s *inventory.Snapshot, name string) (_ string, err error) {
	if s.Cluster == nil || s.Cluster.DeletionTimestamp != nil || !s.Cluster.IsRunning() || len(s.Claims) >= s.MaxClaims() {
		return "", apierrors.NewBadRequest(fmt.Sprintf("cluster %s must be running, with fewer than %d claims", s.Key.Name, s.MaxClaims()))
	}
	if name == "" {
		if name, err = t.store.NextName(ctx, s); err != nil {
			return "", err
		}
	}
	if _, taken := s.Records[name]; !taken {
		claim := s.NewClaim(name)
		claim.Spec.OwnMachine = true
		if err := t.store.CreateClaim(ctx, s, claim); !apierrors.IsAlreadyExists(err) {
			return name, err
		}
	}
	return "", apierrors.NewBadRequest(fmt.Sprintf("a cluster of this owner has a node %s already, as `berth node list` shows: choose another name", name))
}

// joins decides for the hub which link keys belong to nodes.
type joins struct {
	objects   client.Reader
	records   Records
	market    Market
	instances *Instances
	log       *slog.Logger
}

func (j *joins) Joined(ctx context.Context, key link.Key) (bool, error) {
	_, err := j.records.NodeWithKey(ctx, key[:])
	if errors.Is(err, records.ErrNoNode) {
		return false, nil
	}
	return err == nil, err
}

// Join ties a link key to a node. The same key may ask again, since an answer can be lost; no other key ever may.
func (j *joins) Join(ctx context.Context, key link.Key, join wire.Join) (wire.Place, error) {
	node, err := j.records.NodeWithKey(ctx, key[:])
	if errors.Is(err, records.ErrNoNode) {
		if node, err = j.authenticate(ctx, join); err == nil {
			err = j.bind(ctx, node, key)
		}
	}
	if refused := refusal.As(err); refused != nil {
		return wire.Place{}, refused
	} else if err != nil {
		// The caller is not known yet, and the cause may name what is behind the daemon.
		j.log.Debug("a join has to wait", "err", err)
		return wire.Place{}, errors.New("the cluster cannot take this node yet")
	}
	return wire.Place{Node: node.Name, ProviderID: claimstate.ProviderID(node.Instance, node.Name), PodRange: kube.NodeRange(node.PodRange)}, nil
}

func (j *joins) bind(ctx context.Context, node records.Node, key link.Key) error {
	if bound, err := j.records.BindNode(ctx, node, key[:]); err != nil {
		return err
	} else if !bound {
		return refusal.New(http.StatusForbidden, "another machine has joined with this token: get a new one with `berth node token`")
	}
	if cluster, ok := j.instances.Of(node.Instance); ok {
		j.instances.Enqueue(cluster)
	}
	return nil
}

// authenticate returns the node that a join token or a guest's workload token is for.
func (j *joins) authenticate(ctx context.Context, join wire.Join) (records.Node, error) {
	if join.Secret != nil {
		sum := sha256.Sum256(join.Secret)
		node, err := j.records.NodeWithToken(ctx, sum[:])
		if errors.Is(err, records.ErrNoNode) || err == nil && node.LinkKey == nil && time.Now().After(*node.ExpiresAt) {
			err = refusal.New(http.StatusForbidden, "this join token has expired or was withdrawn: get a new one with `berth node token`")
		}
		return node, err
	}
	unknown := refusal.New(http.StatusForbidden, "this workload token is not that of a guest which the cluster awaits")
	if api.CheckName(join.Cluster) != nil || api.CheckName(join.Node) != nil {
		return records.Node{}, unknown
	}
	node, err := j.records.Node(ctx, join.Cluster, join.Node)
	if errors.Is(err, records.ErrNoNode) || err == nil && node.Contract == "" {
		return node, unknown
	} else if err != nil {
		return node, err
	}
	contract := new(api.ComputeContract)
	switch err := j.objects.Get(ctx, client.ObjectKey{Namespace: node.RequesterNamespace, Name: node.Contract}, contract); {
	case err != nil:
		return node, err
	case contract.Status.Phase != api.ContractHeld || contract.Spec.Release || contract.Status.Grant.Issuer == "":
		return node, errors.New("the contract is not Held")
	}
	switch err := j.market.VerifyGuest(ctx, contract, join.WorkloadToken, claimstate.Audience(node.Instance, node.Name)); {
	case errors.Is(err, workload.ErrToken):
		return node, unknown
	case err != nil:
		// The cause is not wrapped: a refusal by the token's issuer must not reach the guest as a final one.
		return node, errors.New("verify the guest's token: " + err.Error())
	}
	return node, nil
}
