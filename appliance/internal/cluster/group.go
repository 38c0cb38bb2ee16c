//go:build linux

package cluster

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"net"
	"strconv"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/appliance/internal/front"
	"github.com/berth/berth/appliance/internal/ha"
	"github.com/berth/berth/components/kine"
)

// This file has what differs on an appliance of a group. All of them see every Cluster, and only its holder writes its status.

const (
	// recordsNote on a cluster asks its holder to read the credentials again. The holder removes it when it has.
	recordsNote = api.Group + "/records-changed"
	// notePatience is how long that is waited for. It outlasts a lease, so a holder that is cut off is found to be.
	notePatience = 20 * time.Second
)

var errNoLease = errors.New("this appliance's lease has passed, since it cannot reach the group's database")

// lease never ends on an appliance that stands alone.
func (r *Reconciler) lease() context.Context {
	if r.Peers == nil {
		return context.Background()
	}
	return r.Peers.Lease()
}

func (r *Reconciler) holderOf(ctx context.Context, cluster *api.Cluster) (ha.Holder, error) {
	if r.Peers == nil {
		return ha.Holder{Appliance: r.Appliance, Alive: true}, nil
	}
	return r.Peers.Holder(ctx, cluster.Status.Instance)
}

func (r *Reconciler) peerNames() []string {
	if r.Peers == nil {
		return nil
	}
	return r.Peers.Names()
}

// Runs reports whether a cluster is this appliance's, as far as its status says.
func (r *Reconciler) Runs(cluster *api.Cluster) bool {
	return cluster.Status.Appliance == r.Appliance || cluster.Status.Appliance == ""
}

// CheckRuns refuses what can be done only where a cluster runs, and says where that is.
func (r *Reconciler) CheckRuns(ctx context.Context, cluster *api.Cluster) error {
	if r.Runs(cluster) {
		return nil
	}
	holder, err := r.holderOf(ctx, cluster)
	if err != nil {
		return err
	}
	return runsElsewhere(cluster, holder)
}

func runsElsewhere(cluster *api.Cluster, holder ha.Holder) error {
	return refusal("cluster %s runs on appliance %s at %s: give this command there", cluster.Name, holder.Appliance, holder.Address)
}

func (p *pass) elsewhere() bool { return p.holder.Appliance != p.Appliance }

// holdUnder notes that the cluster was found to be this appliance's under a lease. When that passes, the front refuses.
func (in *instance) holdUnder(lease context.Context) {
	if last := in.heldUnder.Swap(&lease); last == nil || *last != lease {
		in.forgetLease = context.AfterFunc(lease, in.refuseIfLapsed)
	}
}

func (in *instance) held() bool { return (*in.heldUnder.Load()).Err() == nil }

func (in *instance) refuseIfLapsed() {
	in.withFront(func(f *front.Front) {
		if !in.held() {
			f.Refuse(errNoLease.Error() + ": try another")
			f.Drain(0)
		}
	})
}

// turn is nil on an appliance that stands alone.
func (in *instance) turn() *kine.Turn {
	if in.epoch == 0 {
		return nil
	}
	return &kine.Turn{Epoch: in.epoch, Held: in.held}
}

// follow is the whole pass over a cluster that another appliance holds.
func (p *pass) follow(ctx context.Context) error {
	if !p.holder.Alive {
		p.after(time.Second)
	}
	// A third appliance may have placed it, and its new holder have seen no change.
	if was := p.cluster.Status.Appliance; was != "" && was != p.holder.Appliance && p.cluster.Annotations[recordsNote] == "" {
		if err := p.note(ctx, p.cluster.DeepCopy()); err != nil {
			return fmt.Errorf("tell the cluster's new holder: %w", err)
		}
	}
	return errors.Join(p.relay(ctx), p.readQuota(ctx))
}

// note brings a pass on the cluster's holder.
func (r *Reconciler) note(ctx context.Context, cluster *api.Cluster) error {
	patch := fmt.Appendf(nil, `{"metadata":{"annotations":{%q:%q}}}`, recordsNote, rand.Text())
	return r.Objects.Patch(ctx, cluster, client.RawPatch(types.MergePatchType, patch))
}

// relay stands in for the front, once the holder has given the cluster its port and its keys.
func (p *pass) relay(ctx context.Context) error {
	in := p.in
	if in.lease.Identity == nil {
		lease, err := p.Records.Instance(ctx, in.id)
		if err != nil || lease.Identity == nil {
			return err
		}
		in.lease = lease
	}
	to := net.JoinHostPort(p.holder.Address, strconv.Itoa(in.lease.Port))
	if in.relay != nil && in.relay.To == to {
		return nil
	}
	in.closeFront()
	identity, err := p.loadIdentity(ctx, in)
	if err != nil {
		return err
	}
	listener, err := p.listen(in.lease.Port)
	if err != nil {
		return err
	}
	in.admission.Lock()
	in.identity, in.port, in.relay = identity, in.lease.Port, ha.NewRelay(listener, to)
	in.admission.Unlock()
	return p.share(in.relay.Receive)
}

// readRecords follows the credentials that other appliances have issued and revoked.
func (p *pass) readRecords(ctx context.Context) (err error) {
	if p.Peers == nil {
		return nil
	}
	p.in.withFront(func(f *front.Front) {
		var serials []string
		if serials, err = p.validSerials(ctx, p.in.id); err == nil {
			f.AdmitOnly(serials)
		}
	})
	return err
}

// acknowledgeRecords removes the note, which tells the appliance that wrote it that the front has followed the records.
func (p *pass) acknowledgeRecords(ctx context.Context) {
	note := p.cluster.Annotations[recordsNote]
	if note == "" {
		return
	}
	// If there is another note by now, that brings another pass.
	const path = "/metadata/annotations/socialweb.computer~1records-changed"
	patch := fmt.Appendf(nil, `[{"op":"test","path":%q,"value":%q},{"op":"remove","path":%[1]q}]`, path, note)
	_ = p.Objects.Patch(ctx, p.cluster.DeepCopy(), client.RawPatch(types.JSONPatchType, patch))
}

// tellHolder returns nil once a cluster's front has followed a change of the records, or cannot be serving.
// It does nothing if this appliance holds the cluster. The database says who does, since the status lags behind a takeover.
func (r *Reconciler) tellHolder(ctx context.Context, cluster *api.Cluster) error {
	if r.Peers == nil || cluster.Status.Instance == "" {
		return nil
	}
	var noted *api.Cluster
	for began := time.Now(); ; time.Sleep(drainInterval) {
		holder, err := r.holderOf(ctx, cluster)
		switch {
		case err != nil:
		// An appliance reads the records again before it serves under a new lease.
		case !holder.Alive, holder.Appliance == r.Appliance && noted == nil:
			return nil
		case noted == nil:
			noted = &api.Cluster{ObjectMeta: metav1.ObjectMeta{Namespace: cluster.Namespace, Name: cluster.Name}}
			err = r.note(ctx, noted)
		case time.Since(began) >= notePatience:
			return apierrors.NewServiceUnavailable(fmt.Sprintf("the change is recorded, but appliance %s at %s, which runs cluster %s, has not confirmed it "+
				"within %s and may not follow it yet: give this command again, or there", holder.Appliance, holder.Address, cluster.Name, notePatience))
		default:
			noted = new(api.Cluster)
			err = r.Objects.Get(ctx, client.ObjectKeyFromObject(cluster), noted)
		}
		if client.IgnoreNotFound(err) != nil {
			return fmt.Errorf("tell the appliance that runs the cluster: %w", err)
		}
		if noted.Annotations[recordsNote] == "" {
			return nil
		}
	}
}
