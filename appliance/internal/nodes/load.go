//go:build linux

package nodes

import (
	"context"
	"errors"
	"fmt"
	"io"
	"path/filepath"
	"runtime"
	"slices"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/utils/ptr"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/appliance/internal/nodes/images"
	"github.com/berth/berth/appliance/internal/nodes/inventory"
	"github.com/berth/berth/appliance/internal/nodes/view"
	"github.com/berth/berth/internal/sleep"
)

// Images keeps the image archives that a cluster's nodes import.
type Images struct {
	appliance string
	store     *inventory.Store
	instances *Instances
	hub       linkHub
}

func (i *Images) archivesOf(cluster *api.Cluster) (*images.Store, error) {
	if cluster.DeletionTimestamp != nil || cluster.Status.Instance == "" {
		return nil, apierrors.NewBadRequest(fmt.Sprintf("cluster %s is being deleted, or is only just being made: try again once it is listed", cluster.Name))
	}
	return &i.instances.get(cluster.Status.Instance).images, nil
}

// List returns the archives that a cluster's nodes import.
func (i *Images) List(cluster *api.Cluster) (list api.ImageList, err error) {
	archives, err := i.archivesOf(cluster)
	if err == nil {
		list.Items, err = archives.List()
	}
	return list, err
}

// Unload keeps an image from future nodes.
func (i *Images) Unload(cluster *api.Cluster, name string) error {
	archives, err := i.archivesOf(cluster)
	if err != nil {
		return err
	}
	defer i.instances.Enqueue(client.ObjectKeyFromObject(cluster))
	if err = archives.Remove(name); errors.Is(err, images.ErrNotFound) {
		err = apierrors.NewBadRequest(fmt.Sprintf("cluster %s has no image %.200q: `berth cluster images %[1]s` lists them", cluster.Name, name))
	} else if errors.Is(err, images.ErrClosed) {
		err = errInterrupted(cluster)
	}
	return err
}

// Load stores an archive, and returns once each node that is ready and linked has imported it.
func (i *Images) Load(ctx context.Context, cluster *api.Cluster, archive io.Reader, name string) (api.Image, error) {
	archives, err := i.archivesOf(cluster)
	if err != nil {
		return api.Image{}, err
	}
	image, err := archives.Add(archive, images.Options{Name: name, Architectures: i.architectures(cluster)})
	switch {
	case errors.Is(err, images.ErrRefused):
		return image, apierrors.NewBadRequest(err.Error())
	case errors.Is(err, images.ErrClosed):
		return image, errInterrupted(cluster)
	case err != nil:
		return image, err
	}
	i.instances.Enqueue(client.ObjectKeyFromObject(cluster))
	for {
		if done, err := i.imported(ctx, cluster, image); done || err != nil {
			return image, err
		}
		if !sleep.For(ctx, batchDelay) {
			return image, ctx.Err()
		}
	}
}

// architectures returns the host's, which new nodes are taken to have, and those of the cluster's present nodes.
func (i *Images) architectures(cluster *api.Cluster) []string {
	found := []string{runtime.GOARCH}
	if a := i.instances.find(cluster.Status.Instance).attached.Load(); a != nil {
		v, _ := a.watcher.View() // the host's will do
		for _, node := range ptr.Deref(v, view.View{}).Nodes {
			if node.Architecture != "" && !slices.Contains(found, node.Architecture) {
				found = append(found, node.Architecture)
			}
		}
	}
	return found
}

// Copy gives an instance that nothing uses yet the archives of another.
func (i *Images) Copy(from, to string) error {
	return i.instances.get(from).images.CopyTo(filepath.Join(i.instances.dir, to, "images"))
}

func errInterrupted(cluster *api.Cluster) error {
	return apierrors.NewBadRequest(fmt.Sprintf("cluster %s was restored, deleted or moved meanwhile, and the change to its images is not kept: "+
		"repeat it once `berth cluster get %[1]s` shows the cluster as Ready", cluster.Name))
}

// imported reports whether a load is over. It reads the cluster again, since that may have changed during the upload or the wait.
func (i *Images) imported(ctx context.Context, before *api.Cluster, image api.Image) (bool, error) {
	key, cluster, id := client.ObjectKeyFromObject(before), new(api.Cluster), images.LoadID(image)
	switch err := i.store.Objects.Get(ctx, key, cluster); {
	case client.IgnoreNotFound(err) != nil:
		return false, fmt.Errorf("the archive is stored, but its cluster cannot be read: %w", err)
	case err != nil || cluster.UID != before.UID || cluster.DeletionTimestamp != nil || runsElsewhere(cluster, i.appliance):
		return false, errInterrupted(before)
	case restoring(cluster):
		return false, nil
	}
	stored, err := i.instances.get(cluster.Status.Instance).images.List()
	if err != nil {
		return false, err
	}
	if !slices.ContainsFunc(stored, func(other api.Image) bool { return images.LoadID(other) == id }) {
		if cluster.Status.Instance != before.Status.Instance {
			return false, errInterrupted(before)
		}
		// A newer load or an unload has taken it away, or a restore has just moved it along with the others.
		return true, nil
	}
	claims, err := i.store.Claims(ctx, key)
	if err != nil {
		return false, err
	}
	for _, claim := range claims {
		report, up := i.hub.Report(cluster.Status.Instance, claim.Name)
		if failure, tried := report.Images[id]; failure != "" {
			return false, fmt.Errorf("the archive is stored, but node %s cannot import it: %s", claim.Name, failure)
		} else if !tried && up && claim.Status.Ready {
			return false, nil
		}
	}
	return true, nil
}
