//go:build linux

package cluster

import (
	"cmp"
	"context"
	"errors"
	"net/http"
	"path/filepath"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"k8s.io/apimachinery/pkg/api/meta"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/appliance/internal/externalsecrets"
	"github.com/berth/berth/components/openbao/server"
	"github.com/berth/berth/components/programs"
)

// This file has a cluster's own vault. It runs beside the members while they serve, and no failure of it reaches them.

const (
	vaultMember = "openbao"
	// vaultHold is how long a request waits for the pass that opened the front to start the vault too.
	vaultHold = 30 * time.Second
)

func vaultKeysPath(id string) string { return "clusters/" + id + "/vault" }

func vaultDatabaseName(id string) string { return databaseName(id) + "_vault" }

// VaultLog returns the path of the log of an instance's vault, which belongs to no slot.
func (r *Reconciler) VaultLog(id string) string {
	return filepath.Join(r.Dir, id, "logs", vaultMember+".log")
}

// An ownVault is what an instance holds of its vault. The front reads the atomic fields.
type ownVault struct {
	wanted atomic.Bool
	// server, controller and cancel are set while it runs.
	server     atomic.Pointer[server.Server]
	controller *externalsecrets.Controller
	cancel     context.CancelFunc
	loops      sync.WaitGroup
}

func (p *pass) wantsVault() bool { return p.cluster.Spec.Vault && !p.denied }

// serveVault starts the vault, or adopts the one that runs, or puts away one that is no longer wanted.
func (p *pass) serveVault(ctx context.Context) {
	in, v := p.in, &p.in.vault
	client, place := p.Nodes.Instances.Client(in.id), server.Place{User: in.plane.User, Group: in.plane.Group}
	var err error
	switch {
	case client == nil:
	case p.wantsVault() && v.cancel == nil:
		err = p.startVault(place, externalsecrets.Options{Client: client})
	case !p.wantsVault() && p.cluster.Condition(api.ConditionVaultReady).Type != "":
		v.stop()
		ctx, cancel := context.WithTimeout(ctx, probeTimeout)
		defer cancel()
		// The condition stays until then, so that a new daemon finishes this.
		if err = errors.Join(place.Clear(), externalsecrets.Withdraw(ctx, client)); err == nil {
			meta.RemoveStatusCondition(&p.cluster.Status.Conditions, api.ConditionVaultReady)
		}
	}
	if err != nil {
		in.log.Error("the cluster's vault cannot be started or put away", "err", err)
	}
}

func (p *pass) startVault(place server.Place, syncing externalsecrets.Options) (err error) {
	r, in, v := p.Reconciler, p.in, &p.in.vault
	var controller *externalsecrets.Controller
	bao := server.New(server.Options{
		Place: place, Network: in.plane.Network, Hostname: "berth-" + in.id + "-vault", CA: in.identity.ServerCA, Log: in.log,
		Program: func() (string, error) { return programs.FindOpenBao(r.Config().Vault.Program) },
		Dir:     filepath.Join(r.Dir, in.id, "vault"), Sockets: filepath.Join(r.Sockets, in.id, "vault"), LogFile: r.VaultLog(in.id),
		Postgres: r.Postgres, Database: vaultDatabaseName(in.id), Keys: r.Vault, KeysPath: vaultKeysPath(in.id),
		Written: func(key string) { controller.Written(key) },
		Changed: func() {
			controller.HealthChanged()
			r.Poke(in.key)
		},
	})
	syncing.Vault, syncing.Changed = bao, func() { r.Poke(in.key) }
	syncing.Health = func() externalsecrets.Health { return healthOf(bao.State().Err) }
	if controller, err = externalsecrets.New(syncing); err != nil {
		return err
	}
	ctx, cancel := context.WithCancel(context.Background())
	v.controller, v.cancel = controller, cancel
	v.server.Store(bao)
	v.loops.Go(func() { bao.Run(ctx) })
	v.loops.Go(func() { controller.Run(ctx) })
	return nil
}

func healthOf(err error) externalsecrets.Health {
	switch {
	case err == nil:
		return externalsecrets.Serving
	case errors.Is(err, server.ErrStarting), errors.Is(err, externalsecrets.ErrStarting):
		return externalsecrets.Starting
	}
	return externalsecrets.Failing
}

// stop ends the server, and keeps its data.
func (v *ownVault) stop() {
	if v.cancel != nil {
		v.server.Store(nil)
		v.cancel()
		v.loops.Wait()
		v.controller, v.cancel = nil, nil
	}
}

// describeVault puts the vault into the status, in every phase.
func (p *pass) describeVault() {
	v, status := &p.in.vault, &p.cluster.Status
	v.wanted.Store(p.cluster.Spec.Vault)
	status.Members = slices.DeleteFunc(status.Members, func(member api.MemberStatus) bool { return member.Name == vaultMember })
	if !p.wantsVault() || p.cluster.DeletionTimestamp != nil {
		return
	}
	bao := v.server.Load()
	if bao == nil {
		p.setCondition(api.ConditionVaultReady, false, api.ReasonVaultWaiting, "the vault runs while the cluster is Ready")
		return
	}
	state := bao.State()
	if state.PID != 0 {
		status.Members = append(status.Members, api.MemberStatus{Name: vaultMember, PID: int32(state.PID)})
	}
	switch err := cmp.Or(state.Err, v.controller.Err()); healthOf(err) {
	case externalsecrets.Serving:
		p.setCondition(api.ConditionVaultReady, true, api.ReasonVaultServing, "")
	case externalsecrets.Starting:
		p.setCondition(api.ConditionVaultReady, false, api.ReasonVaultWaiting, err.Error())
	default:
		p.setCondition(api.ConditionVaultReady, false, api.ReasonVaultFailed, "its vault does not serve: "+err.Error())
	}
}

// ServeHTTP takes the owner's requests from the front.
func (v *ownVault) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	for began := time.Now(); v.wanted.Load(); time.Sleep(checkInterval) {
		if bao := v.server.Load(); bao != nil {
			bao.ServeHTTP(w, r)
			return
		}
		if r.Context().Err() != nil || time.Since(began) > vaultHold {
			server.Refuse(w, http.StatusServiceUnavailable, "the vault is starting: try again")
			return
		}
	}
	// A client takes a 404 for a secret that does not exist.
	server.Refuse(w, http.StatusBadRequest, "this cluster has no vault: its operator gives it one with spec.vault")
}

// destroyVault removes the data before the keys, so that a repeat finds no data without keys.
func (r *Reconciler) destroyVault(ctx context.Context, id string) error {
	if err := r.Postgres.Drop(ctx, vaultDatabaseName(id)); err != nil {
		return err
	}
	return r.Vault.Delete(ctx, vaultKeysPath(id))
}
