//go:build linux

package nodes

import (
	"cmp"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"net/http"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/types"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/appliance/internal/nodes/claimstate"
	"github.com/berth/berth/appliance/internal/nodes/wire"
	"github.com/berth/berth/appliance/internal/records"
	"github.com/berth/berth/appliance/internal/trade/workload"
	"github.com/berth/berth/components/kube"
	"github.com/berth/berth/components/link"
	"github.com/berth/berth/internal/refusal"
)

const maxTokenTTL = 24 * time.Hour

// Token makes a claim for someone's own machine, and returns the token by which that joins.
func (m *Manager) Token(ctx context.Context, key types.NamespacedName, request api.NodeTokenRequest) (issued api.NodeToken, err error) {
	if request.TTLSeconds < 0 || request.TTLSeconds > int64(maxTokenTTL.Seconds()) {
		return issued, apierrors.NewBadRequest("a join token lasts from a second to a day")
	}
	if request.Name != "" && api.CheckName(request.Name) != nil {
		return issued, apierrors.NewBadRequest(fmt.Sprintf("%.80q is not a node's name: use 1 to 63 lowercase letters, digits and dashes", request.Name))
	}
	node, err := m.hub.Open(ctx)
	if err != nil {
		return issued, err
	}
	token := wire.NewToken(node.Ticket())
	sum, expires := sha256.Sum256(token.Secret[:]), time.Now().Add(cmp.Or(time.Duration(request.TTLSeconds)*time.Second, time.Hour)).Truncate(time.Second)
	err = m.look(ctx, key, func(p *pass) (err error) {
		if p.cluster == nil || p.cluster.DeletionTimestamp != nil || !p.cluster.IsRunning() || len(p.claims) >= p.maxClaims() {
			return apierrors.NewBadRequest(fmt.Sprintf("cluster %s must be running, with fewer than %d claims", key.Name, p.maxClaims()))
		}
		name := request.Name
		if name == "" {
			if name, err = p.nextName(ctx); err != nil {
				return err
			}
		}
		claim := p.newClaim(name)
		claim.Spec.OwnMachine = true
		if _, taken := p.known[name]; !taken {
			err = p.add(ctx, claim)
		}
		if claim.UID == "" && (err == nil || apierrors.IsAlreadyExists(err)) {
			return apierrors.NewBadRequest(fmt.Sprintf("a cluster of this owner has a node %s already, as `berth node list` shows: choose another name", name))
		} else if err != nil {
			return err
		}
		issued = api.NodeToken{Node: name, Token: token.Text(), ExpiresAt: expires}
		_, err = p.record(ctx, records.Node{Name: name, TokenSum: sum[:], ExpiresAt: &expires})
		return err
	})
	if err == nil && issued.Token == "" {
		err = apierrors.NewServiceUnavailable(fmt.Sprintf("cluster %s is not hosted here yet: try again", key.Name))
	}
	return issued, err
}

func (p *pass) nextName(ctx context.Context) (string, error) {
	number, err := p.Records.NextNode(ctx, p.instance)
	return claimstate.NodeName(p.instance, number), err
}

func (m *Manager) Joined(ctx context.Context, key link.Key) (bool, error) {
	_, err := m.Records.NodeWithKey(ctx, key[:])
	if errors.Is(err, records.ErrNoNode) {
		return false, nil
	}
	return err == nil, err
}

// join ties a link key to a node. The same key may ask again, since an answer can be lost; no other key ever may.
func (m *Manager) Join(ctx context.Context, key link.Key, join wire.Join) (wire.Place, error) {
	node, err := m.Records.NodeWithKey(ctx, key[:])
	if errors.Is(err, records.ErrNoNode) {
		if node, err = m.admit(ctx, join); err == nil {
			err = m.bind(ctx, node, key)
		}
	}
	if refused := refusal.As(err); refused != nil {
		return wire.Place{}, refused
	} else if err != nil {
		// The caller is not known yet, and the cause may name what is behind the daemon.
		m.Log.Debug("a join has to wait", "err", err)
		return wire.Place{}, errors.New("the cluster cannot take this node yet")
	}
	return wire.Place{Node: node.Name, ProviderID: claimstate.ProviderID(node.Instance, node.Name), PodRange: kube.NodeRange(node.PodRange)}, nil
}

func refuse(message string) error { return refusal.New(http.StatusForbidden, "%s", message) }

func (m *Manager) bind(ctx context.Context, node records.Node, key link.Key) error {
	if bound, err := m.Records.BindNode(ctx, node, key[:]); err != nil {
		return err
	} else if !bound {
		return refuse("another machine has joined with this token: get a new one with `berth node token`")
	}
	if cluster, ok := m.clusterOf(node.Instance); ok {
		m.poke(cluster)
	}
	return nil
}

func (m *Manager) clusterOf(instance string) (types.NamespacedName, bool) {
	m.mu.Lock()
	defer m.mu.Unlock()
	for key, other := range m.instances {
		if other == instance {
			return key, true
		}
	}
	return types.NamespacedName{}, false
}

// admit returns the node that a join proves a right to.
func (m *Manager) admit(ctx context.Context, join wire.Join) (records.Node, error) {
	if join.Secret != nil {
		sum := sha256.Sum256(join.Secret)
		node, err := m.Records.NodeWithToken(ctx, sum[:])
		if errors.Is(err, records.ErrNoNode) || err == nil && node.LinkKey == nil && time.Now().After(*node.ExpiresAt) {
			err = refuse("this join token has expired or was withdrawn: get a new one with `berth node token`")
		}
		return node, err
	}
	unknown := refuse("this workload token is not that of a guest which the cluster awaits")
	if api.CheckName(join.Cluster) != nil || api.CheckName(join.Node) != nil {
		return records.Node{}, unknown
	}
	node, err := m.Records.Node(ctx, join.Cluster, join.Node)
	if errors.Is(err, records.ErrNoNode) || err == nil && node.Contract == "" {
		return node, unknown
	} else if err != nil {
		return node, err
	}
	contract := new(api.ComputeContract)
	switch err := m.Objects.Get(ctx, client.ObjectKey{Namespace: node.RequesterNamespace, Name: node.Contract}, contract); {
	case err != nil:
		return node, err
	case contract.Status.Phase != api.ContractHeld || contract.Spec.Release || contract.Status.Grant.Issuer == "":
		return node, errors.New("the contract is not Held")
	}
	if err = m.Market.VerifyGuest(ctx, contract, join.WorkloadToken, claimstate.Audience(node.Instance, node.Name)); errors.Is(err, workload.ErrToken) {
		err = unknown
	}
	return node, err
}
