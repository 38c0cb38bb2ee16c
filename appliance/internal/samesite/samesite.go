// Package samesite keeps a cookie's rights with the pages of its own origin.
//
// Tenants' apps are served under the console's domain, so to a browser they are the same site, and SameSite alone would
// let their requests through.
package samesite

import (
	"errors"
	"net/http"
	"time"
)

// CookiePrefix starts the name of each cookie. Browsers let no other host set a cookie whose name starts with __Host-.
const CookiePrefix = "__Host-berth-"

// Cookie returns one that no script reads and no other site sends. A negative lifetime removes it.
func Cookie(name, value string, lifetime time.Duration) *http.Cookie {
	return &http.Cookie{Name: name, Value: value, Path: "/", MaxAge: int(lifetime.Seconds()), HttpOnly: true, Secure: true, SameSite: http.SameSiteStrictMode}
}

// Check returns an error unless a request comes from a page of the origin that it is sent to. A read may also come
// from the address bar, or from a client that is no browser.
func Check(r *http.Request) error {
	origin, site := r.Header.Get("Origin"), r.Header.Get("Sec-Fetch-Site")
	reads := r.Method == http.MethodGet || r.Method == http.MethodHead
	if (origin == "https://"+r.Host || origin == "" && reads) && (site == "" || site == "same-origin" || site == "none") {
		return nil
	}
	return errors.New("this request does not come from the console's own pages")
}
