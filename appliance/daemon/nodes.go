//go:build linux

package daemon

import (
	"net/http"

	"k8s.io/apimachinery/pkg/types"
	"sigs.k8s.io/controller-runtime/pkg/manager"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/appliance/config"
	"github.com/berth/berth/appliance/internal/nodes"
	"github.com/berth/berth/appliance/internal/nodes/downloads"
	"github.com/berth/berth/components/programs"
)

func (o Options) nodeSource(cfg *config.Config) programs.Nodes {
	return programs.Nodes{Kubernetes: o.kubernetesSource(cfg), Dir: cfg.Nodes.Downloads.Dir}
}

func (o Options) checkDownloads(cfg *config.Config) error {
	return downloads.Check(o.nodeSource(cfg), cfg.Nodes.Downloads)
}

func (d *daemon) downloadSource() (programs.Nodes, config.Downloads) {
	cfg := d.cfg.Load()
	return d.nodeSource(cfg), cfg.Nodes.Downloads
}

// startNodes comes after the market, and before the clusters.
func (d *daemon) startNodes(mgr manager.Manager) (err error) {
	d.nodes, err = nodes.New(mgr, nodes.Host{
		Appliance: d.stamp.Appliance, Objects: d.objects, Records: d.records, Market: d.market, Downloads: d.downloads, Link: d.link,
		Dir: d.state().Clusters(), Clock: d.clock, Config: d.cfg.Load, Log: d.Log,
		Changed: func(key types.NamespacedName) { d.clusters.Poke(key) },
	})
	return err
}

func (d *daemon) nodeRoutes(mux *http.ServeMux, cluster string) {
	mux.Handle("POST "+cluster+"/node-tokens", onCluster(d, func(r *http.Request, _ *api.Cluster) (api.NodeToken, error) {
		var request api.NodeTokenRequest
		if err := readBody(r, &request, `{"name": "desk", "ttlSeconds": 3600}`); err != nil {
			return api.NodeToken{}, err
		}
		return d.nodes.Token(r.Context(), keyOf(r), request)
	}))
	mux.Handle("GET "+cluster+"/images", onCluster(d, func(_ *http.Request, c *api.Cluster) (api.ImageList, error) { return d.nodes.Images(c) }))
	mux.Handle("POST "+cluster+"/images", onCluster(d, func(r *http.Request, c *api.Cluster) (api.Image, error) {
		return d.nodes.LoadImage(r.Context(), c, r.Body)
	}))
	mux.Handle("DELETE "+cluster+"/images", onCluster(d, func(r *http.Request, c *api.Cluster) (struct{}, error) {
		return struct{}{}, d.nodes.UnloadImage(c, r.URL.Query().Get("name"))
	}))
}

func onCluster[T any](d *daemon, route func(*http.Request, *api.Cluster) (T, error)) http.Handler {
	return answer(func(r *http.Request) (result T, err error) {
		cluster, err := d.clusterHere(r)
		if err != nil {
			return result, err
		}
		return route(r, cluster)
	})
}
