//go:build linux

package daemon

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"net"
	"net/http"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/validation"
	"k8s.io/apiserver/pkg/util/flushwriter"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/appliance/config"
	"github.com/berth/berth/appliance/internal/records"
	"github.com/berth/berth/components/kube"
	"github.com/berth/berth/components/process"
)

// The bounds of a kubeconfig's lifetime.
const (
	minTTL = time.Minute
	maxTTL = 100 * 365 * 24 * time.Hour
)

// onceStarted answers that the daemon is starting until it has, and then builds the handler.
func (d *daemon) onceStarted(build func() http.Handler) http.Handler {
	handler := sync.OnceValue(build)
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if !d.started.Load() {
			fail(w, apierrors.NewServiceUnavailable(errNotStarted.Error()))
			return
		}
		handler().ServeHTTP(w, r)
	})
}

// routes serves what is not an object. The control API has authenticated and authorised each request.
func (d *daemon) routes() http.Handler {
	const cluster = "/namespaces/{namespace}/clusters/{name}"
	type done = struct{}
	mux := http.NewServeMux()
	mux.Handle("GET /status", answer(func(r *http.Request) (api.Status, error) { return d.status(r.Context()), nil }))
	mux.Handle("PUT /config", answer(d.putConfig))
	mux.Handle("POST /kubeconfig", answer(d.postAdminKubeconfig))
	mux.Handle("POST /link", answer(d.postLink))
	mux.Handle("POST /console", answer(d.postConsole))
	mux.HandleFunc("PUT /kubernetes/{version}", d.putKubernetes)
	mux.Handle("PUT /denies/{did}", answer(func(r *http.Request) (done, error) {
		if err := api.CheckDID(r.PathValue("did")); err != nil {
			return done{}, apierrors.NewBadRequest(err.Error())
		}
		return done{}, d.clusters.Deny(r.Context(), r.PathValue("did"))
	}))
	mux.Handle("POST "+cluster+"/credentials", answer(d.postCredential))
	mux.Handle("GET "+cluster+"/credentials", answer(d.getCredentials))
	mux.Handle("DELETE "+cluster+"/credentials/{serial}", answer(d.deleteCredential))
	mux.Handle("POST "+cluster+"/repair", answer(func(r *http.Request) (done, error) { return done{}, d.clusters.Repair(r.Context(), keyOf(r)) }))
	mux.Handle("POST "+cluster+"/sleep", answer(func(r *http.Request) (done, error) { return done{}, d.clusters.Sleep(r.Context(), keyOf(r)) }))
	mux.HandleFunc("GET "+cluster+"/logs/{member}", d.getLog)
	d.marketRoutes(mux)
	d.tokenRoutes(mux)
	d.orphanRoutes(mux)
	d.nodeRoutes(mux, cluster)
	d.vaultRoutes(mux, cluster)
	d.backupRoutes(mux, cluster)
	return http.StripPrefix(api.RoutePrefix, mux)
}

func answer[T any](route func(*http.Request) (T, error)) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		result, err := route(r)
		if err != nil {
			fail(w, err)
			return
		}
		w.Header().Set("Content-Type", "application/json")
		w.Header().Set("Cache-Control", "no-store")
		_ = json.NewEncoder(w).Encode(result) // the client may have gone
	})
}

func fail(w http.ResponseWriter, err error) {
	status := metav1.Status{Code: http.StatusInternalServerError, Reason: metav1.StatusReasonInternalError}
	if known, ok := errors.AsType[*apierrors.StatusError](err); ok {
		status = known.ErrStatus
	}
	status.TypeMeta, status.Status, status.Message = metav1.TypeMeta{Kind: "Status", APIVersion: "v1"}, metav1.StatusFailure, err.Error()
	w.Header().Set("Content-Type", "application/json")
	w.WriteHeader(int(status.Code))
	_ = json.NewEncoder(w).Encode(status) // the client may have gone
}

func notFound(format string, args ...any) error {
	return &apierrors.StatusError{ErrStatus: metav1.Status{Code: http.StatusNotFound, Reason: metav1.StatusReasonNotFound, Message: fmt.Sprintf(format, args...)}}
}

// readBody decodes a small body that has no unknown field. Its error shows the example.
func readBody(r *http.Request, into any, example string) error {
	body := json.NewDecoder(http.MaxBytesReader(nil, r.Body, 4<<10))
	body.DisallowUnknownFields()
	if err := body.Decode(into); err != nil {
		return apierrors.NewBadRequest(fmt.Sprintf("expected a body of up to 4 KiB, like %s: %v", example, err))
	}
	return nil
}

func keyOf(r *http.Request) types.NamespacedName {
	return types.NamespacedName{Namespace: r.PathValue("namespace"), Name: r.PathValue("name")}
}

func (d *daemon) clusterOf(r *http.Request) (*api.Cluster, error) {
	cluster := new(api.Cluster)
	return cluster, d.objects.Get(r.Context(), keyOf(r), cluster)
}

// clusterHere refuses one that another appliance of the group runs.
func (d *daemon) clusterHere(r *http.Request) (*api.Cluster, error) {
	cluster, err := d.clusterOf(r)
	if err != nil {
		return nil, err
	}
	return cluster, d.clusters.CheckRuns(r.Context(), cluster)
}

