//go:build linux

// Package metricsapi serves a cluster's Metrics API from inside the daemon, for `kubectl top` and autoscaling.
//
// The apiserver reaches it as it would any aggregated API, and has authorised each request by then. It asks the kubelets only
// when someone asks it.
package metricsapi

import (
	"crypto/tls"
	"encoding/json"
	"errors"
	"io"
	"log"
	"net"
	"net/http"
	"sync"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/client-go/kubernetes"
	metrics "k8s.io/metrics/pkg/apis/metrics/v1beta1"

	"github.com/berth/berth/components/ingress"
	"github.com/berth/berth/components/kube"
	"github.com/berth/berth/components/pki"
)

const (
	// address is never routed. The daemon knows it among those that the apiserver asks to be connected to.
	address     = "198.18.255.253"
	serviceName = "berth-metrics"
	root        = "/apis/" + metrics.GroupName + "/{version}"
)

// Server is one cluster's. Apart from Offer, it is safe for concurrent use.
type Server struct {
	client   kubernetes.Interface
	identity *kube.Identity
	kubelets kubelets
	conns    *ingress.Queue
	server   *http.Server
	start    sync.Once
	// offered is what Offer last brought about, at offeredAt.
	offered   bool
	offeredAt time.Time
}

// New returns a server that costs nothing until its first connection.
func New(client kubernetes.Interface, identity *kube.Identity) *Server {
	s := &Server{client: client, identity: identity, kubelets: kubelets{client: client, samples: map[string]*sample{}}, conns: ingress.NewQueue()}
	mux := http.NewServeMux()
	mux.Handle("GET "+root, answer(discover))
	mux.Handle("GET "+root+"/nodes", answer(s.listNodes))
	mux.Handle("GET "+root+"/nodes/{name}", answer(one("nodes", s.listNodes, func(l *metrics.NodeMetricsList) []metrics.NodeMetrics { return l.Items })))
	mux.Handle("GET "+root+"/pods", answer(s.listPods))
	mux.Handle("GET "+root+"/namespaces/{namespace}/pods", answer(s.listPods))
	mux.Handle("GET "+root+"/namespaces/{namespace}/pods/{name}", answer(one("pods", s.listPods, func(l *metrics.PodMetricsList) []metrics.PodMetrics { return l.Items })))
	certificate := &pki.Serving{CA: identity.ServerCA, Name: serviceName, Wanted: func() ([]string, time.Duration) {
		return []string{serviceName + "." + metav1.NamespaceSystem + ".svc"}, 24 * time.Hour
	}}
	s.server = &http.Server{
		Handler: mux, ReadHeaderTimeout: time.Minute, IdleTimeout: 2 * time.Minute, ErrorLog: log.New(io.Discard, "", 0),
		// Whoever may proxy to a Service reaches this server too, and has no such certificate.
		TLSConfig: &tls.Config{GetCertificate: certificate.GetCertificate, ClientAuth: tls.RequireAndVerifyClientCert, ClientCAs: identity.FrontProxyCA.Pool()},
	}
	return s
}

// Address implements hub.Server.
func (*Server) Address() string { return net.JoinHostPort(address, "443") }

// Take implements hub.Server.
func (s *Server) Take(conn net.Conn) {
	s.start.Do(func() {
		go s.server.ServeTLS(s.conns, "", "") //nolint:errcheck // it returns only when it is closed
	})
	s.conns.Put(conn)
}

// Close ends its connections.
func (s *Server) Close() { _, _ = s.conns.Close(), s.server.Close() }

func typeOf(r *http.Request, kind string) metav1.TypeMeta {
	return metav1.TypeMeta{APIVersion: metrics.GroupName + "/" + r.PathValue("version"), Kind: kind}
}

func discover(r *http.Request) (metav1.APIResourceList, error) {
	verbs := metav1.Verbs{"get", "list"}
	return metav1.APIResourceList{
		TypeMeta: metav1.TypeMeta{APIVersion: "v1", Kind: "APIResourceList"}, GroupVersion: typeOf(r, "").APIVersion,
		APIResources: []metav1.APIResource{{Name: "nodes", Kind: "NodeMetrics", Verbs: verbs}, {Name: "pods", Kind: "PodMetrics", Namespaced: true, Verbs: verbs}},
	}, nil
}

// one turns a list into the route of a single object, which the list selects by the name in the path.
func one[L, T any](resource string, list func(*http.Request) (L, error), items func(L) []T) func(*http.Request) (T, error) {
	return func(r *http.Request) (item T, err error) {
		found, err := list(r)
		if err != nil {
			return item, err
		} else if len(items(found)) == 0 {
			return item, apierrors.NewNotFound(schema.GroupResource{Group: metrics.GroupName, Resource: resource}, r.PathValue("name"))
		}
		return items(found)[0], nil
	}
}

func answer[T any](route func(*http.Request) (T, error)) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		w.Header().Set("Content-Type", "application/json")
		result, err := route(r)
		if r.URL.Query().Get("watch") == "true" {
			err = apierrors.NewMethodNotSupported(schema.GroupResource{Group: metrics.GroupName}, "watch")
		}
		if err == nil {
			_ = json.NewEncoder(w).Encode(result) // the apiserver may have gone
			return
		}
		known, ok := errors.AsType[*apierrors.StatusError](err)
		if !ok {
			known = apierrors.NewServiceUnavailable("the cluster's objects cannot be read: try again")
		}
		status := known.ErrStatus
		status.TypeMeta = metav1.TypeMeta{APIVersion: "v1", Kind: "Status"}
		w.WriteHeader(int(status.Code))
		_ = json.NewEncoder(w).Encode(status)
	})
}
