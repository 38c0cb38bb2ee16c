package routes

import (
	"net/netip"
	"slices"
	"strings"
)

// Site is what one name serves.
type Site struct {
	// paths has the older Ingress's first.
	paths    []path
	fallback *Backend
}

type path struct {
	// text has no slash at its end, unless it is exact.
	text    string
	exact   bool
	backend *Backend
}

// Backend is a port of a Service.
type Backend struct {
	// Pods are its ready endpoints. They are the tenant's text, and may be any address at all.
	Pods []netip.AddrPort
}

// Match returns the backend of the longest path that fits, an exact one before a prefix, or else the default, or nil.
func (s *Site) Match(requested string) *Backend {
	best, longest := s.fallback, -1
	for _, p := range s.paths {
		rest, fits := strings.CutPrefix(requested, p.text)
		switch {
		case !fits:
		case p.exact && rest == "":
			return p.backend
		case !p.exact && (rest == "" || rest[0] == '/') && len(p.text) > longest:
			best, longest = p.backend, len(p.text)
		}
	}
	return best
}

// Plain reports whether a request's path means the same to every server. One with ".." could reach a part of an app
// that no rule opens.
func Plain(requested string) bool {
	segments := strings.Split(requested, "/")
	return strings.HasPrefix(requested, "/") && !slices.Contains(segments, "..") && !slices.Contains(segments, ".")
}
