//go:build linux

package restore

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"

	"k8s.io/utils/ptr"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/validation"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/appliance/internal/backup"
	"github.com/berth/berth/appliance/internal/kubeversion"
	"github.com/berth/berth/appliance/internal/lifecycle"
	"github.com/berth/berth/appliance/internal/records"
	"github.com/berth/berth/components/kube"
	"github.com/berth/berth/internal/refusal"
)

// maxRevision leaves a restored store room to count on.
const maxRevision = 1 << 62

// A plan is a backup that was checked, and the cluster that it is to become.
type plan struct {
	records.Restore
	manifest *backup.Manifest
	// identity has the cluster's keys. Unless they are the backup's, copy is set.
	identity *kube.Identity
	copy     *kube.Copy
	// imagesOf is the instance whose loaded images a clone gets.
	imagesOf string
	// wanted is the object as it is created if none is replaced.
	wanted *api.Cluster
	// listedVolumes are those in the status of the cluster that is replaced.
	listedVolumes []api.ClusterVolume
}

func keyOf(r records.Restore) types.NamespacedName {
	return types.NamespacedName{Namespace: r.Namespace, Name: r.Name}
}

func conflict(format string, args ...any) error {
	return refusal.New(http.StatusConflict, format, args...)
}

func unusable(format string, args ...any) error {
	return apierrors.NewBadRequest(backup.ErrInvalid.Error() + ": " + fmt.Sprintf(format, args...))
}

// newPlan makes the refusals that follow from the backup alone. If owner is set, it must be the backup's.
func newPlan(record records.Restore, owner string, m *backup.Manifest) (*plan, error) {
	p := &plan{Restore: record, manifest: m}
	p.Namespace, p.Denies = m.Namespace, m.OwnerDenied
	var errVersion, errIdentity error
	p.Version, errVersion = api.ParseVersion(m.Version)
	p.identity, errIdentity = kube.ParseIdentity(m.Identity, m.Instance)
	if err := errors.Join(errVersion, errIdentity); err != nil {
		return nil, unusable("%v", err)
	}
	if m.Revision > maxRevision || len(validation.IsDNS1123Label(m.Namespace)) > 0 {
		return nil, unusable("its revision or its namespace is not one that Berth writes")
	}
	c := &api.Cluster{ObjectMeta: metav1.ObjectMeta{Namespace: p.Namespace, Name: p.Name, Labels: m.Labels, Finalizers: []string{lifecycle.Finalizer}}}
	spec := json.NewDecoder(bytes.NewReader(m.Spec))
	spec.DisallowUnknownFields()
	if err := spec.Decode(&c.Spec); err != nil {
		return nil, unusable("its spec is not one that this Berth knows (%v); run the newer Berth that wrote it", err)
	}
	if owner != "" && owner != c.Spec.Account {
		return nil, conflict("the backup is of a cluster of %.160s, and a restore keeps the owner: leave out --owner", c.Subject())
	}
	// The original's deleteAfter would count from now, and delete what someone has just asked to have back.
	p.wanted, c.Spec.Running, c.Spec.DeleteAfter = c, new(true), nil
	if c.Spec.Version != "" {
		c.Spec.Version = kubeversion.ForSpec(p.Version)
	}
	return p, nil
}

// createAs has the plan make a cluster where there is none.
func (p *plan) createAs(asked api.RestoreRequest) error {
	nodes := &p.wanted.Spec.Nodes
	if nodes.Local > 0 && asked.LocalNodes == nil {
		return conflict("the backup is of a cluster with local nodes, whose admin is root on the host: pass --local-nodes %d if you trust it, or else --local-nodes 0", nodes.Local)
	}
	// No token gains a cluster because a file says so.
	if nodes.Local = ptr.Deref(asked.LocalNodes, 0); nodes.Local > 0 {
		delete(p.wanted.Labels, api.TokenLabel)
	}
	if p.Name == p.manifest.Name || asked.KeepKeys {
		return nil
	}
	return p.restoreAsCopy(nil)
}

// checkReplacement lets a backup replace only a cluster with the same keys or one that was restored from the like, so that a wrong name or file destroys nothing.
// keys are the current cluster's, or nil if they are lost.
func (p *plan) checkReplacement(current *api.Cluster, keys *kube.Identity) error {
	if p.tookBackup(current) || keys != nil && keys.UserCA.Cert.Equal(p.identity.UserCA.Cert) || current.DeletionTimestamp != nil {
		return nil
	} else if current.Annotations[api.CopiedAnnotation] == fingerprint(p.identity) {
		return p.restoreAsCopy(keys)
	}
	return conflict("cluster %s exists, and the backup is of another one (%.63s, instance %.16s): choose a new name, or run `berth cluster delete %[1]s --wait` first",
		p.Name, p.manifest.Name, p.manifest.Instance)
}

func (p *plan) tookBackup(current *api.Cluster) bool {
	id := current.Status.Instance
	return id != "" && (id == p.manifest.Instance || current.HostLabel() == p.manifest.Instance)
}

// committed returns the object whose write makes the restore count. current is nil if no cluster has the name.
func (p *plan) committed(current *api.Cluster) (*api.Cluster, error) {
	next := p.wanted.DeepCopy()
	switch {
	case current == nil:
	case current.DeletionTimestamp != nil:
		return nil, conflict("cluster %s is being deleted: restore it when it is gone, or choose a new name", p.Name)
	case p.Replaces == "" || current.Status.Instance != p.Replaces || current.Annotations[api.RestoredAnnotation] != "":
		return nil, conflict("cluster %s was made or restored by someone else meanwhile: look at it, and try again", p.Name)
	case current.Status.Appliance != p.Appliance:
		return nil, conflict("cluster %s runs on appliance %s: restore it there", p.Name, current.Status.Appliance)
	default:
		// The cluster's gateway, its age and its way onto the host are not the backup's to change.
		spec, was := next.Spec, current.Spec
		spec.Nodes.Local = was.Nodes.Local
		spec.Gateway, spec.DeleteAfter, spec.StartRequests, spec.Version = was.Gateway, was.DeleteAfter, was.StartRequests, ""
		if was.Version != "" {
			spec.Version = kubeversion.ForSpec(p.Version)
		}
		next = current.DeepCopy()
		next.Spec = spec
	}
	metav1.SetMetaDataAnnotation(&next.ObjectMeta, api.RestoredAnnotation, p.Instance)
	return next, nil
}

// unusedInstance returns whichever of a restore's two instances the cluster does not have, which may be none. It is not
// final while the restore is committed and has yet to be finished.
func unusedInstance(r records.Restore, cluster *api.Cluster) (id string, final bool) {
	switch r.Instance {
	case cluster.Annotations[api.RestoredAnnotation]:
		return "", false
	case cluster.Status.Instance:
		return r.Replaces, true
	}
	return r.Instance, true
}
