//go:build linux

package cluster

import (
	"bytes"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"path/filepath"
	"slices"
	"strconv"
	"sync"
	"sync/atomic"
	"time"

	"k8s.io/apimachinery/pkg/types"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/appliance/internal/front"
	"github.com/berth/berth/appliance/internal/ha"
	"github.com/berth/berth/appliance/internal/nodes"
	"github.com/berth/berth/appliance/internal/records"
	"github.com/berth/berth/components/ingress"
	"github.com/berth/berth/components/kube"
	"github.com/berth/berth/components/vault"
	"github.com/berth/berth/internal/tcpmss"
	"github.com/berth/berth/netns"
)

// An instance is what the daemon holds of one cluster. Only its passes use it, unless a field says otherwise.
type instance struct {
	id    string
	label string // its name on the shared port
	key   types.NamespacedName
	log   *slog.Logger
	nodes *nodes.Instances
	// epoch is its holder's, or zero on an appliance that stands alone.
	epoch int64
	// heldUnder is the appliance's lease at the last pass, or nil if another holds the cluster. Any goroutine may read it.
	heldUnder   atomic.Pointer[context.Context]
	forgetLease func() bool

	// A start in progress has lease and plane to itself.
	lease    records.Instance
	plane    plane
	start    *start
	roll     *roll
	identity *kube.Identity
	port     int
	number   int

	// admission makes a change of the credential records and of the front one step. A pass reads front without it.
	admission sync.Mutex
	front     *front.Front
	// relay is in its place while another appliance holds the cluster.
	relay *ha.Relay
	// sharedName is the front's name on the shared port, and stopIngresses is set while those are served.
	sharedName    *ingress.Site
	stopIngresses func()
	// wanted is set by the front when it holds a request.
	wanted atomic.Bool

	// served is false until this daemon has had the cluster Ready. Members that it has yet to adopt are not lost.
	served     bool
	generation int64
	// defined is the copy of the Cluster that was last recorded.
	defined  *api.Cluster
	attempts attempts
	health   health
	sleep    sleepTimer
	observed observation
	teardown teardownState
	vault    ownVault
	// fullAt is the size of the store's objects when the disk filled, or zero.
	fullAt atomic.Int64
}

// errVault marks a vault that could not be asked. Waiting for it does not count against a cluster's time to start.
var errVault = errors.New("the vault cannot be used")

// BundlePath returns where the vault keeps an instance's keys.
func BundlePath(id string) string { return "clusters/" + id + "/identity" }

func databaseName(id string) string { return "cluster_" + id }

func (r *Reconciler) files(id, slot string, number int) kube.Files {
	return kube.Files{Dir: filepath.Join(r.Dir, id), Slot: slot, User: r.FirstUser + number}
}

func (r *Reconciler) frontAddress(port int) string {
	return net.JoinHostPort(r.Config().Network.Bind, strconv.Itoa(port))
}

// prepare gives an instance what it has in every phase but Draining: its leases, its identity and its front.
func (p *pass) prepare(ctx context.Context) error {
	err := p.provide(ctx)
	if err != nil && p.in.port == 0 {
		p.evictSpares()
	}
	if err == nil && p.in.front == nil {
		err = p.openFront(ctx)
	}
	if err != nil {
		return err
	}
	return p.share(p.in.front.Receive)
}

// takeLease gives an instance a subnet and a port, or returns those that it has.
func (r *Reconciler) takeLease(ctx context.Context, id string) (records.Instance, error) {
	subnets, _ := netns.GuestSubnets(r.Range) // the guests have the rest
	return r.Records.Lease(ctx, id, records.Pool{Subnets: subnets, Ports: r.Ports, Usable: r.portFree})
}

// provide is the part of prepare that a spare needs too.
func (p *pass) provide(ctx context.Context) error {
	in := p.in
	if in.port == 0 {
		lease, err := p.takeLease(ctx, in.id)
		if err != nil {
			return err
		}
		in.lease, in.port, in.number = lease, lease.Port, lease.Number
	}
	if in.identity == nil {
		identity, err := p.loadIdentity(ctx, in)
		if err != nil {
			return err
		}
		in.identity = identity
	}
	return nil
}

func (r *Reconciler) portFree(port int) bool {
	listener, err := net.Listen("tcp", r.frontAddress(port))
	return err == nil && listener.Close() == nil
}

