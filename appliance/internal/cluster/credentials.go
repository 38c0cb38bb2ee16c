//go:build linux

package cluster

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/http"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/appliance/internal/front"
	"github.com/berth/berth/appliance/internal/records"
	"github.com/berth/berth/components/kube"
	"github.com/berth/berth/components/pki"
)

// refusal is the error of a request that the cluster's state does not allow.
func refusal(format string, args ...any) error {
	return &apierrors.StatusError{ErrStatus: metav1.Status{
		Status: metav1.StatusFailure, Code: http.StatusConflict, Reason: metav1.StatusReasonConflict, Message: fmt.Sprintf(format, args...),
	}}
}

// Issue returns a new kubeconfig for a cluster's owner. With a ttl of zero it lasts until it is revoked.
func (r *Reconciler) Issue(ctx context.Context, key types.NamespacedName, ttl time.Duration) (api.Kubeconfig, error) {
	issued := make(chan api.Kubeconfig, 1)
	err := r.askAnywhere(ctx, key, func(ctx context.Context, p *pass) error {
		if p.cluster.DeletionTimestamp != nil {
			return refusal("cluster %s is being deleted", key.Name)
		}
		prepare := p.prepare
		if p.elsewhere() {
			prepare = p.relay
		}
		if err := errors.Join(prepare(ctx), p.readDeny(ctx)); err != nil {
			return err
		}
		if p.denied {
			return refusal("the owner of cluster %s was revoked", key.Name)
		} else if p.in.identity == nil {
			return refusal("cluster %s has no keys yet: try again in a moment", key.Name)
		}
		kubeconfig, err := p.issue(ctx, ttl)
		issued <- kubeconfig
		return err
	})
	if err != nil {
		return api.Kubeconfig{}, err
	}
	return <-issued, nil
}

func (p *pass) issue(ctx context.Context, ttl time.Duration) (api.Kubeconfig, error) {
	in := p.in
	record := api.Credential{Subject: p.cluster.Subject(), CreatedAt: time.Now()}
	leaf := pki.Leaf{Name: record.Subject, Groups: []string{kube.OwnersGroup}, NotAfter: pki.Forever()}
	if ttl != 0 {
		leaf.NotAfter = record.CreatedAt.Add(ttl).Truncate(time.Second)
		record.NotAfter = &leaf.NotAfter
	}
	pair, err := in.identity.UserCA.Issue(leaf)
	if err != nil {
		return api.Kubeconfig{}, err
	}
	record.Serial = pki.Serial(pair.Cert)
	text, err := pki.Kubeconfig{Name: p.cluster.Name, Server: p.url(), ServerCA: in.identity.ServerCA, Client: pair}.Marshal()
	if err != nil {
		return api.Kubeconfig{}, fmt.Errorf("write the kubeconfig: %w", err)
	}
	in.admission.Lock()
	if err = p.Records.AddCredential(ctx, in.id, record); err == nil && in.front != nil {
		in.front.Admit(record.Serial)
	}
	in.admission.Unlock()
	if err == nil && p.elsewhere() {
		err = p.tellHolder(ctx, p.cluster)
	}
	if errors.Is(err, records.ErrTooManyCredentials) {
		err = refusal("%v", err)
	}
	return api.Kubeconfig{Serial: record.Serial, Kubeconfig: string(text)}, err
}

// Revoke ends a kubeconfig and its open requests. It waits for no pass.
func (r *Reconciler) Revoke(ctx context.Context, cluster *api.Cluster, serial string) (api.Credential, error) {
	// A record that says revoked must not be left with a front that was never told.
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), passTimeout)
	defer cancel()
	revoked, err := r.Records.Revoke(ctx, cluster.Status.Instance, serial)
	if errors.Is(err, records.ErrNoCredential) {
		return revoked, err
	}
	return revoked, cmp.Or(err, r.tellFront(ctx, cluster, func(f *front.Front) { f.Revoke(serial) }))
}

// RevokeAll ends every kubeconfig of a cluster.
func (r *Reconciler) RevokeAll(ctx context.Context, cluster *api.Cluster) error {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), passTimeout)
	defer cancel()
	serials, err := r.validSerials(ctx, cluster.Status.Instance)
	// With none left the holder is told all the same, since this may repeat a call that it did not confirm.
	for _, serial := range serials {
		_, errRevoke := r.Records.Revoke(ctx, cluster.Status.Instance, serial)
		err = cmp.Or(err, errRevoke)
	}
	return cmp.Or(err, r.tellFront(ctx, cluster, func(f *front.Front) {
		for _, serial := range serials {
			f.Revoke(serial)
		}
	}))
}

// tellFront passes on a change of the records. A front that opens later reads them itself.
func (r *Reconciler) tellFront(ctx context.Context, cluster *api.Cluster, tell func(*front.Front)) error {
	r.withInstance(cluster, func(in *instance) { in.withFront(tell) })
	return r.tellHolder(ctx, cluster)
}

func (r *Reconciler) withInstance(cluster *api.Cluster, use func(*instance)) {
	if in := r.instanceAt(client.ObjectKeyFromObject(cluster)); in != nil && in.id == cluster.Status.Instance {
		use(in)
	}
}
