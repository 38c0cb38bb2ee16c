//go:build linux

// Package marketnetwork reconciles MarketNetwork objects, which are local markets. It keeps each one's services running,
// and an object for each of its apps.
//
// Whatever a teardown must find is in the status before it is created, so the daemon may crash after any step.
package marketnetwork

import (
	"context"
	cryptorand "crypto/rand"
	"encoding/hex"
	"errors"
	"fmt"
	"log/slog"
	"math/rand/v2"
	"net"
	"slices"
	"strconv"
	"strings"
	"sync"
	"syscall"
	"time"

	"k8s.io/apimachinery/pkg/api/equality"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"sigs.k8s.io/controller-runtime/pkg/builder"
	"sigs.k8s.io/controller-runtime/pkg/client"
	runtime "sigs.k8s.io/controller-runtime/pkg/controller"
	"sigs.k8s.io/controller-runtime/pkg/handler"
	"sigs.k8s.io/controller-runtime/pkg/manager"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/appliance/internal/controller"
	"github.com/berth/berth/appliance/internal/localmarkets"
	"github.com/berth/berth/internal/tcpmss"
)

const (
	finalizer        = api.Group + "/teardown"
	reconcileTimeout = time.Minute
	resyncPeriod     = 30 * time.Second
	// retryPeriod applies until a market is Ready or Suspended. A change in an app is seen at once.
	retryPeriod = 2 * time.Second
)

// Services is what the reconciler needs of *localmarkets.Services, which describes the methods.
type Services interface {
	Running(*api.MarketNetwork) bool
	Access(*api.MarketNetwork) (access api.MarketAccess, bidderPDS string)
	Probe(context.Context, *api.MarketNetwork) []api.NetworkComponent
	Expose(context.Context, *api.MarketNetwork) localmarkets.Exposure
	Connected(*api.MarketNetwork, api.NetworkAppStatus) bool
	Introduce(ctx context.Context, network *api.MarketNetwork, app api.NetworkAppStatus, peers []string) error
	Dismiss(context.Context, *api.MarketNetwork, api.NetworkAppStatus) error
	SetSSHKeys(ctx context.Context, network *api.MarketNetwork, app api.NetworkAppStatus, lines []string) error
	Start(ctx context.Context, network *api.MarketNetwork, listener net.Listener, create bool) error
	Stop(name string)
	Erase(context.Context, *api.MarketNetwork) error
	Account(context.Context, *api.MarketNetwork, api.NetworkAppStatus) (_ api.MarketAccount, did string, err error)
	StorePassword(context.Context, *api.MarketNetwork, api.NetworkAppStatus) error
	DeletePassword(context.Context, *api.MarketNetwork, api.NetworkAppStatus) error
}

// Reconciler reconciles the local markets of one appliance.
type Reconciler struct {
	// Objects reads without a cache.
	Objects  client.Client
	Services Services
	Vault    interface{ Check(context.Context) error }
	Log      *slog.Logger

	// allocating makes choosing a port and recording it one step.
	allocating sync.Mutex
}

// Register has mgr run the reconciler. The services add to queue a market whose remote apps have come or gone.
func (r *Reconciler) Register(mgr manager.Manager, queue *controller.Queue) error {
	owner := handler.EnqueueRequestsFromMapFunc(func(_ context.Context, app client.Object) []reconcile.Request {
		if name := app.GetLabels()[api.NetworkLabel]; name != "" {
			return []reconcile.Request{{NamespacedName: types.NamespacedName{Namespace: api.OperatorNamespace, Name: name}}}
		}
		return nil
	})
	return builder.ControllerManagedBy(mgr).For(&api.MarketNetwork{}).Watches(&api.MarketBidder{}, owner).Watches(&api.MarketRequester{}, owner).
		Watches(&api.Gateway{}, owner).Watches(&api.SshGateway{}, owner).WatchesRawSource(queue).
		WithOptions(runtime.Options{MaxConcurrentReconciles: 8}).Complete(r)
}

