package volumemove

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"

	core "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	typed "k8s.io/client-go/kubernetes/typed/core/v1"
	"k8s.io/client-go/util/retry"
	volumes "k8s.io/component-helpers/storage/volume"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/components/kube"
)

// finalizer keeps the old claim's name taken, so that no StatefulSet makes an empty claim in its place.
const finalizer = api.Group + "/moving"

var (
	errReplaced = errors.New("the claim was deleted meanwhile")
	errCopyGone = errors.New("the copy was deleted before the move had finished")
)

func (m *move) claims() typed.PersistentVolumeClaimInterface {
	return m.client.CoreV1().PersistentVolumeClaims(m.Claim.Namespace)
}

// An editor is a client of one kind of object.
type editor[T any] interface {
	Get(context.Context, string, metav1.GetOptions) (T, error)
	Update(context.Context, T, metav1.UpdateOptions) (T, error)
}

// edit changes an object as it is now.
func edit[T any](ctx context.Context, client editor[T], name string, change func(T) error) error {
	return retry.RetryOnConflict(retry.DefaultBackoff, func() error {
		object, err := client.Get(ctx, name, metav1.GetOptions{})
		if err == nil {
			err = change(object)
		}
		if err == nil {
			_, err = client.Update(ctx, object, metav1.UpdateOptions{})
		}
		return err
	})
}

// setPolicy leaves a volume alone that has gone, or that is another claim's by now.
func (m *move) setPolicy(ctx context.Context, claim *core.PersistentVolumeClaim, policy core.PersistentVolumeReclaimPolicy) error {
	err := edit(ctx, m.client.CoreV1().PersistentVolumes(), claim.Spec.VolumeName, func(volume *core.PersistentVolume) error {
		if ref := volume.Spec.ClaimRef; ref != nil && ref.UID == claim.UID {
			volume.Spec.PersistentVolumeReclaimPolicy = policy
		}
		return nil
	})
	if err != nil && !apierrors.IsNotFound(err) {
		return fmt.Errorf("set the reclaim policy of %s to %s: %w", claim.Spec.VolumeName, policy, err)
	}
	return nil
}

// hold deletes the claim, but keeps it and its data. It returns the claim as it then is.
func (m *move) hold(ctx context.Context, claim *core.PersistentVolumeClaim) (*core.PersistentVolumeClaim, error) {
	m.step("closing the old claim to pods")
	if m.journal.Claim == nil {
		volume, err := m.client.CoreV1().PersistentVolumes().Get(ctx, claim.Spec.VolumeName, metav1.GetOptions{})
		if err != nil {
			return nil, fmt.Errorf("read the claim's volume: %w", err)
		}
		m.journal.Claim, m.journal.Policy = claim, volume.Spec.PersistentVolumeReclaimPolicy
	}
	if err := m.journal.save(ctx); err != nil {
		return nil, err
	}
	if err := m.setPolicy(ctx, claim, core.PersistentVolumeReclaimRetain); err != nil {
		return nil, err
	}
	err := edit(ctx, m.claims(), claim.Name, func(now *core.PersistentVolumeClaim) error {
		if now.UID != claim.UID {
			return errReplaced
		}
		if !slices.Contains(now.Finalizers, finalizer) {
			now.Finalizers = append(now.Finalizers, finalizer)
		}
		return nil
	})
	if err == nil {
		err = m.claims().Delete(ctx, claim.Name, *metav1.NewPreconditionDeleteOptions(string(claim.UID)))
	}
	if err == nil {
		claim, err = m.claims().Get(ctx, claim.Name, metav1.GetOptions{})
	}
	if err != nil {
		return nil, fmt.Errorf("close the claim to pods: %w", err)
	}
	return claim, nil
}

// switchVolumes gives the claim's name to the copy. Until a claim is bound to that, both volumes are retained.
func (m *move) switchVolumes(ctx context.Context) (Result, error) {
	m.step("binding the claim to the copy")
	claim, err := m.bind(ctx)
	if err == nil {
		err = m.setPolicy(ctx, claim, m.journal.Policy)
	}
	if err == nil {
		err = m.setPolicy(ctx, m.journal.Claim, m.journal.Policy)
	}
	if err == nil {
		err = m.journal.remove(ctx)
	}
	if err != nil {
		return Result{}, unfinished(err)
	}
	result := Result{Moved: true, Claim: claim}
	if m.journal.Policy != core.PersistentVolumeReclaimDelete {
		result.Retained = m.journal.Claim.Spec.VolumeName
	}
	return result, nil
}

