//go:build linux

package daemon

import (
	"io"
	"net"
	"net/http"
	"strconv"

	"k8s.io/apimachinery/pkg/api/meta"
	"k8s.io/apimachinery/pkg/runtime"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/appliance/internal/console"
	"github.com/berth/berth/appliance/internal/hostload"
)

// console serves what a gateway has no route for.
func (d *daemon) console() http.Handler {
	mux := http.NewServeMux()
	mux.Handle("/", console.Tenant())
	mux.Handle(console.OperatorPath, d.onceStarted(d.operatorConsole))
	return mux
}

// operatorConsole only reads. No object holds a secret.
func (d *daemon) operatorConsole() http.Handler {
	data := http.NewServeMux()
	data.Handle("/status", answer(func(r *http.Request) (api.Status, error) { return d.status(r.Context()), nil }))
	data.Handle("/load", answer(func(*http.Request) ([]hostload.Sample, error) { return d.load.Samples() }))
	data.Handle("/clusters", d.listing(new(api.ClusterList)))
	data.Handle("/bidders", d.listing(new(api.MarketBidderList)))
	data.Handle("/gateways", d.listing(new(api.GatewayList)))
	data.Handle("/contracts", d.listing(new(api.ComputeContractList)))
	data.HandleFunc("/namespaces/{namespace}/clusters/{name}/logs/{member}", d.getLog)
	data.HandleFunc("/guests/{id}/log", d.getGuestLog)
	data.HandleFunc("/log", func(w http.ResponseWriter, _ *http.Request) {
		w.Header().Set("Content-Type", "text/plain; charset=utf-8")
		_, _ = io.WriteString(w, d.logTail.String()) // the client may have gone
	})
	return console.Operator(d.records, data)
}

func (d *daemon) listing(kind client.ObjectList) http.Handler {
	return answer(func(r *http.Request) (client.ObjectList, error) {
		list := kind.DeepCopyObject().(client.ObjectList)
		if err := d.objects.List(r.Context(), list); err != nil {
			return nil, err
		}
		return list, meta.EachListItem(list, func(item runtime.Object) error {
			item.(client.Object).SetManagedFields(nil)
			return nil
		})
	})
}

// postConsole prefers a gateway whose name and certificate any browser knows to the control API's own port.
func (d *daemon) postConsole(r *http.Request) (api.ConsoleLink, error) {
	origin := "https://" + r.Host
	// A command that runs on a machine which is managed from elsewhere is read there.
	if host, _, _ := net.SplitHostPort(r.Host); host == d.localHost() && d.controlAddress().IP.IsUnspecified() {
		origin = "https://" + net.JoinHostPort(d.frontNames()[0], strconv.Itoa(d.controlAddress().Port))
	}
	var gateways api.GatewayList
	if err := d.objects.List(r.Context(), &gateways); err != nil {
		return api.ConsoleLink{}, err
	}
	for _, g := range gateways.Items {
		if s := d.gateways.Service(client.ObjectKeyFromObject(&g)); s != nil && s.Way.CA == "" && r.URL.Query().Get("local") != "true" {
			origin = s.Way.URL
			break
		}
	}
	return console.NewLink(r.Context(), d.records, origin)
}