// Resume starts the services of the markets that have run before, so that their apps find them. The manager
// must not have started.
func (r *Reconciler) Resume(ctx context.Context) error {
	var networks api.MarketNetworkList
	if err := r.Objects.List(ctx, &networks, client.InNamespace(api.OperatorNamespace)); err != nil {
		return fmt.Errorf("list the local markets: %w", err)
	}
	for _, network := range networks.Items {
		if isProvisioned(&network) {
			_ = r.start(ctx, &network) // the first reconcile tries again and reports the error
		}
		if network.Status.Phase != api.NetworkReady {
			continue
		}
		// The statuses describe the last daemon's apps. Each is marked as out of date until its app has started again.
		network.Status.Phase, network.Status.Message = api.NetworkPending, "starting again"
		err := r.Objects.Status().Update(ctx, &network)
		for _, app := range network.Status.Apps {
			if app.Remote {
				continue
			}
			object, _ := objectOf(app)
			patch := client.RawPatch(types.MergePatchType, []byte(`{"status":{"observedGeneration":0}}`))
			err = errors.Join(err, client.IgnoreNotFound(r.Objects.Status().Patch(ctx, object, patch)))
		}
		if err != nil {
			r.Log.Warn("the local market's status may be out of date", "market", network.Name, "err", err)
		}
	}
	return nil
}

// Reconcile implements reconcile.Reconciler. It schedules its own retries.
func (r *Reconciler) Reconcile(ctx context.Context, request reconcile.Request) (reconcile.Result, error) {
	limited, cancel := context.WithTimeout(ctx, reconcileTimeout)
	defer cancel()
	network := new(api.MarketNetwork)
	err := r.Objects.Get(limited, request.NamespacedName, network)
	switch {
	case apierrors.IsNotFound(err):
		if request.Namespace == api.OperatorNamespace {
			r.Services.Stop(request.Name) // someone may have removed the finalizer
		}
		return reconcile.Result{}, nil
	case err != nil:
	case network.DeletionTimestamp == nil:
		err = r.sync(limited, network)
	case slices.Contains(network.Finalizers, finalizer):
		err = r.tearDown(limited, network)
	}
	if err != nil && !apierrors.IsConflict(err) && ctx.Err() == nil {
		r.Log.Warn("cannot reconcile a local market", "market", request.Name, "err", err)
	}
	if phase := network.Status.Phase; err == nil && (phase == api.NetworkReady || phase == api.NetworkSuspended) {
		return reconcile.Result{RequeueAfter: resyncPeriod}, nil
	}
	return reconcile.Result{RequeueAfter: retryPeriod}, nil
}

func (r *Reconciler) sync(ctx context.Context, network *api.MarketNetwork) error {
	run, invalid := shouldRun(network)
	f := facts{spec: network.Spec, failure: invalid}
	status, stored := &network.Status, network.Status.DeepCopy()
	if run {
		if err := controller.AddFinalizer(ctx, r.Objects, network, finalizer); err != nil {
			return err
		}
		if f.failure = r.start(ctx, network); apierrors.IsConflict(f.failure) {
			return f.failure
		}
		if f.running = f.failure == nil; errors.Is(f.failure, errVault) {
			f.failure, f.awaited = nil, f.failure
		}
	}
	status.Apps = listApps(network)
	if f.running {
		exposed := r.Services.Expose(ctx, network)
		status.Listeners, f.outside, f.misconfigured = exposed.Listeners, exposed.Outside, errors.Join(exposed.Failure, checkOverrides(network.Spec))
		status.Network, status.BidderPDSURL = r.Services.Access(network)
		// The market's addresses and each app's name are stored before any app is created.
		if err := r.updateStatus(ctx, network, stored); err != nil {
			return err
		}
		for _, unlisted := range slices.Clone(status.Apps[len(network.Spec.Apps):]) {
			r.deleteApp(ctx, network, unlisted)
		}
		f.apps = r.applyApps(ctx, network)
		status.Components = r.Services.Probe(ctx, network)
		f.components = status.Components
	} else {
		status.Listeners = nil
		for _, app := range status.Apps[:len(network.Spec.Apps)] {
			f.apps = append(f.apps, appFacts{NetworkAppStatus: app})
		}
	}
	next := summarize(f)
	status.Phase, status.Message, status.ObservedGeneration = next.phase, next.message, network.Generation
	status.Conditions = slices.DeleteFunc(status.Conditions, func(c metav1.Condition) bool { return meta.FindStatusCondition(next.conditions, c.Type) == nil })
	for _, condition := range next.conditions {
		condition.ObservedGeneration = network.Generation
		meta.SetStatusCondition(&status.Conditions, condition)
	}
	return r.updateStatus(ctx, network, stored)
}

// The markets' ports are below those that appliances allocate and those that the kernel gives to outgoing connections.
const (
	firstPort = 19000
	portCount = 1000
)

var errVault = errors.New("the vault is not ready")

