//go:build linux

package export

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"slices"
	"strings"

	core "k8s.io/api/core/v1"
	"k8s.io/client-go/kubernetes/scheme"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/appliance/internal/backup"
	"github.com/berth/berth/components/kine"
	"github.com/berth/berth/components/kube"
	"github.com/berth/berth/components/volume/store"
	"github.com/berth/berth/internal/refusal"
)

// This compiles only while a snapshot's chunks have the size of a backup's.
var _ [backup.ChunkSize]byte = [store.ChunkSize]byte{}

var errNewVolume = errors.New("a volume was made while the backup began: try again")

// Nodes is what backups need of package nodes.
type Nodes interface {
	SnapshotVolumes(ctx context.Context, instance string) (*store.Snapshot, error)
}

// A volumeSnapshot is a cluster's volumes at one instant, just before the one at which its objects are read.
type volumeSnapshot struct {
	exporter *Exporter
	cluster  *api.Cluster
	// found is what the store had before the snapshot, which is nil if that was nothing.
	found    []store.Info
	snapshot *store.Snapshot
}

func (e *Exporter) snapshotVolumes(ctx context.Context, cluster *api.Cluster) (v *volumeSnapshot, err error) {
	v = &volumeSnapshot{exporter: e, cluster: cluster}
	if v.found, err = v.list(); err != nil || len(v.found) == 0 {
		return v, err
	}
	if err := v.checkHere(); err != nil {
		return nil, err
	}
	if v.snapshot, err = e.Nodes.SnapshotVolumes(ctx, cluster.Status.Instance); err != nil {
		return nil, notWhole(err)
	}
	return v, nil
}

func (v *volumeSnapshot) list() ([]store.Info, error) {
	if v.cluster.Status.Instance == "" {
		return nil, nil
	}
	return v.exporter.Volumes.Of(v.cluster.Status.Instance).Store.List()
}

// checkHere refuses the volumes that another appliance serves, since only the one that writes them can hold them still.
func (v *volumeSnapshot) checkHere() error {
	if at := v.cluster.Status.Appliance; at != "" && at != v.exporter.Appliance {
		return refusal.New(http.StatusConflict, "cluster %s has volumes, and runs on appliance %s: back it up there, or pass --without-volumes", v.cluster.Name, at)
	}
	return nil
}

// notWhole fails the backup. One that went on would look whole, and in a schedule push out the last good copy of the volume.
func notWhole(cause error) error {
	return refusal.New(http.StatusConflict, "%v; no backup is taken without it, unless you run `berth cluster backup --without-volumes`", cause)
}

// check refuses a PersistentVolume whose volume the snapshot lacks, or has in a damaged state. It passes any other object.
func (v *volumeSnapshot) check(object kine.Object) error {
	name, needed := volumeNeededBy(object)
	if !needed {
		return nil
	}
	if err := v.checkHere(); err != nil {
		return err
	}
	named := func(info store.Info) bool { return info.Name == name }
	if at := slices.IndexFunc(v.found, named); at >= 0 && v.found[at].Damage != nil {
		return notWhole(fmt.Errorf("the volume %s cannot be backed up: %w", name, v.found[at].Damage))
	}
	if slices.ContainsFunc(v.images(), func(image *store.Image) bool { return image.Name == name }) {
		return nil
	}
	if now, err := v.list(); err != nil {
		return err
	} else if slices.ContainsFunc(now, named) {
		return errNewVolume
	}
	return notWhole(fmt.Errorf("the volume %.63q cannot be backed up: %w: restore a backup, or delete the PersistentVolume %s",
		name, store.ErrMissing, strings.TrimPrefix(object.Key, backup.VolumeKeys)))
}

// volumeNeededBy leaves out a PersistentVolume that is being reclaimed, whose volume goes first.
func volumeNeededBy(object kine.Object) (name string, needed bool) {
	var pv core.PersistentVolume
	if !strings.HasPrefix(object.Key, backup.VolumeKeys) {
		return "", false
	}
	// What does not decode is no PersistentVolume to the cluster either.
	_, _, err := scheme.Codecs.UniversalDeserializer().Decode(object.Value, nil, &pv)
	if err != nil || pv.Spec.CSI == nil || pv.Spec.CSI.Driver != kube.VolumeDriver {
		return "", false
	}
	released := pv.Status.Phase == core.VolumeReleased && pv.Spec.PersistentVolumeReclaimPolicy == core.PersistentVolumeReclaimDelete
	return pv.Spec.CSI.VolumeHandle, !released && (pv.DeletionTimestamp == nil || pv.Status.Phase == core.VolumeBound)
}

func (v *volumeSnapshot) images() []*store.Image {
	if v.snapshot == nil {
		return nil
	}
	return v.snapshot.Images
}

func (v *volumeSnapshot) disks(ctx context.Context) (disks []backup.Disk) {
	for _, image := range v.images() {
		disks = append(disks, backup.Disk{Volume: backup.Volume(image.Spec), Each: func(visit func(int64, []byte) error) error {
			err := image.Each(func(offset int64, data []byte) error {
				if err := context.Cause(ctx); err != nil {
					return err
				}
				return visit(offset, data)
			})
			if err != nil {
				return err
			}
			return v.checkUnmoved(ctx)
		}})
	}
	return disks
}

// checkUnmoved fails after a takeover or a restore, when a server that does not know the snapshot may have written to the disks.
func (v *volumeSnapshot) checkUnmoved(ctx context.Context) error {
	now := new(api.Cluster)
	if err := v.exporter.Objects.Get(ctx, client.ObjectKeyFromObject(v.cluster), now); err != nil {
		return fmt.Errorf("read the cluster: %w", err)
	}
	if was := v.cluster.Status; now.Status.Instance != was.Instance || now.Status.Appliance != was.Appliance {
		return refusal.New(http.StatusConflict, "cluster %s was replaced or taken over meanwhile: try again", now.Name)
	}
	return nil
}

func (v *volumeSnapshot) close() {
	if v.snapshot != nil {
		v.snapshot.Close()
	}
}
