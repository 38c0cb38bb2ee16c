//go:build linux

package nodes

import (
	"context"
	"errors"
	"fmt"
	"io"
	"slices"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/appliance/internal/nodes/images"
	"github.com/berth/berth/internal/sleep"
)

func (m *Manager) imagesOf(cluster *api.Cluster) (*images.Store, error) {
	if cluster.DeletionTimestamp != nil || cluster.Status.Instance == "" {
		return nil, apierrors.NewBadRequest(fmt.Sprintf("cluster %s is being deleted, or is only just being made: try again once it is listed", cluster.Name))
	}
	return &m.fleet(cluster.Status.Instance).images, nil
}

// Images lists the archives that a cluster's nodes import.
func (m *Manager) Images(cluster *api.Cluster) (list api.ImageList, err error) {
	store, err := m.imagesOf(cluster)
	if err == nil {
		list.Items, err = store.List()
	}
	return list, err
}

// UnloadImage keeps an image from future nodes.
func (m *Manager) UnloadImage(cluster *api.Cluster, name string) error {
	store, err := m.imagesOf(cluster)
	if err != nil {
		return err
	}
	defer m.poke(client.ObjectKeyFromObject(cluster))
	if err = store.Remove(name); errors.Is(err, images.ErrNotFound) {
		err = apierrors.NewBadRequest(fmt.Sprintf("cluster %s has no image %.200q: `berth cluster images %[1]s` lists them", cluster.Name, name))
	}
	return err
}

// LoadImage stores an archive, and returns once each node that is ready and linked has imported it.
func (m *Manager) LoadImage(ctx context.Context, cluster *api.Cluster, archive io.Reader) (api.Image, error) {
	store, err := m.imagesOf(cluster)
	if err != nil {
		return api.Image{}, err
	}
	image, err := store.Add(archive)
	if errors.Is(err, images.ErrRefused) {
		return image, apierrors.NewBadRequest(err.Error())
	} else if err != nil {
		return image, err
	}
	key := client.ObjectKeyFromObject(cluster)
	m.poke(key)
	claims, err := m.claimsOf(ctx, key)
	for len(claims) > 0 && err == nil {
		report, up := m.hub.Heard(cluster.Status.Instance, claims[0].Name)
		// A newer load may have replaced this one.
		stored, _ := store.List()
		wanted := slices.ContainsFunc(stored, func(other api.Image) bool { return images.LoadID(other) == images.LoadID(image) })
		switch failure, tried := report.Images[images.LoadID(image)]; {
		case failure != "":
			err = fmt.Errorf("the archive is stored, but node %s cannot import it: %s", claims[0].Name, failure)
		case tried || !wanted || !up || !claims[0].Status.Ready:
			claims = claims[1:]
		default:
			sleep.For(ctx, gather)
			err = ctx.Err()
		}
	}
	return image, err
}
