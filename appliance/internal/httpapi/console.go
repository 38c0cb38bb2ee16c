//go:build linux

package httpapi

import (
	"fmt"
	"io"
	"net/http"

	"k8s.io/apimachinery/pkg/api/meta"
	"k8s.io/apimachinery/pkg/runtime"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/appliance/internal/hostload"
)

// ConsoleData is what the operator's console shows. Its routes only read, and no object that they list holds a secret.
type ConsoleData struct {
	Objects   client.Reader
	Status    Status
	Load      *hostload.History
	DaemonLog fmt.Stringer
	// Clusters and Market serve the logs of clusters and guests.
	Clusters ClusterRoutes
	Market   MarketRoutes
}

// Handler returns the routes, which package console puts behind its own authentication.
func (c ConsoleData) Handler() http.Handler {
	mux := http.NewServeMux()
	mux.Handle("/status", getStatus(c.Status))
	mux.Handle("/load", answer(func(*http.Request) ([]hostload.Sample, error) { return c.Load.Samples() }))
	mux.Handle("/clusters", c.list(new(api.ClusterList)))
	mux.Handle("/bidders", c.list(new(api.MarketBidderList)))
	mux.Handle("/gateways", c.list(new(api.GatewayList)))
	mux.Handle("/contracts", c.list(new(api.ComputeContractList)))
	mux.Handle(clusterPath+"/logs/{member}", stream(c.Clusters.getLog))
	mux.Handle("/guests/{id}/log", stream(c.Market.getGuestLog))
	mux.HandleFunc("/log", func(w http.ResponseWriter, _ *http.Request) {
		w.Header().Set("Content-Type", "text/plain; charset=utf-8")
		_, _ = io.WriteString(w, c.DaemonLog.String()) // the client may have gone
	})
	return mux
}

func (c ConsoleData) list(kind client.ObjectList) http.Handler {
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