// start starts a market's services unless they run.
func (r *Reconciler) start(ctx context.Context, network *api.MarketNetwork) (err error) {
	if r.Services.Running(network) {
		return nil
	}
	r.Services.Stop(network.Name) // an earlier market of this name
	if err := r.Vault.Check(ctx); err != nil {
		return fmt.Errorf("%w: %w", errVault, err)
	}
	var listener net.Listener
	if network.Status.InstanceID == "" {
		listener, err = r.allocate(ctx, network)
	} else {
		listener, err = listen(network, network.Status.Port)
	}
	if err != nil {
		return err
	}
	return r.Services.Start(ctx, network, listener, !isProvisioned(network))
}

func listen(network *api.MarketNetwork, port int32) (net.Listener, error) {
	listener, err := tcpmss.Listen(net.JoinHostPort(network.Spec.BindAddress, strconv.Itoa(int(port))))
	if errors.Is(err, syscall.EADDRINUSE) {
		return nil, fmt.Errorf("open the market's port: %w; stop the program that has it", err)
	} else if err != nil {
		return nil, fmt.Errorf("open the market's port: %w; bindAddress must be an address of this machine", err)
	}
	return listener, nil
}

// allocate opens a free port for a new market, and stores that and a new instance id in the status.
func (r *Reconciler) allocate(ctx context.Context, network *api.MarketNetwork) (net.Listener, error) {
	r.allocating.Lock()
	defer r.allocating.Unlock()
	var others api.MarketNetworkList
	if err := r.Objects.List(ctx, &others); err != nil {
		return nil, fmt.Errorf("list the local markets: %w", err)
	}
	// A random order makes it unlikely to take the port of another appliance's market while that is stopped.
	for _, offset := range rand.Perm(portCount) {
		port := int32(firstPort + offset)
		if slices.ContainsFunc(others.Items, func(other api.MarketNetwork) bool { return other.Status.Port == port }) {
			continue
		}
		listener, err := listen(network, port)
		if errors.Is(err, syscall.EADDRINUSE) {
			continue
		} else if err != nil {
			return nil, err
		}
		var id [8]byte
		cryptorand.Read(id[:])
		status := &network.Status
		status.InstanceID, status.Port, status.Phase, status.Message = hex.EncodeToString(id[:]), port, api.NetworkPending, "starting the services"
		if err := r.Objects.Status().Update(ctx, network); err != nil {
			_ = listener.Close()
			return nil, fmt.Errorf("update the status: %w", err)
		}
		return listener, nil
	}
	return nil, fmt.Errorf("every port from %d to %d is taken: free one", firstPort, firstPort+portCount-1)
}

// tearDown deletes the apps, then the services and their database, and last the secrets.
func (r *Reconciler) tearDown(ctx context.Context, network *api.MarketNetwork) error {
	status, stored := &network.Status, network.Status.DeepCopy()
	status.Phase, status.ObservedGeneration, status.Conditions = api.NetworkDeleting, network.Generation, nil
	var awaited []string
	// The apps need the services to end their contracts.
	if len(status.Apps) > 0 && isProvisioned(network) {
		if err := r.start(ctx, network); err != nil {
			awaited = append(awaited, fmt.Sprintf("the services (%v)", err))
		}
	}
	// If the requesters are gone already, the bidders are deleted in the same reconcile.
	for count := -1; count != len(status.Apps); {
		count = len(status.Apps)
		for _, app := range nextToDelete(slices.Clone(status.Apps), time.Since(network.DeletionTimestamp.Time)) {
			r.deleteApp(ctx, network, app)
		}
	}
	if len(status.Apps) > 0 {
		for _, app := range status.Apps {
			if app.Phase == api.AppDeleting {
				awaited = append(awaited, strings.TrimSuffix(fmt.Sprintf("%s (%s)", app.Name, app.Message), " ()"))
			}
		}
		status.Message = "waiting for " + strings.Join(awaited, ", ")
		return r.updateStatus(ctx, network, stored)
	}

	r.Services.Stop(network.Name)
	if status.InstanceID != "" {
		if err := r.Services.Erase(ctx, network); err != nil {
			status.Message = fmt.Sprintf("waiting to erase the market's state: %v", err)
			return r.updateStatus(ctx, network, stored)
		}
	}
	return controller.RemoveFinalizer(ctx, r.Objects, network, finalizer)
}

// updateStatus writes the status unless it equals stored, and makes stored match. It fails if the object has changed.
func (r *Reconciler) updateStatus(ctx context.Context, network *api.MarketNetwork, stored *api.MarketNetworkStatus) error {
	if equality.Semantic.DeepEqual(stored, &network.Status) {
		return nil
	}
	if err := r.Objects.Status().Update(ctx, network); err != nil {
		return fmt.Errorf("update the status: %w", err)
	}
	network.Status.DeepCopyInto(stored)
	return nil
}
