//go:build linux

package sshgateway

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"maps"
	"strings"
	"sync"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/appliance/internal/quota"
	"github.com/berth/berth/components/atproto/xrpc"
)

// The marks on a contract. None of them is published.
const (
	// ownerLabel carries the SshGateway's UID.
	ownerLabel = api.Group + "/ssh-gateway"
	// sessionNote carries a session's name. A VM without one serves one connection.
	sessionNote = api.Group + "/ssh-session"
	// keepNote marks a VM that idleness does not end.
	keepNote = api.Group + "/ssh-keep"
)

const (
	namePrefix = "ssh-"
	// maxLife bounds a connection and a VM.
	maxLife = time.Hour
	// A user waits for these.
	bidTimeout  = 2 * time.Minute
	bootTimeout = 10 * time.Minute
)

// rentals are the VMs of one SshGateway. The contracts are the record, and who uses them is known only here.
type rentals struct {
	Options
	owner types.UID

	mu   sync.Mutex
	uses map[types.NamespacedName]*use
}

type use struct {
	connections int
	idleSince   time.Time
}

// An order is what one connection asks for.
type order struct {
	wish
	did      string
	settings quota.Settings
	size     api.NodeSize
	// barred says why no new VM may be rented, or is nil.
	barred      error
	maxAccounts int64
}

func contractsOf(ctx context.Context, from client.Reader, owner types.UID) ([]api.ComputeContract, error) {
	var list api.ComputeContractList
	if err := from.List(ctx, &list, client.MatchingLabels{ownerLabel: string(owner)}); err != nil {
		return nil, fmt.Errorf("list the SSH gateway's contracts: %w", err)
	}
	return list.Items, nil
}

func ending(c *api.ComputeContract) bool {
	return c.DeletionTimestamp != nil || c.Spec.Release || c.Status.Phase.Finished() || c.Status.Phase == api.ContractReleasing
}

// take returns the VM of an order's session, or else rents one. Each VM that it returns must be given to leave.
func (r *rentals) take(ctx context.Context, o order) (*api.ComputeContract, error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	contracts, err := contractsOf(ctx, r.Objects, r.owner)
	if err != nil {
		return nil, err
	}
	others := map[string]bool{}
	for _, c := range contracts {
		switch {
		case ending(&c):
		case c.Spec.OwnerDID != o.did:
			others[c.Spec.OwnerDID] = true
		case o.session != "" && c.Annotations[sessionNote] == o.session:
			r.useOf(&c).connections++
			return &c, nil
		default:
			o.maxAccounts = int64(len(contracts)) // the account is counted already
		}
	}
	if o.barred != nil {
		return nil, xrpc.Forbidden("no VM can be rented now, because %v", o.barred)
	} else if int64(len(others)) >= o.maxAccounts {
		return nil, xrpc.Forbidden("this gateway serves %d accounts at a time: try again later", o.maxAccounts)
	}
	c := r.newContract(o)
	if err := r.rent(ctx, o.settings, c); err != nil {
		return nil, err
	}
	r.useOf(c).connections++
	return c, nil
}

func (r *rentals) newContract(o order) *api.ComputeContract {
	return &api.ComputeContract{
		ObjectMeta: metav1.ObjectMeta{
			Namespace: o.settings.Nodes.Requester.Namespace, Name: namePrefix + strings.ToLower(rand.Text()[:10]),
			Labels: map[string]string{ownerLabel: string(r.owner)}, Annotations: map[string]string{sessionNote: o.session},
		},
		Spec: api.ComputeContractSpec{
			Requester: o.settings.Nodes.Requester.Name, OwnerDID: o.did, CPUs: o.size.CPUs, Memory: mebibytes(o.size.MemoryMiB), Disk: mebibytes(o.size.DiskMiB),
			ExpiresAt: new(metav1.NewTime(time.Now().Add(maxLife))), Policy: o.settings.Options.Policy, PolicyArgs: o.settings.Options.PolicyArgs,
			BidTimeoutSec: int64(bidTimeout.Seconds()), VMReadyTimeoutSec: int64(bootTimeout.Seconds()),
		},
	}
}

// keep marks a VM that its user has reached. One who leaves sooner would never learn its session's name.
func (r *rentals) keep(ctx context.Context, c *api.ComputeContract) error {
	before := c.DeepCopy()
	metav1.SetMetaDataAnnotation(&c.ObjectMeta, keepNote, "true")
	c.Annotations[sessionNote] = cmp.Or(c.Annotations[sessionNote], strings.TrimPrefix(c.Name, namePrefix))
	return r.Objects.Patch(ctx, c, client.MergeFrom(before))
}

func mebibytes(size int64) string {
	if size == 0 {
		return ""
	}
	return fmt.Sprint(size, "M")
}

func (r *rentals) rent(ctx context.Context, given quota.Settings, c *api.ComputeContract) error {
	r.Renting.Lock()
	defer r.Renting.Unlock()
	if err := given.Admit(ctx, r.Objects, c); errors.Is(err, quota.ErrExceeded) {
		return xrpc.Forbidden("%v", err)
	} else if err != nil {
		return err
	}
	// The key is useless without its contract, which takes it along when it goes.
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), time.Minute)
	defer cancel()
	key, err := r.Keys.Prepare(ctx, client.ObjectKeyFromObject(c), api.ContractSecrets{})
	if err != nil {
		return err
	}
	c.Spec.SSHAuthorizedKeys = []string{key.Public}
	return r.Objects.Create(ctx, c)
}

// useOf counts a contract that it has not seen as idle from now on, which adopts those of an earlier run. mu must be held.
func (r *rentals) useOf(c *api.ComputeContract) *use {
	key := client.ObjectKeyFromObject(c)
	if r.uses[key] == nil {
		r.uses[key] = &use{idleSince: time.Now()}
	}
	return r.uses[key]
}

func (r *rentals) leave(c *api.ComputeContract) {
	r.mu.Lock()
	defer r.mu.Unlock()
	used := r.useOf(c)
	used.connections--
	used.idleSince = time.Now()
}

// due reports whether a VM is to be given back.
func due(c *api.ComputeContract, used use, idleTimeout time.Duration, now time.Time) bool {
	switch {
	case c.Spec.ExpiresAt != nil && !now.Before(c.Spec.ExpiresAt.Time):
		return true
	case used.connections > 0:
		return false
	case c.Annotations[sessionNote] == "" || ending(c):
		return true
	}
	return c.Annotations[keepNote] == "" && now.Sub(used.idleSince) >= idleTimeout
}

// sweep gives back the VMs that are due, and counts the accounts that hold the others.
func (r *rentals) sweep(ctx context.Context, idleTimeout time.Duration) (accounts int64, err error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	contracts, err := contractsOf(ctx, r.Cache, r.owner)
	if err != nil {
		return 0, err
	}
	holders, listed := map[string]bool{}, map[types.NamespacedName]bool{}
	for _, c := range contracts {
		listed[client.ObjectKeyFromObject(&c)] = true
		switch {
		case c.DeletionTimestamp != nil:
		case due(&c, *r.useOf(&c), idleTimeout, r.Clock.Now()):
			err = errors.Join(err, client.IgnoreNotFound(r.Objects.Delete(ctx, &c)))
		default:
			holders[c.Spec.OwnerDID] = true
		}
	}
	maps.DeleteFunc(r.uses, func(key types.NamespacedName, used *use) bool { return !listed[key] && used.connections == 0 })
	return int64(len(holders)), err
}
