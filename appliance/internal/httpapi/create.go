//go:build linux

package httpapi

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"net/http"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apiserver/pkg/authentication/user"
	"k8s.io/apiserver/pkg/endpoints/request"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/appliance/internal/backup/restore"
	"github.com/berth/berth/appliance/internal/citokens"
	"github.com/berth/berth/appliance/internal/manifests"
)

// CreateRoutes make a cluster, which may begin as a clone or with manifests. A token makes all of its clusters here.
type CreateRoutes struct {
	Objects   client.Client
	Placement Placement
	Admission interface {
		Check(ctx context.Context, who user.Info, before, after *api.Cluster) error
	}
	Tokens interface {
		Reserve(ctx context.Context, token citokens.Grant, name string) (release func(), err error)
	}
	Clones interface {
		Clone(context.Context, restore.Clone) (*api.Cluster, error)
	}
	Vault manifests.Vault
}

func (c CreateRoutes) register(mux *http.ServeMux) { mux.Handle("POST /clusters", answer(c.create)) }

func (c CreateRoutes) create(r *http.Request) (made *api.Cluster, err error) {
	var asked api.ClusterRequest
	// Escapes make the manifests longer.
	body := json.NewDecoder(http.MaxBytesReader(nil, r.Body, 3*api.MaxManifests))
	body.DisallowUnknownFields()
	if err := body.Decode(&asked); err != nil || asked.Cluster == nil {
		return nil, badRequest(`expected a body like {"cluster": {"metadata": {"name": "pr-1"}}, "from": "base"}, with up to %d MiB of manifests: %v`,
			api.MaxManifests>>20, cmp.Or(err, errors.New("it has no cluster")))
	}
	ctx, given := r.Context(), asked.Cluster
	wanted := &api.Cluster{Spec: given.Spec, ObjectMeta: metav1.ObjectMeta{
		Name: given.Name, Namespace: cmp.Or(given.Namespace, api.Namespace(given.Spec.Account)), Labels: given.Labels, Annotations: given.Annotations,
	}}
	if token, is := citokens.In(ctx); is {
		metav1.SetMetaDataLabel(&wanted.ObjectMeta, api.TokenLabel, token.ID)
		release, err := c.Tokens.Reserve(ctx, token, wanted.Name)
		if err != nil {
			return nil, err
		}
		defer release()
	}
	original, err := c.original(ctx, wanted, asked.From)
	if err != nil {
		return nil, err
	}
	who, _ := request.UserFrom(ctx)
	if err := c.Admission.Check(ctx, who, &api.Cluster{Spec: original.Spec, Status: original.Status}, wanted); err != nil {
		return nil, err
	}
	if asked.From == "" && asked.Manifests == "" {
		return wanted, c.Objects.Create(ctx, wanted)
	}
	// Nothing is copied or stored for a cluster that would be refused.
	if err := c.Objects.Create(ctx, wanted.DeepCopy(), client.DryRunAll); err != nil {
		return nil, err
	}
	// A clone may have the kinds already.
	if err := manifests.Check(asked.Manifests, asked.From == ""); err != nil {
		return nil, badRequest("%v", err)
	}
	err = manifests.With(ctx, c.Vault, wanted, asked.Manifests, func() (err error) {
		if asked.From != "" {
			made, err = c.Clones.Clone(ctx, restore.Clone{Of: original, Wanted: wanted})
			return err
		}
		made = wanted
		return c.Objects.Create(ctx, wanted)
	})
	return made, err
}

// original returns the cluster that is to be cloned, or without a name an empty one.
func (c CreateRoutes) original(ctx context.Context, clone *api.Cluster, name string) (*api.Cluster, error) {
	found := new(api.Cluster)
	if name == "" {
		return found, nil
	} else if err := api.CheckName(name); err != nil {
		return nil, badRequest("from: %v", err)
	}
	err := c.Objects.Get(ctx, client.ObjectKey{Namespace: clone.Namespace, Name: name}, found)
	switch token, is := citokens.In(ctx); {
	case apierrors.IsNotFound(err), err == nil && is && found.Labels[api.TokenLabel] != token.ID:
		return nil, notFound("there is no cluster %s to clone: `berth cluster list` shows those that exist", name)
	case err != nil:
		return nil, err
	case found.Spec.Account != clone.Spec.Account:
		return nil, badRequest("a clone has the owner of its original")
	}
	return found, c.Placement.CheckRuns(ctx, found)
}
