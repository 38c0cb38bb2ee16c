//go:build linux

package httpapi

import (
	"fmt"
	"io"
	"net/http"

	"k8s.io/apimachinery/pkg/api/meta"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/types"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/appliance/internal/hostload"
)

// ConsoleRoutes are what the operator's console shows and does. No object that they list holds a secret, though a backup does.
type ConsoleRoutes struct {
	Objects   client.Client
	Status    Status
	Load      *hostload.History
	DaemonLog fmt.Stringer
	// HandleOf names an account without waiting.
	HandleOf func(did string) string
	// Of these, the console has only the logs of clusters and guests, and a cluster's backup.
	Clusters ClusterRoutes
	Market   MarketRoutes
	Backups  BackupRoutes
}

// Handler returns the routes, which package console puts behind its own authentication.
func (c ConsoleRoutes) Handler() http.Handler {
	mux := http.NewServeMux()
	mux.Handle("GET /status", getStatus(c.Status))
	mux.Handle("GET /load", answer(func(*http.Request) ([]hostload.Sample, error) { return c.Load.Samples() }))
	mux.Handle("GET /clusters", c.list(new(api.ClusterList)))
	mux.Handle("GET /bidders", c.list(new(api.MarketBidderList)))
	mux.Handle("GET /gateways", c.list(new(api.GatewayList)))
	mux.Handle("GET /contracts", c.list(new(api.ComputeContractList)))
	mux.Handle("GET /handles", answer(c.handles))
	mux.Handle("GET "+clusterPath+"/logs/{member}", stream(c.Clusters.getLog))
	mux.Handle("GET "+clusterPath+"/backup", stream(c.Backups.getBackup))
	mux.Handle("POST "+clusterPath+"/start", c.change(func(r *http.Request, cluster *api.Cluster) error {
		return c.patch(r, cluster, fmt.Sprintf(`{"running":true,"startRequests":%d}`, cluster.Spec.StartRequests+1))
	}))
	mux.Handle("POST "+clusterPath+"/stop", c.change(func(r *http.Request, cluster *api.Cluster) error { return c.patch(r, cluster, `{"running":false}`) }))
	mux.Handle("DELETE "+clusterPath, c.change(func(r *http.Request, cluster *api.Cluster) error {
		return c.Objects.Delete(r.Context(), cluster, client.Preconditions{UID: &cluster.UID})
	}))
	mux.Handle("GET /guests/{id}/log", stream(c.Market.getGuestLog))
	mux.HandleFunc("GET /log", func(w http.ResponseWriter, _ *http.Request) {
		w.Header().Set("Content-Type", "text/plain; charset=utf-8")
		_, _ = io.WriteString(w, c.DaemonLog.String()) // the client may have gone
	})
	return mux
}

func (c ConsoleRoutes) list(kind client.ObjectList) http.Handler {
	return answer(func(r *http.Request) (client.ObjectList, error) {
		list := kind.DeepCopyObject().(client.ObjectList)
		if err := c.Objects.List(r.Context(), list); err != nil {
			return nil, err
		}
		return list, meta.EachListItem(list, func(item runtime.Object) error {
			item.(client.Object).SetManagedFields(nil)
			return nil
		})
	})
}

// handles answers for the accounts in the query.
func (c ConsoleRoutes) handles(r *http.Request) (map[string]string, error) {
	handles := map[string]string{}
	for _, did := range r.URL.Query()["did"] {
		if api.CheckDID(did) == nil {
			handles[did] = c.HandleOf(did)
		}
	}
	return handles, nil
}

// change takes the UID of the cluster that the page showed, so that a stale page touches no namesake.
func (c ConsoleRoutes) change(do func(*http.Request, *api.Cluster) error) http.Handler {
	return action(func(r *http.Request) error {
		var shown struct {
			UID types.UID `json:"uid"`
		}
		if err := readBody(r, &shown, `{"uid": "UID"}`); err != nil {
			return err
		}
		cluster, err := clusterOf(r, c.Objects)
		if client.IgnoreNotFound(err) != nil {
			return err
		} else if err != nil || cluster.UID != shown.UID {
			return notFound("cluster %.63s was deleted", r.PathValue("name"))
		}
		return do(r, cluster)
	})
}

func (c ConsoleRoutes) patch(r *http.Request, cluster *api.Cluster, spec string) error {
	return c.Objects.Patch(r.Context(), cluster, client.RawPatch(types.MergePatchType, fmt.Appendf(nil, `{"metadata":{"uid":%q},"spec":%s}`, cluster.UID, spec)))
}
