//go:build linux

package ha

import (
	"context"
	"crypto/rand"
	"fmt"
	"net/http"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/internal/refusal"
)

const (
	// reloadAnnotation on a cluster asks its holder to read the credentials again. The holder removes it when it has.
	reloadAnnotation = api.Group + "/records-changed"
	// reloadTimeout is longer than a lease, so that a holder which is cut off is found to be gone before it passes.
	reloadTimeout = 20 * time.Second
	pollInterval  = 100 * time.Millisecond
)

// Membership is an appliance's view of its group. Group and Standalone implement it.
type Membership interface {
	Lease() context.Context
	Holder(ctx context.Context, instance string) (Holder, error)
	Take(ctx context.Context, instance string) error
	Forget(ctx context.Context, instance string) error
	Alive(appliance string) bool
	Names() []string
	Room() int64
}

// Standalone is the id of an appliance without a group. It runs every cluster, under a lease that never ends.
type Standalone string

// Lease implements Membership.
func (Standalone) Lease() context.Context { return context.Background() }

// Holder implements Membership.
func (s Standalone) Holder(context.Context, string) (Holder, error) {
	return Holder{Appliance: string(s), Alive: true}, nil
}

// Take implements Membership.
func (Standalone) Take(context.Context, string) error { return nil }

// Forget implements Membership.
func (Standalone) Forget(context.Context, string) error { return nil }

// Alive implements Membership.
func (s Standalone) Alive(appliance string) bool { return appliance == string(s) }

// Names implements Membership.
func (Standalone) Names() []string { return nil }

// Room implements Membership.
func (Standalone) Room() int64 { return 0 }

// Placement knows where clusters run, and passes changes of their credentials to that appliance. Every appliance of a group
// sees every Cluster, and only its holder writes its status.
type Placement struct {
	Membership
	Appliance string
	Objects   client.Client
}

// Runs reports whether a cluster is this appliance's, as far as its status says.
func (p *Placement) Runs(cluster *api.Cluster) bool {
	return cluster.Status.Appliance == p.Appliance || cluster.Status.Appliance == ""
}

// CheckRuns refuses what can be done only where a cluster runs, and says where that is.
func (p *Placement) CheckRuns(ctx context.Context, cluster *api.Cluster) error {
	if p.Runs(cluster) {
		return nil
	}
	holder, err := p.Holder(ctx, cluster.Status.Instance)
	if err != nil {
		return err
	}
	return holder.Refusal(cluster.Name)
}

// Refusal tells a user to give a command about a cluster to this holder.
func (h Holder) Refusal(cluster string) error {
	return refusal.New(http.StatusConflict, "cluster %s runs on appliance %s at %s: give this command there", cluster, h.Appliance, h.Address)
}

// Notify makes a cluster's holder reconcile it, unless it has been asked to already.
func (p *Placement) Notify(ctx context.Context, cluster *api.Cluster) error {
	if cluster.Annotations[reloadAnnotation] != "" {
		return nil
	}
	patch := fmt.Appendf(nil, `{"metadata":{"annotations":{%q:%q}}}`, reloadAnnotation, rand.Text())
	return p.Objects.Patch(ctx, cluster, client.RawPatch(types.MergePatchType, patch))
}

// Acknowledge tells the appliance that called Reload that this holder has read the credentials again.
func (p *Placement) Acknowledge(ctx context.Context, cluster *api.Cluster) {
	value := cluster.Annotations[reloadAnnotation]
	if value == "" {
		return
	}
	// The patch fails if there is a newer request by now, which brings another reconcile.
	const path = "/metadata/annotations/socialweb.computer~1records-changed"
	patch := fmt.Appendf(nil, `[{"op":"test","path":%q,"value":%q},{"op":"remove","path":%[1]q}]`, path, value)
	_ = p.Objects.Patch(ctx, cluster.DeepCopy(), client.RawPatch(types.JSONPatchType, patch))
}

// Reload returns nil once another appliance that runs the cluster has read its credentials again, or cannot be serving.
// It asks the database who that is, since the status lags behind a takeover.
func (p *Placement) Reload(ctx context.Context, cluster *api.Cluster) error {
	if cluster.Status.Instance == "" {
		return nil
	}
	var notified *api.Cluster
	for began := time.Now(); ; time.Sleep(pollInterval) {
		holder, err := p.Holder(ctx, cluster.Status.Instance)
		switch {
		case err != nil:
		// An appliance reads the records again before it serves under a new lease.
		case !holder.Alive, holder.Appliance == p.Appliance && notified == nil:
			return nil
		case notified == nil:
			notified = &api.Cluster{ObjectMeta: metav1.ObjectMeta{Namespace: cluster.Namespace, Name: cluster.Name}}
			err = p.Notify(ctx, notified)
		case time.Since(began) >= reloadTimeout:
			return apierrors.NewServiceUnavailable(fmt.Sprintf("the change is recorded, but appliance %s at %s, which runs cluster %s, has not confirmed it "+
				"within %s and may not follow it yet: give this command again, or there", holder.Appliance, holder.Address, cluster.Name, reloadTimeout))
		default:
			notified = new(api.Cluster)
			err = p.Objects.Get(ctx, client.ObjectKeyFromObject(cluster), notified)
		}
		if client.IgnoreNotFound(err) != nil {
			return fmt.Errorf("tell the appliance that runs the cluster: %w", err)
		}
		if notified.Annotations[reloadAnnotation] == "" {
			return nil
		}
	}
}
