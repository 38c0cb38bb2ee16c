// Package sshgateway reconciles SshGateway objects. It keeps an SSH server listening for each, and releases its idle VMs.
package sshgateway

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"net/url"
	"strconv"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/types"
	"sigs.k8s.io/controller-runtime/pkg/builder"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/manager"
	"sigs.k8s.io/controller-runtime/pkg/predicate"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/appliance/config"
	"github.com/berth/berth/appliance/internal/controller"
)

const (
	finalizer        = api.Group + "/ssh-gateway"
	reconcileTimeout = time.Minute
	// resyncPeriod is also how late an idle VM may be released.
	resyncPeriod = 2 * time.Second
	// releaseTimeout is how long an unreachable bidder may delay a deletion.
	releaseTimeout = 5 * time.Minute
)

// Servers is what the reconciler needs of *sshgateway.Servers, which describes the methods.
type Servers interface {
	Gateway(*api.SshGateway) *api.Gateway
	Contracts(context.Context, *api.SshGateway) ([]api.ComputeContract, error)
	Start(context.Context, *api.SshGateway) error
	ReleaseIdle(context.Context, types.NamespacedName) (api.QuotaUsage, error)
	Listen(key types.NamespacedName, address string) (port int, hostKey string, err error)
	StopListening(types.NamespacedName)
	Stop(types.NamespacedName)
	Erase(context.Context, *api.SshGateway) error
}

// Reconciler reconciles the SSH gateways of one appliance, one at a time.
type Reconciler struct {
	Objects client.Client
	Cache   client.Reader
	Servers Servers
	Log     *slog.Logger
}

// Register has mgr run the reconciler.
func (r *Reconciler) Register(mgr manager.Manager) error {
	return builder.ControllerManagedBy(mgr).For(&api.SshGateway{}, builder.WithPredicates(predicate.GenerationChangedPredicate{})).Complete(r)
}

// Reconcile implements reconcile.Reconciler. It schedules its own retries.
func (r *Reconciler) Reconcile(ctx context.Context, request reconcile.Request) (reconcile.Result, error) {
	limited, cancel := context.WithTimeout(ctx, reconcileTimeout)
	defer cancel()
	g := new(api.SshGateway)
	err := r.Cache.Get(limited, request.NamespacedName, g)
	if err == nil {
		err = r.reconcile(limited, g)
	}
	if apierrors.IsNotFound(err) {
		r.Servers.Stop(request.NamespacedName)
		return reconcile.Result{}, nil
	} else if err != nil && ctx.Err() == nil {
		r.Log.Warn("cannot reconcile an SSH gateway", "gateway", request.String(), "err", err)
	}
	return reconcile.Result{RequeueAfter: resyncPeriod}, nil
}

func (r *Reconciler) reconcile(ctx context.Context, g *api.SshGateway) error {
	if err := controller.AddFinalizer(ctx, r.Objects, g, finalizer); err != nil {
		return err
	}
	stored := g.DeepCopy()
	g.Status.Listeners = nil
	if g.DeletionTimestamp == nil {
		phase, message := r.sync(ctx, g)
		g.Status.Report(g.Generation, phase, message)
	} else if err := r.tearDown(ctx, g); err != nil {
		g.Status.Report(g.Generation, api.GatewayDeleting, err.Error())
	} else {
		return controller.RemoveFinalizer(ctx, r.Objects, stored, finalizer)
	}
	return controller.PatchStatus(ctx, r.Objects, g, stored)
}

func (r *Reconciler) sync(ctx context.Context, g *api.SshGateway) (api.GatewayPhase, string) {
	key, gateway := client.ObjectKeyFromObject(g), r.Servers.Gateway(g)
	next := decide(g.Spec, gateway)
	if g.Spec.Stopped {
		// The next server releases what this one leaves, as after a restart of the daemon.
		r.Servers.Stop(key)
		return api.GatewayPending, "stopped"
	}
	if err := r.Servers.Start(ctx, g); err != nil {
		return api.GatewayProvisioning, "waiting for the vault: " + err.Error()
	}
	// Idle VMs are released whatever else is wrong.
	usage, errRelease := r.Servers.ReleaseIdle(ctx, key)
	g.Status.Usage = []api.QuotaUsage{usage}
	switch next.action {
	case stopListening:
		r.Servers.StopListening(key)
	case listen:
		port, hostKey, err := r.Servers.Listen(key, g.Spec.Listen)
		if err := errors.Join(err, errRelease); err != nil {
			return api.GatewayProvisioning, err.Error()
		}
		g.Status.DID = gateway.Status.DID
		g.Status.Listeners = []api.Listener{{Name: "ssh", URL: "ssh://" + net.JoinHostPort(hostOf(g.Spec, gateway), strconv.Itoa(port)), HostKey: hostKey}}
	}
	return next.phase, next.message
}

// hostOf returns what users dial. That is the gateway's name, unless it is a local market's, which no DNS may know.
func hostOf(spec api.SSHGatewaySpec, gateway *api.Gateway) string {
	host, _, _ := net.SplitHostPort(spec.Listen)
	if address := net.ParseIP(host); gateway.Spec.Profile == api.NetworkProfile && address != nil && !address.IsUnspecified() {
		return host
	}
	origin, _ := url.Parse(gateway.Status.Endpoint) // the gateway serves under it
	return origin.Hostname()
}

// tearDown returns what it is waiting for, or nil when it is done.
func (r *Reconciler) tearDown(ctx context.Context, g *api.SshGateway) error {
	// The server stops first, so that it makes no contract which the list lacks.
	r.Servers.Stop(client.ObjectKeyFromObject(g))
	contracts, err := r.Servers.Contracts(ctx, g)
	left := 0
	for _, c := range contracts {
		if c.DeletionTimestamp == nil {
			err = errors.Join(err, client.IgnoreNotFound(r.Objects.Delete(ctx, &c)))
		}
		if c.DeletionTimestamp == nil || time.Since(c.DeletionTimestamp.Time) < releaseTimeout {
			left++
		}
	}
	if err != nil {
		return err
	} else if left > 0 {
		return fmt.Errorf("waiting for its VMs to go, with %d left", left)
	}
	return r.Servers.Erase(ctx, g)
}

type action int

const (
	// leave keeps a port that is open, and opens none.
	leave action = iota
	listen
	stopListening
)

// A decision says what happens to the server's port, and gives the status for when that succeeds.
type decision struct {
	action  action
	phase   api.GatewayPhase
	message string
}

// decide takes nil for a gateway that is not open.
func decide(spec api.SSHGatewaySpec, gateway *api.Gateway) decision {
	switch err := config.CheckListen(spec.Listen); {
	case err != nil:
		return decision{leave, api.GatewayFailed, "listen: " + err.Error()}
	case gateway == nil:
		return decision{leave, api.GatewayProvisioning, fmt.Sprintf("waiting for the gateway %s to exist and be open", spec.Gateway)}
	case gateway.Spec.Profile == api.ProfileRequester:
		return decision{stopListening, api.GatewayFailed, "no one signs in at a gateway of the profile requester: name another"}
	case spec.Suspend:
		return decision{listen, api.GatewaySuspended, "it rents no new VM"}
	}
	return decision{listen, api.GatewayReady, ""}
}
