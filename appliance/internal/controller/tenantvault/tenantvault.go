//go:build linux

// Package tenantvault gives a cluster with spec.vault a vault of its own. That runs while the cluster serves, and no failure
// of it reaches the cluster.
package tenantvault

import (
	"context"
	"fmt"
	"net/http"
	"slices"
	"sync"
	"time"

	"k8s.io/apimachinery/pkg/api/meta"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/appliance/internal/apiproxy"
	"github.com/berth/berth/appliance/internal/controlplane/registry"
	"github.com/berth/berth/appliance/internal/externalsecrets"
	"github.com/berth/berth/appliance/internal/lifecycle"
	"github.com/berth/berth/components/openbao/server"
)

const (
	processName = "openbao"
	// startWait is how long a request waits for the reconcile that opened the API proxy to start the vault too.
	startWait     = 30 * time.Second
	pollInterval  = 25 * time.Millisecond
	removeTimeout = 10 * time.Second
)

// Runtime runs vaults. OpenBao implements it.
type Runtime interface {
	// Start starts a serving instance's vault, or adopts the one that runs.
	Start(*registry.Entry) (Server, error)
	// Remove undoes all that Start does in the instance, and keeps the vault's data.
	Remove(context.Context, *registry.Entry) error
}

// Server is a running vault with the controller of its ExternalSecrets.
type Server interface {
	apiproxy.Vault
	// State returns the id of its process, or zero, and why it does not serve, or nil.
	State() (pid int, health externalsecrets.Health, err error)
	Stop()
}

// Controller subscribes to the registry. The zero value with a Runtime is ready, and it is safe for concurrent use.
type Controller struct {
	Runtime Runtime

	mu     sync.Mutex
	vaults map[string]state
}

// state is what is known of one instance's vault. Only that instance's reconcile changes it.
type state struct {
	// wanted is spec.vault.
	wanted bool
	server Server
	// removed is true from the removal until the status has lost its condition.
	removed bool
}

type step int

const (
	nothing step = iota
	start
	remove
)

// decide is for a cluster that serves. The condition stays until a removal is done, so that a new daemon finishes that.
func decide(wanted, running, hasCondition bool) step {
	switch {
	case wanted && !running:
		return start
	case !wanted && hasCondition:
		return remove
	}
	return nothing
}

func (c *Controller) get(id string) state {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.vaults[id]
}

func (c *Controller) set(id string, s state) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.vaults == nil {
		c.vaults = map[string]state{}
	}
	c.vaults[id] = s
	if s == (state{}) {
		delete(c.vaults, id)
	}
}

// InstanceChanged implements registry.Subscriber.
func (c *Controller) InstanceChanged(ctx context.Context, event registry.Event) (err error) {
	id := event.Instance.ID
	switch event.Kind {
	case registry.Stopping:
		c.stop(id)
	case registry.Removed:
		c.set(id, state{})
	case registry.Serving:
		v, cluster := c.get(id), event.Cluster
		switch decide(cluster.Spec.Vault && !event.Revoked, v.server != nil, cluster.Condition(api.ConditionVaultReady).Type != "") {
		case start:
			if v.server, err = c.Runtime.Start(event.Entry); err != nil {
				return fmt.Errorf("start the cluster's vault: %w", err)
			}
			c.set(id, v)
		case remove:
			c.stop(id)
			ctx, cancel := context.WithTimeout(ctx, removeTimeout)
			defer cancel()
			if err := c.Runtime.Remove(ctx, event.Entry); err != nil {
				return fmt.Errorf("remove the cluster's vault: %w", err)
			}
			c.set(id, state{wanted: v.wanted, removed: true})
		}
	}
	return nil
}

func (c *Controller) stop(id string) {
	if v := c.get(id); v.server != nil {
		c.set(id, state{wanted: v.wanted})
		v.server.Stop()
	}
}

// UpdateStatus puts the vault into a cluster's status. The cluster's reconcile calls it in every phase.
func (c *Controller) UpdateStatus(cluster *api.Cluster, ownerRevoked bool) {
	status := &cluster.Status
	v := c.get(status.Instance)
	c.set(status.Instance, state{wanted: cluster.Spec.Vault, server: v.server})
	status.Members = slices.DeleteFunc(status.Members, func(member api.MemberStatus) bool { return member.Name == processName })
	if v.removed {
		meta.RemoveStatusCondition(&status.Conditions, api.ConditionVaultReady)
	}
	if !cluster.Spec.Vault || ownerRevoked || cluster.DeletionTimestamp != nil {
		return
	}
	if v.server == nil {
		lifecycle.SetCondition(cluster, api.ConditionVaultReady, false, api.ReasonVaultWaiting, "the vault runs while the cluster is Ready")
		return
	}
	pid, health, err := v.server.State()
	if pid != 0 {
		status.Members = append(status.Members, api.MemberStatus{Name: processName, PID: int32(pid)})
	}
	switch health {
	case externalsecrets.Serving:
		lifecycle.SetCondition(cluster, api.ConditionVaultReady, true, api.ReasonVaultServing, "")
	case externalsecrets.Starting:
		lifecycle.SetCondition(cluster, api.ConditionVaultReady, false, api.ReasonVaultWaiting, err.Error())
	default:
		lifecycle.SetCondition(cluster, api.ConditionVaultReady, false, api.ReasonVaultFailed, "its vault does not serve: "+err.Error())
	}
}

// Of returns what takes the requests for the vault from an instance's API proxy.
func (c *Controller) Of(id string) apiproxy.Vault { return door{c, id} }

type door struct {
	*Controller
	id string
}

func (d door) ServeVault(w http.ResponseWriter, r *http.Request, caller apiproxy.VaultCaller) {
	for began := time.Now(); ; time.Sleep(pollInterval) {
		switch v := d.get(d.id); {
		case !v.wanted:
			// A client would take a 404 for a secret that does not exist.
			server.Refuse(w, http.StatusBadRequest, "this cluster has no vault: its operator gives it one with spec.vault")
		case v.server != nil:
			v.server.ServeVault(w, r, caller)
		case r.Context().Err() != nil || time.Since(began) > startWait:
			server.Refuse(w, http.StatusServiceUnavailable, "the vault is starting: try again")
		default:
			continue
		}
		return
	}
}
