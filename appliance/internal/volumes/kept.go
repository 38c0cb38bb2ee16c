//go:build linux

package volumes

import (
	"context"
	"fmt"
	"net/http"
	"slices"

	core "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/components/kube"
	"github.com/berth/berth/internal/refusal"
)

// Kept deletes the volumes that no PersistentVolume names, for the operator and for tenants.
type Kept struct {
	Volumes   *Service
	Placement interface {
		CheckRuns(context.Context, *api.Cluster) error
	}
	Instances interface {
		// Client returns nil unless the control plane is awake.
		Client(instance string) kubernetes.Interface
		Enqueue(cluster client.ObjectKey)
	}
}

// DeleteVolume refuses a volume that is not kept, since a PersistentVolume's reclaim policy decides about that.
func (k Kept) DeleteVolume(ctx context.Context, cluster *api.Cluster, name string) error {
	if err := k.Placement.CheckRuns(ctx, cluster); err != nil {
		return err
	}
	at := slices.IndexFunc(cluster.Status.Volumes, func(v api.ClusterVolume) bool { return v.Name == name })
	if at < 0 {
		return refusal.New(http.StatusNotFound, "cluster %s has no volume %.80q: `berth volume list %[1]s` shows those that it has", cluster.Name, name)
	}
	v := cluster.Status.Volumes[at]
	// The status may be older than a PersistentVolume that has just taken the volume back.
	if tenant := k.Instances.Client(cluster.Status.Instance); v.Kept && tenant != nil {
		all, err := tenant.CoreV1().PersistentVolumes().List(ctx, metav1.ListOptions{})
		if err != nil {
			return fmt.Errorf("look for the volume's PersistentVolume: %w", err)
		}
		v.Kept = !slices.ContainsFunc(all.Items, func(pv core.PersistentVolume) bool {
			return pv.Spec.CSI != nil && pv.Spec.CSI.Driver == kube.VolumeDriver && pv.Spec.CSI.VolumeHandle == name
		})
	}
	if err := v.CheckKept(); err != nil {
		return refusal.New(http.StatusConflict, "%v", err)
	}
	defer k.Instances.Enqueue(client.ObjectKeyFromObject(cluster))
	return k.Volumes.Of(cluster.Status.Instance).Store.Delete(name)
}
