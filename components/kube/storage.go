//go:build linux

package kube

import (
	"bytes"
	"context"
	"fmt"
	"slices"

	storage "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	apply "k8s.io/client-go/applyconfigurations/storage/v1"
)

const (
	fieldManager     = "berth"
	defaultClass     = "storageclass.kubernetes.io/is-default-class"
	betaDefaultClass = "storageclass.beta.kubernetes.io/is-default-class"
)

// registerDriver needs no VolumeAttachments, since the daemon itself decides from the pods which node may have a volume.
func (a *Access) registerDriver(ctx context.Context, options metav1.ApplyOptions) error {
	driver := apply.CSIDriver(VolumeDriver).WithSpec(apply.CSIDriverSpec().
		WithAttachRequired(false).WithPodInfoOnMount(true).WithFSGroupPolicy(storage.FileFSGroupPolicy))
	return failed("register the volume driver")(a.client.StorageV1().CSIDrivers().Apply(ctx, driver, options))
}

func (a *Access) offerVolumes(ctx context.Context) error {
	classes := a.client.StorageV1().StorageClasses()
	found, err := classes.List(ctx, metav1.ListOptions{})
	if err != nil {
		return fmt.Errorf("list the StorageClasses: %w", err)
	}
	create, demoteLocal := planClasses(found.Items)
	for _, class := range create {
		if _, err := classes.Create(ctx, class, metav1.CreateOptions{FieldManager: fieldManager}); err != nil {
			return fmt.Errorf("make the StorageClass %s: %w", class.Name, err)
		}
	}
	if !demoteLocal {
		return nil
	}
	patch := fmt.Appendf(nil, `{"metadata":{"annotations":{%q:null}}}`, defaultClass)
	return failed("change the default StorageClass")(classes.Patch(ctx, LocalClass, types.MergePatchType, patch, metav1.PatchOptions{FieldManager: fieldManager}))
}

// planClasses returns Berth's classes that are missing, in the order in which to make them. VolumeClass is the default unless the
// cluster's admin has chosen another, or none. It takes that over from a LocalClass that an earlier Berth made the default.
func planClasses(found []storage.StorageClass) (create []*storage.StorageClass, demoteLocal bool) {
	named := func(name string) *storage.StorageClass {
		if at := slices.IndexFunc(found, func(c storage.StorageClass) bool { return c.Name == name }); at >= 0 {
			return &found[at]
		}
		return nil
	}
	ours, local := named(VolumeClass), named(LocalClass)
	inherited := local != nil && isDefault(*local) && !defaultSetByAdmin(*local)
	if ours == nil {
		ours = &storage.StorageClass{ObjectMeta: metav1.ObjectMeta{Name: VolumeClass}, Provisioner: VolumeDriver, AllowVolumeExpansion: new(true)}
		chosen := local != nil && !inherited || slices.ContainsFunc(found, func(c storage.StorageClass) bool { return c.Name != LocalClass && isDefault(c) })
		if create = append(create, ours); !chosen {
			ours.Annotations = map[string]string{defaultClass: "true"}
		}
	}
	if local == nil {
		create = append(create, &storage.StorageClass{
			ObjectMeta: metav1.ObjectMeta{Name: LocalClass}, Provisioner: LocalProvisioner, VolumeBindingMode: new(storage.VolumeBindingWaitForFirstConsumer),
		})
	}
	return create, inherited && ours.Provisioner == VolumeDriver && isDefault(*ours)
}

func isDefault(class storage.StorageClass) bool {
	return class.Annotations[defaultClass] == "true" || class.Annotations[betaDefaultClass] == "true"
}

func defaultSetByAdmin(class storage.StorageClass) bool {
	return slices.ContainsFunc(class.ManagedFields, func(entry metav1.ManagedFieldsEntry) bool {
		return entry.Manager != fieldManager && entry.FieldsV1 != nil && bytes.Contains(entry.FieldsV1.GetRawBytes(), []byte("is-default-class"))
	})
}
