//go:build linux

package httpapi

import (
	"cmp"
	"context"
	"encoding/json"
	"io"
	"net"
	"net/http"
	"strings"

	"k8s.io/apimachinery/pkg/util/validation"
	"k8s.io/apiserver/pkg/util/flushwriter"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/appliance/config"
	"github.com/berth/berth/appliance/internal/kubeversion"
	"github.com/berth/berth/components/programs"
)

// Status describes the running daemon.
type Status interface {
	Report(context.Context) api.Status
}

// Access knows how clients reach the control API.
type Access interface {
	// Names returns this host's names, the preferred one first.
	Names() []string
	AdminKubeconfig(host string) (api.Kubeconfig, error)
	// Origin returns where a browser reaches the control API, given the Host header of a request to it.
	Origin(requestHost string) string
}

// ApplianceRoutes are about the appliance as a whole.
type ApplianceRoutes struct {
	Status Status
	Access Access
	Config interface {
		Apply(context.Context, config.Document) (api.ConfigResult, error)
	}
	Link interface {
		Describe(context.Context) (api.Link, error)
	}
	// Versions lists those of Kubernetes that can run here.
	Versions func() api.KubernetesVersionList
	// InstallKubernetes finds or fetches a version, and returns its directory.
	InstallKubernetes func(ctx context.Context, version string, report programs.Progress) (string, error)
}

func (a ApplianceRoutes) register(mux *http.ServeMux) {
	mux.Handle("GET /status", getStatus(a.Status))
	mux.Handle("PUT /config", answer(a.putConfig))
	mux.Handle("POST /kubeconfig", answer(a.postKubeconfig))
	mux.Handle("POST /link", answer(func(r *http.Request) (api.Link, error) { return a.Link.Describe(r.Context()) }))
	mux.Handle("GET /kubernetes", answer(func(*http.Request) (api.KubernetesVersionList, error) { return a.Versions(), nil }))
	mux.Handle("PUT /kubernetes/{version}", stream(a.putKubernetes))
}

func getStatus(status Status) http.Handler {
	return answer(func(r *http.Request) (api.Status, error) { return status.Report(r.Context()), nil })
}

func (a ApplianceRoutes) putConfig(r *http.Request) (api.ConfigResult, error) {
	// With one byte too many, the parser refuses the file and names its limit.
	text, err := io.ReadAll(io.LimitReader(r.Body, config.MaxSize+1))
	if err != nil {
		return api.ConfigResult{}, err
	}
	doc, err := config.Reader{}.ReadDocument(text)
	if err != nil {
		return api.ConfigResult{}, badRequest("%v", err)
	}
	return a.Config.Apply(r.Context(), doc)
}

func (a ApplianceRoutes) postKubeconfig(r *http.Request) (api.Kubeconfig, error) {
	host := strings.ToLower(cmp.Or(r.URL.Query().Get("host"), a.Access.Names()[0]))
	if net.ParseIP(host) == nil && len(validation.IsDNS1123Subdomain(host)) > 0 {
		return api.Kubeconfig{}, badRequest("%.80q is not a host name or an IP address", host)
	}
	return a.Access.AdminKubeconfig(host)
}

func (a ApplianceRoutes) putKubernetes(w http.ResponseWriter, r *http.Request) error {
	version, err := api.ParseWantedVersion(r.PathValue("version"))
	if err == nil {
		version, err = kubeversion.Resolve(version, a.Versions().Versions()...)
	}
	if err != nil {
		return badRequest("%v", err)
	}
	w.Header().Set("Content-Type", "application/jsonl")
	// Errors of writes are ignored: a client that has gone cancels the request's context, and so the download.
	lines := json.NewEncoder(flushwriter.Wrap(w))
	last := api.Progress{Finished: true}
	_, err = a.InstallKubernetes(r.Context(), version, func(step string, done, total int64) {
		_ = lines.Encode(api.Progress{Step: step, Done: done, Total: total})
	})
	if err != nil {
		last.Error = err.Error()
	}
	_ = lines.Encode(last)
	return nil
}
