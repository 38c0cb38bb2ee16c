//go:build linux

// Package localnode gives a cluster the nodes on the host that its spec asks for. Each has a claim like an own machine's, and
// needs no token, since the daemon knows its key.
package localnode

import (
	"bytes"
	"context"
	"crypto/ed25519"
	"crypto/hkdf"
	"crypto/rand"
	"crypto/sha256"
	"errors"
	"fmt"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/appliance/internal/nodes/claimstate"
	"github.com/berth/berth/appliance/internal/nodes/inventory"
	"github.com/berth/berth/appliance/internal/nodes/local"
	"github.com/berth/berth/appliance/internal/nodes/wire"
	"github.com/berth/berth/appliance/internal/records"
	"github.com/berth/berth/components/kube"
	"github.com/berth/berth/components/link"
	"github.com/berth/berth/components/pki"
)

// Controller reconciles the local nodes of one cluster at a time.
type Controller struct {
	Store   *inventory.Store
	Records interface {
		BindNode(ctx context.Context, node records.Node, key []byte) (bool, error)
	}
}

// wanted returns how many a cluster that is awake should have now.
func wanted(s *inventory.Snapshot) int {
	if s.Release != inventory.ReleaseNone || s.Cluster.Spec.Account != "" {
		return 0
	}
	return int(s.Cluster.Spec.Nodes.Local)
}

// keyOf derives a node's link key from one that no process of the cluster has. So it is the same after a restore and on another appliance.
func keyOf(identity *kube.Identity, name string) ed25519.PrivateKey {
	seed, _ := hkdf.Key(sha256.New, pki.KeyPEM(identity.ServerCA.Key), nil, "local node "+name, ed25519.SeedSize) // it fails only for a far longer one
	return ed25519.NewKeyFromSeed(seed)
}

// Claim creates the claims and records that are missing, and deletes the claims that are too many or have ended.
func (c *Controller) Claim(ctx context.Context, s *inventory.Snapshot) (failures error) {
	if s.Cluster == nil || s.Tenant == nil {
		return nil
	}
	for _, claim := range s.Claims {
		unwanted := claim.Spec.Local > s.Cluster.Spec.Nodes.Local || claim.Status.Phase.Ended()
		if claim.Spec.Local > 0 && claim.DeletionTimestamp == nil && unwanted {
			failures = errors.Join(failures, c.Store.DeleteClaim(ctx, s, claim))
		}
	}
	for number := 1; number <= wanted(s) && !s.Parked; number++ {
		failures = errors.Join(failures, c.claim(ctx, s, number))
	}
	return failures
}

func (c *Controller) claim(ctx context.Context, s *inventory.Snapshot, number int) error {
	name := local.Name(s.Cluster.HostLabel(), number)
	if s.Claim(name) != nil {
		return nil
	}
	if _, recorded := s.Records[name]; !recorded {
		// A record with a token's sum is an own machine's. No token has this sum.
		sum := sha256.Sum256([]byte(rand.Text()))
		if err := c.Store.CreateRecord(ctx, s, records.Node{Name: name, TokenSum: sum[:]}); err != nil {
			return err
		}
	}
	record, key := s.Records[name], keyOf(s.Tenant.Identity, name).Public().(ed25519.PublicKey)
	if bound, err := c.Records.BindNode(ctx, record, key); err != nil {
		return err
	} else if !bound {
		return fmt.Errorf("another machine has joined as %s", name)
	}
	record.LinkKey = key
	s.Records[name] = record
	claim := s.NewClaim(name)
	claim.Spec.OwnMachine, claim.Spec.Local = true, int32(number)
	return c.Store.CreateClaim(ctx, s, claim)
}

// Run keeps a machine running for each live claim that is one of those wanted, and notes how their starts have gone.
func Run(s *inventory.Snapshot) {
	if s.Tenant == nil || s.Tenant.Local == nil {
		return
	}
	// A cluster without claims has no ticket, and needs none.
	ticket, closed := link.ParseTicket(s.Link.Ticket)
	var nodes []local.Node
	for number := 1; number <= wanted(s); number++ {
		name := local.Name(s.Cluster.HostLabel(), number)
		claim, record, key := s.Claim(name), s.Records[name], keyOf(s.Tenant.Identity, name)
		if claim == nil || !claim.Live() || !bytes.Equal(record.LinkKey, key.Public().(ed25519.PublicKey)) {
			continue
		}
		if closed != nil {
			return
		}
		nodes = append(nodes, local.Node{
			Number: number, Key: key, Ticket: ticket, Version: s.Cluster.Status.Version, Settings: s.Cluster.Status.Settings,
			Place: wire.Place{Node: name, ProviderID: claimstate.ProviderID(s.Cluster.HostLabel(), name), PodRange: kube.NodeRange(record.PodRange)},
		})
		describe(s, claim, s.Tenant.Local.State(number))
	}
	s.Tenant.Local.Keep(nodes)
}

func describe(s *inventory.Snapshot, claim *api.NodeClaim, state local.State) {
	switch {
	case state.Err != nil:
		s.LocalFailure = fmt.Errorf("node %s cannot run: %w", claim.Name, state.Err)
		claim.Status.Message = state.Err.Error()
	case state.Waiting:
		claim.Status.Message = "waiting until the host has the memory for another node"
	}
}
