//go:build linux

package cluster

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/validation"
	"k8s.io/client-go/util/retry"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/appliance/internal/backup"
	"github.com/berth/berth/appliance/internal/records"
	"github.com/berth/berth/components/kube"
	"github.com/berth/berth/components/vault"
)

// maxRevision leaves a restored store room to count on.
const maxRevision = 1 << 62

// A restore is a backup that was checked, and the cluster that it is to become.
type restore struct {
	records.Restore
	r        *Reconciler
	manifest *backup.Manifest
	identity *kube.Identity
	// wanted is the object as it is created if none is replaced.
	wanted *api.Cluster
}

func (s *restore) key() types.NamespacedName { return keyOfRestore(s.Restore) }

func keyOfRestore(s records.Restore) types.NamespacedName {
	return types.NamespacedName{Namespace: s.Namespace, Name: s.Name}
}

func unusable(format string, args ...any) error {
	return apierrors.NewBadRequest(backup.ErrInvalid.Error() + ": " + fmt.Sprintf(format, args...))
}

// planRestore makes every refusal that it can foresee, and changes nothing.
func (r *Reconciler) planRestore(ctx context.Context, name, owner string, m *backup.Manifest) (*restore, error) {
	s := &restore{r: r, manifest: m, Restore: records.Restore{
		Instance: newInstanceID(), Appliance: r.Appliance, Namespace: m.Namespace, Name: name, Denies: m.OwnerDenied,
	}}
	var errVersion, errIdentity error
	s.Version, errVersion = api.ParseVersion(m.Version)
	s.identity, errIdentity = kube.ParseIdentity(m.Identity, m.Instance)
	if err := errors.Join(errVersion, errIdentity); err != nil {
		return nil, unusable("%v", err)
	}
	if m.Revision > maxRevision || len(validation.IsDNS1123Label(m.Namespace)) > 0 {
		return nil, unusable("its revision or its namespace is not one that Berth writes")
	}
	if err := s.describe(ctx); err != nil {
		return nil, err
	}
	if owner != "" && owner != s.wanted.Spec.Account {
		return nil, refusal("the backup is of a cluster of %.160s, and a restore keeps the owner: leave out --owner", s.wanted.Subject())
	}
	current := new(api.Cluster)
	err := r.Objects.Get(ctx, s.key(), current)
	if err == nil {
		err = s.planReplacement(ctx, current)
	}
	if client.IgnoreNotFound(err) != nil {
		return nil, err
	}
	return s, s.commit(ctx, client.NewDryRunClient(r.Objects))
}

// describe makes the object from the backup's spec.
func (s *restore) describe(ctx context.Context) error {
	c := &api.Cluster{ObjectMeta: metav1.ObjectMeta{Namespace: s.Namespace, Name: s.Name, Labels: s.manifest.Labels, Finalizers: []string{finalizer}}}
	spec := json.NewDecoder(bytes.NewReader(s.manifest.Spec))
	spec.DisallowUnknownFields()
	if err := spec.Decode(&c.Spec); err != nil {
		return unusable("its spec is not one that this Berth knows (%v); run the newer Berth that wrote it", err)
	}
	// A time to live was the original's. It would count from now, and delete what someone has just asked to have back.
	s.wanted, c.Spec.Running, c.Spec.DeleteAfter = c, new(true), nil
	if c.Spec.Version != "" {
		c.Spec.Version = s.Version
	}
	if c.Spec.Gateway.Name == "" {
		return nil
	}
	err := s.r.Objects.Get(ctx, client.ObjectKey(c.Spec.Gateway), new(api.Gateway))
	if apierrors.IsNotFound(err) {
		// With no gateway here, it is a cluster that the operator made for the account.
		c.Spec.Gateway, c.Spec.PublishInfra = api.GatewayRef{}, false
		metav1.SetMetaDataLabel(&c.ObjectMeta, api.OperatorLabel, "true")
	}
	return client.IgnoreNotFound(err)
}

// planReplacement lets a backup replace only a cluster with the same keys, so that a wrong name or file destroys nothing.
func (s *restore) planReplacement(ctx context.Context, current *api.Cluster) error {
	id := current.Status.Instance
	same := id != "" && (id == s.manifest.Instance || current.HostLabel() == s.manifest.Instance)
	if !same && id != "" {
		bundle, err := s.r.Vault.Get(ctx, BundlePath(id))
		if err != nil && !errors.Is(err, vault.ErrNotFound) {
			return err
		}
		identity, err := kube.ParseIdentity(bundle, id)
		same = err == nil && identity.UserCA.Cert.Equal(s.identity.UserCA.Cert)
	}
	if !same && current.DeletionTimestamp == nil {
		return refusal("cluster %s exists, and the backup is of another one (%.63s, instance %.16s): choose a new name, or run `berth cluster delete %[1]s --wait` first",
			s.Name, s.manifest.Name, s.manifest.Instance)
	}
	lease, err := s.r.Records.Instance(ctx, id)
	s.Replaces, s.Port = id, lease.Port
	return err
}

// commit is the one write that makes a restore count.
func (s *restore) commit(ctx context.Context, objects client.Client) error {
	return retry.RetryOnConflict(retry.DefaultBackoff, func() error {
		c := new(api.Cluster)
		switch err := objects.Get(ctx, s.key(), c); {
		case apierrors.IsNotFound(err) && s.Replaces == "":
			c = s.wanted.DeepCopy()
			metav1.SetMetaDataAnnotation(&c.ObjectMeta, api.RestoredAnnotation, s.Instance)
			return objects.Create(ctx, c)
		case err != nil:
			return err
		case c.DeletionTimestamp != nil:
			return refusal("cluster %s is being deleted: restore it when it is gone, or choose a new name", s.Name)
		case s.Replaces == "" || c.Status.Instance != s.Replaces || c.Annotations[api.RestoredAnnotation] != "":
			return refusal("cluster %s was made or restored by someone else meanwhile: look at it, and try again", s.Name)
		case c.Status.Appliance != s.Appliance:
			return refusal("cluster %s runs on appliance %s: restore it there", s.Name, c.Status.Appliance)
		}
		// What ties the object to its place and its age is not the backup's to change.
		spec := *s.wanted.Spec.DeepCopy()
		spec.Gateway, spec.DeleteAfter, spec.StartRequests, spec.Version = c.Spec.Gateway, c.Spec.DeleteAfter, c.Spec.StartRequests, ""
		if c.Spec.Version != "" {
			spec.Version = s.Version
		}
		c.Spec = spec
		metav1.SetMetaDataAnnotation(&c.ObjectMeta, api.RestoredAnnotation, s.Instance)
		return objects.Update(ctx, c)
	})
}