func (m *move) bind(ctx context.Context) (claim *core.PersistentVolumeClaim, err error) {
	target, err := m.reserve(ctx)
	if errors.Is(err, errCopyGone) {
		m.journal.Target = ""
		return nil, errors.Join(err, m.journal.save(ctx))
	} else if err != nil {
		return nil, err
	}
	if err := m.deleteStaging(ctx, m.journal.name); err != nil {
		return nil, err
	}
	old := m.journal.Claim
	err = m.await(ctx, func() (string, error) {
		claim, err = m.claims().Get(ctx, old.Name, metav1.GetOptions{})
		switch {
		case apierrors.IsNotFound(err):
			if _, err := m.claims().Create(ctx, successor(old, target), metav1.CreateOptions{}); err != nil && !apierrors.IsAlreadyExists(err) {
				return "", fmt.Errorf("create the new claim: %w", err)
			}
		case err != nil:
			return "", fmt.Errorf("read the claim: %w", err)
		case claim.UID == old.UID:
			return fmt.Sprintf("the old claim to go, which has the finalizers %v", claim.Finalizers), m.removeFinalizer(ctx, claim)
		case claim.Spec.VolumeName != "" && claim.Spec.VolumeName != target.Name:
			return "", fmt.Errorf("something has made another claim %s, with the volume %s: stop its pods and delete it", m.Claim, claim.Spec.VolumeName)
		case claim.Status.Phase == core.ClaimBound:
			return "", nil
		}
		return "the new claim to be bound to " + target.Name, nil
	})
	return claim, err
}

// reserve takes the copy from the staging claim, for whichever claim next has the old one's name.
func (m *move) reserve(ctx context.Context) (target *core.PersistentVolume, err error) {
	err = edit(ctx, m.client.CoreV1().PersistentVolumes(), m.journal.Target, func(volume *core.PersistentVolume) error {
		if target = volume; volume.DeletionTimestamp != nil || volume.Status.Phase == core.VolumeReleased {
			return errCopyGone
		}
		if ref := volume.Spec.ClaimRef; ref == nil || ref.Namespace != m.Claim.Namespace || ref.Name != m.Claim.Name {
			volume.Spec.ClaimRef = &core.ObjectReference{APIVersion: "v1", Kind: "PersistentVolumeClaim", Namespace: m.Claim.Namespace, Name: m.Claim.Name}
			volume.Spec.AccessModes, volume.Spec.PersistentVolumeReclaimPolicy = accessModes(m.journal.Claim), core.PersistentVolumeReclaimRetain
		}
		return nil
	})
	if apierrors.IsNotFound(err) {
		err = errCopyGone
	}
	if err != nil {
		return nil, fmt.Errorf("reserve the copy for the claim: %w", err)
	}
	return target, nil
}

// removeFinalizer leaves a conflict to the next look.
func (m *move) removeFinalizer(ctx context.Context, claim *core.PersistentVolumeClaim) error {
	at := slices.Index(claim.Finalizers, finalizer)
	if at < 0 {
		return nil
	}
	claim.Finalizers = slices.Delete(claim.Finalizers, at, at+1)
	if _, err := m.claims().Update(ctx, claim, metav1.UpdateOptions{}); err != nil && !apierrors.IsConflict(err) && !apierrors.IsNotFound(err) {
		return fmt.Errorf("remove the old claim: %w", err)
	}
	return nil
}

func accessModes(old *core.PersistentVolumeClaim) []core.PersistentVolumeAccessMode {
	if slices.ContainsFunc(old.Spec.AccessModes, isShared) {
		return []core.PersistentVolumeAccessMode{core.ReadWriteOnce}
	}
	return old.Spec.AccessModes
}

// successor keeps the request where it can, so that the manifest which made the old claim still applies.
func successor(old *core.PersistentVolumeClaim, target *core.PersistentVolume) *core.PersistentVolumeClaim {
	annotations := map[string]string{}
	maps.Copy(annotations, old.Annotations)
	for _, key := range []string{volumes.AnnBindCompleted, volumes.AnnBoundByController, volumes.AnnSelectedNode, volumes.AnnBetaStorageProvisioner, core.BetaStorageClassAnnotation} {
		delete(annotations, key)
	}
	annotations[volumes.AnnStorageProvisioner] = kube.VolumeDriver
	resources := *old.Spec.Resources.DeepCopy()
	if size := target.Spec.Capacity.Storage(); size.Cmp(*resources.Requests.Storage()) < 0 {
		resources.Requests[core.ResourceStorage] = *size
	}
	return &core.PersistentVolumeClaim{
		ObjectMeta: metav1.ObjectMeta{Name: old.Name, Labels: old.Labels, Annotations: annotations, OwnerReferences: old.OwnerReferences},
		Spec:       core.PersistentVolumeClaimSpec{AccessModes: accessModes(old), Resources: resources, StorageClassName: new(kube.VolumeClass), VolumeName: target.Name},
	}
}

func unfinished(err error) error {
	return fmt.Errorf("%w; the move has begun and no data is lost: run this command again to finish it", err)
}
