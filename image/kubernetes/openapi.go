//go:build linux

package main

import (
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"net/http"
	"path"
	"sync"
	"sync/atomic"
	"time"

	"github.com/emicklei/go-restful/v3"
	"k8s.io/apiserver/pkg/server"
	"k8s.io/apiserver/pkg/server/mux"
	"k8s.io/apiserver/pkg/server/routes"
	"k8s.io/component-base/version"
	"k8s.io/kube-openapi/pkg/common"
	"k8s.io/kube-openapi/pkg/handler3"
)

// documentLifetime is how long a document stays in memory after it was last asked for.
const documentLifetime = time.Minute

// serveOpenAPI serves the documents of the built-in kinds, and has upstream's code build each when it is asked for. Built at
// the start and kept, they would be a third of an apiserver's memory, and of its time to start.
func serveOpenAPI(on *server.APIServerHandler, config *server.Config, args []string) {
	builder := routes.OpenAPI{Config: config.OpenAPIConfig, V3Config: config.OpenAPIV3Config}
	on.NonGoRestfulMux.Handle("/openapi/v2", &document{install: func(into *mux.PathRecorderMux) { builder.InstallV2(on.GoRestfulContainer, into) }})

	// Clients cache a document by the hash in its URL. Upstream's is of the contents, which the version and the flags decide.
	hash := fmt.Sprintf("%X", sha256.Sum256(fmt.Append(nil, version.Get().GitVersion, args)))
	index := handler3.OpenAPIV3Discovery{Paths: map[string]handler3.OpenAPIV3DiscoveryGroupVersion{}}
	for _, service := range on.GoRestfulContainer.RegisteredWebServices() {
		name := service.RootPath()[1:]
		index.Paths[name] = handler3.OpenAPIV3DiscoveryGroupVersion{ServerRelativeURL: path.Join("/openapi/v3", name) + "?hash=" + hash}
		group := &document{install: func(into *mux.PathRecorderMux) { builder.InstallV3(restful.NewContainer().Add(service), into) }}
		on.NonGoRestfulMux.UnlistedHandle("/openapi/v3/"+name, cachedBy(hash, index.Paths[name].ServerRelativeURL, group))
	}
	encoded, _ := json.Marshal(index) // it has only strings
	on.NonGoRestfulMux.HandleFunc("/openapi/v3", func(w http.ResponseWriter, _ *http.Request) {
		w.Header().Set("Content-Type", "application/json")
		_, _ = w.Write(encoded) // the aggregator reads it from memory
	})
}

// describeWith gives one of the apiserver's smaller parts only its own kinds. It would otherwise make the definitions of all.
func describeWith(config *server.Config, definitions common.GetOpenAPIDefinitions) {
	own := *config.OpenAPIConfig
	own.GetDefinitions, config.OpenAPIConfig = definitions, &own
}

// cachedBy lets a client keep the answer to a URL that has the present hash, and sends one with another hash there.
func cachedBy(hash, current string, next http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		switch r.URL.Query().Get("hash") {
		case "":
		case hash:
			w.Header().Set("Cache-Control", "public, immutable")
			w.Header().Set("Expires", time.Now().AddDate(1, 0, 0).UTC().Format(http.TimeFormat))
			r = r.Clone(r.Context())
			r.URL.RawQuery = ""
		default:
			http.Redirect(w, r, current, http.StatusMovedPermanently)
			return
		}
		next.ServeHTTP(w, r)
	})
}

// A document is built for its first request, and forgotten when none has come for documentLifetime.
type document struct {
	install func(*mux.PathRecorderMux)

	mu     sync.Mutex
	built  *mux.PathRecorderMux
	forget *time.Timer
	// etag outlasts the document, since the aggregator keeps a copy and asks whether that is current at each client's request.
	etag atomic.Value
}

func (d *document) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	if has := r.Header.Get("If-None-Match"); has == d.etag.Load() {
		w.Header().Set("Etag", has)
		w.WriteHeader(http.StatusNotModified)
		return
	}
	d.handler().ServeHTTP(w, r)
	if etag := w.Header().Get("Etag"); etag != "" {
		d.etag.Store(etag)
	}
}

func (d *document) handler() http.Handler {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.built != nil {
		d.forget.Reset(documentLifetime)
		return d.built
	}
	d.built = mux.NewPathRecorderMux("openapi")
	d.install(d.built)
	d.forget = time.AfterFunc(documentLifetime, func() {
		d.mu.Lock()
		defer d.mu.Unlock()
		d.built = nil
	})
	return d.built
}
