//go:build linux

package restore

import (
	"context"
	"io"
	"net/http"
	"slices"
	"strings"

	"github.com/dustin/go-humanize"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/appliance/internal/backup"
	"github.com/berth/berth/appliance/internal/volumes"
	"github.com/berth/berth/components/volume/store"
)

// A volumeChange is what a restore does to a cluster's volumes on the appliance.
type volumeChange struct {
	// saved are the backup's, and present those of the instance that is replaced.
	saved   []backup.Volume
	present []store.Info
	// elsewhere are that instance's volumes which another appliance of the group may have. It removes them after the restore.
	elsewhere []api.ClusterVolume
}

// check refuses what no cluster here may have. A cluster that is over the limit already can go back to as much as it has.
func (c volumeChange) check(limit int64) error {
	var saved, present int64
	if len(c.saved) > max(volumes.MaxPerCluster, len(c.present)) {
		return conflict("the backup has %d volumes, and a cluster may have %d", len(c.saved), volumes.MaxPerCluster)
	}
	for _, v := range c.saved {
		if err := store.Spec(v).Check(); err != nil {
			return unusable("%v", err)
		}
		saved += v.Size
	}
	for _, v := range c.present {
		present += v.Size
	}
	if saved > max(limit, present) {
		return conflict("the backup's volumes have %s, and volumes.limit allows a cluster %s: raise it", humanize.IBytes(uint64(saved)), humanize.IBytes(uint64(limit)))
	}
	return nil
}

// losses names the volumes that the backup's take the place of, and those that nothing does.
func (c volumeChange) losses() (replaced, destroyed []string) {
	saved := func(name string) bool {
		return slices.ContainsFunc(c.saved, func(v backup.Volume) bool { return v.Name == name })
	}
	for _, v := range c.present {
		if saved(v.Name) {
			replaced = append(replaced, api.ClusterVolume{Name: v.Name, Claim: v.Claim}.String())
		}
	}
	for _, v := range c.elsewhere {
		if saved(v.Name) {
			replaced = append(replaced, v.String())
		} else {
			destroyed = append(destroyed, v.String())
		}
	}
	return replaced, destroyed
}

// checkVolumes makes the refusals that follow from volumes. Without consent, those include any loss of their data.
func (r *Restorer) checkVolumes(ctx context.Context, p *plan, saved []backup.Volume, consent bool, file io.Reader) (err error) {
	f, change := r.Finisher, volumeChange{saved: saved}
	if p.Replaces != "" {
		if change.present, err = f.Volumes.Of(p.Replaces).Store.List(); err != nil {
			return err
		}
	}
	if err := change.check(int64(f.Host.Config().Volumes.Limit)); err != nil || p.Replaces == "" || consent {
		return err
	}
	if f.Volumes.Shared {
		change.elsewhere = slices.DeleteFunc(p.listedVolumes, func(listed api.ClusterVolume) bool {
			return slices.ContainsFunc(change.present, func(v store.Info) bool { return v.Name == listed.Name })
		})
	}
	rented, err := f.Nodes.VolumesMissing(ctx, keyOf(p.Restore), func() (map[string]bool, error) { return volumesIn(file) })
	if err != nil {
		return err
	}
	replaced, destroyed := change.losses()
	if rented.Count > 0 {
		destroyed = append(destroyed, rented.String())
	}
	return volumesAtRisk(replaced, destroyed)
}

// volumesAtRisk returns nil if nothing is lost.
func volumesAtRisk(replaced, destroyed []string) error {
	var losses []string
	var causes []metav1.StatusCause
	if names := strings.Join(destroyed, ", "); names != "" {
		losses = append(losses, "the backup does not know these volumes, which would be destroyed: "+names)
		causes = append(causes, metav1.StatusCause{Type: api.ReasonVolumesAtRisk, Message: names})
	}
	if names := strings.Join(replaced, ", "); names != "" {
		losses = append(losses, "these volumes would lose all that was written since the backup: "+names)
		causes = append(causes, metav1.StatusCause{Type: api.CauseVolumesReplaced, Message: names})
	}
	if losses == nil {
		return nil
	}
	return &apierrors.StatusError{ErrStatus: metav1.Status{
		Status: metav1.StatusFailure, Code: http.StatusConflict, Reason: api.ReasonVolumesAtRisk, Details: &metav1.StatusDetails{Causes: causes},
		Message: strings.Join(losses, "; ") + "; copy their data off first, or set deleteVolumes=true",
	}}
}

// volumesIn returns the names of a backup's PersistentVolumes.
func volumesIn(from io.Reader) (map[string]bool, error) {
	file, err := backup.NewReader(from)
	if err != nil {
		return nil, err
	}
	names := map[string]bool{}
	for {
		o, err := file.Object()
		if o == nil || err != nil {
			return names, err
		}
		if name, ok := strings.CutPrefix(o.Key, backup.VolumeKeys); ok {
			names[name] = true
		}
	}
}

// importVolumes reads the rest of a backup. If it succeeds, the whole file was right.
func importVolumes(into *store.Store, from *backup.Archive) error {
	for _, v := range from.Volumes {
		if err := into.Import(store.Spec(v), from.Fill); err != nil {
			return err
		}
	}
	return nil
}
