//go:build linux

// Package sshgateway makes SshGateway objects real. Each SSH connection is relayed to a VM that is rented as the account
// that logged in.
package sshgateway

import (
	"context"
	"crypto/ed25519"
	"encoding/pem"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"net/url"
	"sync"
	"time"

	"golang.org/x/crypto/ssh"
	"k8s.io/apimachinery/pkg/api/equality"
	"k8s.io/apimachinery/pkg/types"
	"sigs.k8s.io/controller-runtime/pkg/builder"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/controller/controllerutil"
	"sigs.k8s.io/controller-runtime/pkg/manager"
	"sigs.k8s.io/controller-runtime/pkg/predicate"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/appliance/config"
	"github.com/berth/berth/appliance/internal/gateway/service"
	"github.com/berth/berth/appliance/internal/guestssh"
	"github.com/berth/berth/appliance/internal/trade"
	"github.com/berth/berth/components/vault"
)

const (
	finalizer   = api.Group + "/ssh-gateway"
	passTimeout = time.Minute
	// passInterval is also how late an idle VM may be released.
	passInterval = 2 * time.Second
	// releasePatience is how long a bidder that is away may hold a deletion up.
	releasePatience = 5 * time.Minute
)

// Host is what the appliance lends its SSH gateways.
type Host struct {
	// Objects reads without a cache.
	Objects client.Client
	Vault   vault.Vault
	Market  *trade.Market
	// Gateway returns a gateway's service, or nil if it is not open.
	Gateway func(types.NamespacedName) *service.Service
	// Dial returns a stream to a held guest's sshd.
	Dial func(context.Context, *api.ComputeContract) (net.Conn, error)
	// Renting is held by all who count a gateway's contracts and then make one.
	Renting sync.Locker
	Log     *slog.Logger
}

// Reconciler runs the SSH gateways of one appliance, one pass at a time.
type Reconciler struct {
	Host
	cache   client.Reader
	servers map[types.NamespacedName]*server
}

// New returns a reconciler that runs when mgr does.
func New(mgr manager.Manager, host Host) (*Reconciler, error) {
	r := &Reconciler{Host: host, cache: mgr.GetCache(), servers: map[types.NamespacedName]*server{}}
	return r, builder.ControllerManagedBy(mgr).For(&api.SshGateway{}, builder.WithPredicates(predicate.GenerationChangedPredicate{})).Complete(r)
}

// Close ends every connection, and leaves the VMs for the next start to release or adopt. The manager must have stopped.
func (r *Reconciler) Close() {
	for key := range r.servers {
		r.shut(key)
	}
}

func (r *Reconciler) shut(key types.NamespacedName) {
	if s := r.servers[key]; s != nil {
		s.close()
		delete(r.servers, key)
	}
}

// Reconcile makes one pass. It schedules its own retries.
func (r *Reconciler) Reconcile(ctx context.Context, request reconcile.Request) (reconcile.Result, error) {
	passing, cancel := context.WithTimeout(ctx, passTimeout)
	defer cancel()
	g := new(api.SshGateway)
	err := r.cache.Get(passing, request.NamespacedName, g)
	if err == nil {
		err = r.pass(passing, g)
	}
	if err != nil && client.IgnoreNotFound(err) == nil {
		r.shut(request.NamespacedName)
		return reconcile.Result{}, nil
	} else if err != nil && ctx.Err() == nil {
		r.Log.Warn("a pass over the SSH gateway failed", "gateway", request.String(), "err", err)
	}
	return reconcile.Result{RequeueAfter: passInterval}, nil
}

func (r *Reconciler) pass(ctx context.Context, g *api.SshGateway) error {
	if g.DeletionTimestamp == nil && controllerutil.AddFinalizer(g, finalizer) {
		if err := r.Objects.Update(ctx, g); err != nil {
			return fmt.Errorf("add the finalizer: %w", err)
		}
	}
	saved := g.DeepCopy()
	g.Status.Listeners = nil
	if g.DeletionTimestamp == nil {
		phase, message := r.converge(ctx, g)
		g.Status.Report(g.Generation, phase, message)
	} else if err := r.tearDown(ctx, g); err != nil {
		g.Status.Report(g.Generation, api.GatewayDeleting, err.Error())
	} else {
		controllerutil.RemoveFinalizer(g, finalizer)
		return r.Objects.Patch(ctx, g, client.MergeFrom(saved))
	}
	if equality.Semantic.DeepEqual(saved.Status, g.Status) {
		return nil
	}
	return r.Objects.Status().Patch(ctx, g, client.MergeFrom(saved))
}