// loadIdentity reads the bundle from the vault, and mints one only for a cluster that never had any.
func (r *Reconciler) loadIdentity(ctx context.Context, in *instance) (*kube.Identity, error) {
	path := BundlePath(in.id)
	bundle, err := r.Vault.Get(ctx, path)
	if errors.Is(err, vault.ErrNotFound) {
		if in.lease.Identity != nil {
			return nil, fmt.Errorf("%w: the vault has no secret %s", kube.ErrMismatch, path)
		}
		if bundle, err = kube.MintIdentity(in.id); err != nil {
			return nil, err
		}
		err = r.Vault.Create(ctx, path, bundle)
	}
	if err != nil {
		return nil, fmt.Errorf("%w: %w", errVault, err)
	}
	sum := sha256.Sum256(bundle)
	if in.lease.Identity != nil && !bytes.Equal(sum[:], in.lease.Identity) {
		return nil, fmt.Errorf("%w: the sha256 of the vault's secret %s is not the recorded one", kube.ErrMismatch, path)
	}
	identity, err := kube.ParseIdentity(bundle, in.id)
	if err != nil {
		return nil, fmt.Errorf("%w: %w", kube.ErrMismatch, err)
	}
	if in.lease.Identity == nil {
		err = r.Records.Advance(ctx, &in.lease, func(i *records.Instance) { i.Identity = sum[:] })
	}
	return identity, err
}

func (r *Reconciler) validSerials(ctx context.Context, id string) (serials []string, err error) {
	credentials, err := r.Records.Credentials(ctx, id)
	for _, credential := range credentials {
		if !credential.Revoked {
			serials = append(serials, credential.Serial)
		}
	}
	return serials, err
}

func (r *Reconciler) listen(port int) (net.Listener, error) {
	listener, err := tcpmss.Listen(r.frontAddress(port))
	if err != nil {
		return nil, fmt.Errorf("open the front: %w; port %d is this cluster's, so stop the program that has it, or check network.bind and listen", err, port)
	}
	return listener, nil
}

func (p *pass) openFront(ctx context.Context) error {
	r, in := p.Reconciler, p.in
	in.admission.Lock()
	defer in.admission.Unlock()
	serials, errCredentials := r.validSerials(ctx, in.id)
	denied, errDenied := r.Records.Denied(ctx, p.cluster.Subject())
	if err := errors.Join(errCredentials, errDenied); err != nil {
		return err
	}
	listener, err := r.listen(in.port)
	if err != nil {
		return err
	}
	in.front = front.Serve(front.Options{
		Listener: listener, Identity: in.identity, Serials: serials, Denied: denied, Count: r.metrics.countRequest, Log: in.log, Vault: &in.vault,
		Names: func() ([]string, time.Duration) {
			return slices.Concat(r.Names(), r.peerNames(), r.sharedNames(in.label), kube.InClusterNames()), time.Duration(r.Config().Certificates.Lifetime)
		},
		Wake: func() {
			if !in.wanted.Swap(true) {
				r.Poke(in.key)
			}
		},
	})
	return nil
}

// withFront calls use if there is a front. Any goroutine may call it.
func (in *instance) withFront(use func(*front.Front)) {
	in.admission.Lock()
	defer in.admission.Unlock()
	if in.front != nil {
		use(in.front)
	}
}

func (in *instance) traffic() front.Traffic {
	if in.front == nil {
		return front.Traffic{}
	}
	return in.front.Traffic()
}

// stop ends the members, and a start or a roll in progress.
func (in *instance) stop() error {
	in.cancelStart()
	in.cancelRoll()
	in.closeIngresses()
	in.vault.stop()
	in.nodes.Detach(in.id)
	// The cgroup goes, and its count with it.
	in.health.oomKills = 0
	in.health.endLowMemory()
	return in.plane.stop()
}

// release ends all that runs of an instance, and touches no data.
func (in *instance) release() error {
	if in.closeFront(); in.forgetLease != nil {
		in.forgetLease()
	}
	return in.stop()
}

// closeFront gives up the cluster's port, and its name on the shared one.
func (in *instance) closeFront() {
	in.unshareFront()
	in.admission.Lock()
	defer in.admission.Unlock()
	if in.front != nil {
		in.front.Close()
	}
	if in.relay != nil {
		in.relay.Close()
	}
	in.front, in.relay = nil, nil
}

// Repair writes a cluster's identity files from the vault, and clears its halt.
func (r *Reconciler) Repair(ctx context.Context, key types.NamespacedName) error {
	return r.ask(ctx, key, func(ctx context.Context, p *pass) error {
		if p.cluster.DeletionTimestamp != nil {
			return refusal("cluster %s is being deleted", key.Name)
		}
		p.in.cancelStart()
		if err := p.prepare(ctx); err != nil {
			return err
		}
		identity, err := p.loadIdentity(ctx, p.in)
		if err != nil {
			return err
		}
		if err := p.files(p.in.id, p.cluster.Status.Slot, p.in.number).Restore(identity); err != nil {
			return err
		}
		p.setCondition(api.ConditionIdentityVerificationFailed, false, "Repaired", "")
		return nil
	})
}

// LogFile returns the path of a member's log.
func (r *Reconciler) LogFile(cluster *api.Cluster, member kube.Member) string {
	return r.files(cluster.Status.Instance, cluster.Status.Slot, 0).Log(member)
}
