// Package console is the web console: its pages, which load nothing from elsewhere, and the operator's way in.
package console

import (
	"embed"
	"net/http"
)

//go:embed pages
var files embed.FS

// policy lets no text become markup or a script, and no other page frame these.
const policy = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; " +
	"form-action 'none'; base-uri 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'; trusted-types 'none'"

// mountPages serves a page at a directory's path, with the assets beneath it. None holds any data.
func mountPages(mux *http.ServeMux, at, page string) {
	serve := func(w http.ResponseWriter, r *http.Request, file string) {
		w.Header().Set("Content-Security-Policy", policy)
		w.Header().Set("X-Content-Type-Options", "nosniff")
		w.Header().Set("Referrer-Policy", "same-origin")
		// A tenant's app is the same site, and gets no handle on this window.
		w.Header().Set("Cross-Origin-Opener-Policy", "same-origin")
		w.Header().Set("Origin-Agent-Cluster", "?1")
		w.Header().Set("Cache-Control", "no-cache")
		http.ServeFileFS(w, r, files, "pages/"+file)
	}
	mux.HandleFunc("GET "+at+"{$}", func(w http.ResponseWriter, r *http.Request) { serve(w, r, page) })
	mux.HandleFunc("GET "+at+"assets/{name}", func(w http.ResponseWriter, r *http.Request) { serve(w, r, "assets/"+r.PathValue("name")) })
}

// Tenant serves the tenants' pages, which call a gateway's routes.
func Tenant() http.Handler {
	mux := http.NewServeMux()
	mountPages(mux, "/", "tenant.html")
	return mux
}
