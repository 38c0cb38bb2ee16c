//go:build linux

package daemon

import (
	"errors"
	"net/http"

	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/appliance/internal/records"
)

func (d *daemon) orphanRoutes(mux *http.ServeMux) {
	keeper := d.clusters.Orphans
	explain := func(r *http.Request, err error) error {
		if errors.Is(err, records.ErrNoOrphan) {
			return notFound("there is no orphan %.64q: `berth cluster orphans` lists them", r.PathValue("instance"))
		}
		return err
	}
	mux.Handle("GET /orphans", answer(func(r *http.Request) (api.OrphanList, error) { return keeper.List(r.Context()) }))
	mux.Handle("DELETE /orphans/{instance}", answer(func(r *http.Request) (struct{}, error) {
		return struct{}{}, explain(r, keeper.Purge(r.Context(), r.PathValue("instance")))
	}))
	mux.Handle("POST /orphans/{instance}/recover", answer(func(r *http.Request) (*api.Cluster, error) {
		name := r.URL.Query().Get("name")
		if err := api.CheckName(name); err != nil && name != "" {
			return nil, apierrors.NewBadRequest(err.Error())
		}
		cluster, err := keeper.Recover(r.Context(), r.PathValue("instance"), name)
		return cluster, explain(r, err)
	}))
}