func (r *Reconciler) converge(ctx context.Context, g *api.SshGateway) (api.GatewayPhase, string) {
	key := client.ObjectKeyFromObject(g)
	s := r.servers[key]
	if s == nil || s.rentals.owner != g.UID {
		r.shut(key)
		hostKey, err := r.hostKey(ctx, g)
		if err != nil {
			return api.GatewayProvisioning, "waiting for the vault: " + err.Error()
		}
		s = newServer(r.Host, g, hostKey)
		r.servers[key] = s
	}
	s.spec.Store(g.Spec.DeepCopy())
	// VMs are given back whatever else is amiss.
	held, errSweep := s.rentals.sweep(ctx, r.cache, s.idleTimeout())
	g.Status.Usage = []api.QuotaUsage{{Name: "accounts", Used: held, Limit: s.shownAccounts()}}
	if err := config.CheckListen(g.Spec.Listen); err != nil {
		return api.GatewayFailed, "listen: " + err.Error()
	}
	gateway := s.gateway()
	switch {
	case gateway == nil:
		return api.GatewayProvisioning, fmt.Sprintf("waiting for the gateway %s to exist and be open", g.Spec.Gateway)
	case gateway.Gateway().Spec.Profile == api.ProfileRequester:
		s.stopListening()
		return api.GatewayFailed, "no one signs in at a gateway of the profile requester: name another"
	}
	address, err := s.listen(g.Spec.Listen)
	if err := errors.Join(err, errSweep); err != nil {
		return api.GatewayProvisioning, err.Error()
	}
	origin, _ := url.Parse(gateway.Way.URL) // the gateway serves under it
	g.Status.DID = gateway.Gateway().Status.DID
	g.Status.Listeners = []api.Listener{{
		Name: "ssh", URL: "ssh://" + net.JoinHostPort(origin.Hostname(), fmt.Sprint(address.Port)), HostKey: guestssh.Line(s.hostKey.PublicKey()),
	}}
	if g.Spec.Suspend {
		return api.GatewaySuspended, "it rents no new VM"
	}
	return api.GatewayReady, ""
}

// tearDown returns what it is waiting for.
func (r *Reconciler) tearDown(ctx context.Context, g *api.SshGateway) error {
	r.shut(client.ObjectKeyFromObject(g))
	contracts, err := contractsOf(ctx, r.Objects, g.UID)
	left := 0
	for _, c := range contracts {
		if c.DeletionTimestamp == nil {
			err = errors.Join(err, client.IgnoreNotFound(r.Objects.Delete(ctx, &c)))
		}
		if c.DeletionTimestamp == nil || time.Since(c.DeletionTimestamp.Time) < releasePatience {
			left++
		}
	}
	if err != nil {
		return err
	} else if left > 0 {
		return fmt.Errorf("waiting for its VMs to go, with %d left", left)
	}
	return r.Vault.Delete(ctx, keyPath(g))
}

func keyPath(g *api.SshGateway) string { return fmt.Sprintf("ssh-gateways/%s/host-key", g.UID) }

// hostKey is made once, and kept in OpenSSH's own format.
func (r *Reconciler) hostKey(ctx context.Context, g *api.SshGateway) (ssh.Signer, error) {
	text, err := r.Vault.Get(ctx, keyPath(g))
	if errors.Is(err, vault.ErrNotFound) {
		_, private, _ := ed25519.GenerateKey(nil)      // the default source never fails
		block, _ := ssh.MarshalPrivateKey(private, "") // it knows this kind
		text = pem.EncodeToMemory(block)
		err = r.Vault.Create(ctx, keyPath(g), text)
	}
	if err != nil {
		return nil, fmt.Errorf("load the host key: %w", err)
	}
	return ssh.ParsePrivateKey(text)
}