func (d *daemon) putConfig(r *http.Request) (api.ConfigResult, error) {
	// One byte more lets the parser name its limit.
	text, err := io.ReadAll(io.LimitReader(r.Body, config.MaxSize+1))
	if err != nil {
		return api.ConfigResult{}, err
	}
	doc, err := config.Reader{}.ReadDocument(text)
	if err != nil {
		return api.ConfigResult{}, apierrors.NewBadRequest(err.Error())
	}
	return d.applyConfig(r.Context(), doc)
}

func (d *daemon) postAdminKubeconfig(r *http.Request) (api.Kubeconfig, error) {
	host := strings.ToLower(cmp.Or(r.URL.Query().Get("host"), d.frontNames()[0]))
	if net.ParseIP(host) == nil && len(validation.IsDNS1123Subdomain(host)) > 0 {
		return api.Kubeconfig{}, apierrors.NewBadRequest(fmt.Sprintf("%.80q is not a host name or an IP address", host))
	}
	return d.adminKubeconfig(host)
}

func (d *daemon) putKubernetes(w http.ResponseWriter, r *http.Request) {
	version, err := api.ParseVersion(r.PathValue("version"))
	if err != nil {
		fail(w, apierrors.NewBadRequest(err.Error()))
		return
	}
	w.Header().Set("Content-Type", "application/jsonl")
	// A client that has gone ends the request's context, and so the download.
	lines := json.NewEncoder(flushwriter.Wrap(w))
	last := api.Progress{Finished: true}
	_, err = d.kubernetes(r.Context(), version, func(step string, done, total int64) {
		_ = lines.Encode(api.Progress{Step: step, Done: done, Total: total})
	})
	if err != nil {
		last.Error = err.Error()
	}
	_ = lines.Encode(last)
}

func (d *daemon) postCredential(r *http.Request) (api.Kubeconfig, error) {
	var request api.KubeconfigRequest
	if err := readBody(r, &request, `{"ttlSeconds": 3600}`); err != nil {
		return api.Kubeconfig{}, err
	}
	if seconds := request.TTLSeconds; seconds != 0 && (seconds < int64(minTTL.Seconds()) || seconds > int64(maxTTL.Seconds())) {
		return api.Kubeconfig{}, apierrors.NewBadRequest("a kubeconfig lasts from a minute to 100 years, or with 0 until it is revoked")
	}
	return d.clusters.Issue(r.Context(), keyOf(r), time.Duration(request.TTLSeconds)*time.Second)
}

func (d *daemon) getCredentials(r *http.Request) (list api.CredentialList, err error) {
	cluster, err := d.clusterOf(r)
	if err == nil {
		list.Items, err = d.records.Credentials(r.Context(), cluster.Status.Instance)
	}
	return list, err
}

func (d *daemon) deleteCredential(r *http.Request) (api.Credential, error) {
	cluster, err := d.clusterOf(r)
	if err != nil {
		return api.Credential{}, err
	}
	// openssl prints a serial in capitals, with colons and leading zeros.
	serial := strings.TrimLeft(strings.ToLower(strings.ReplaceAll(r.PathValue("serial"), ":", "")), "0")
	revoked, err := api.Credential{}, records.ErrNoCredential
	if strings.Trim(serial, "0123456789abcdef") == "" {
		revoked, err = d.clusters.Revoke(r.Context(), cluster, serial)
	}
	if errors.Is(err, records.ErrNoCredential) {
		err = notFound("cluster %s has no credential %.64q: `berth cluster credentials %[1]s` lists the serials", cluster.Name, r.PathValue("serial"))
	}
	return revoked, err
}

func (d *daemon) getLog(w http.ResponseWriter, r *http.Request) {
	cluster, err := d.clusterHere(r)
	if err != nil {
		fail(w, err)
		return
	}
	logs, asked := append(kube.Members(), kube.Audit), kube.Member(strings.ToLower(r.PathValue("member")))
	found := slices.IndexFunc(logs, func(member kube.Member) bool { return member == asked || member == "kube-"+asked })
	if found < 0 {
		err = notFound("there is no log %.64q: choose one of %v", asked, append(logs, "vault"))
	} else if err = serveLog(w, r, d.clusters.LogFile(cluster, logs[found])); errors.Is(err, fs.ErrNotExist) {
		err = notFound("%s of cluster %s has written nothing yet: `berth cluster get %[2]s` says why", logs[found], cluster.Name)
	}
	if err != nil {
		fail(w, err)
	}
}

func serveLog(w http.ResponseWriter, r *http.Request, path string) error {
	tail, err := strconv.Atoi(cmp.Or(r.URL.Query().Get("tail"), "-1"))
	if err != nil {
		return apierrors.NewBadRequest("tail is a number of lines")
	}
	w.Header().Set("Content-Type", "text/plain; charset=utf-8")
	w.Header().Set("X-Content-Type-Options", "nosniff")
	return process.CopyLog(r.Context(), flushwriter.Wrap(w), path, tail, r.URL.Query().Get("follow") == "true")
}
