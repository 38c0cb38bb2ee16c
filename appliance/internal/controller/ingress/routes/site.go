package routes

import (
	"crypto/sha256"
	"crypto/tls"
	"fmt"
	"net/netip"
	"slices"
	"strings"

	networking "k8s.io/api/networking/v1"
	"k8s.io/apimachinery/pkg/util/validation"
	"k8s.io/utils/ptr"
)

// Zone is the names that belong to one cluster: the labels below Domain that end in a dash and Instance.
// Instance ids are all of one length and have no dash, so no two zones overlap.
type Zone struct {
	Instance, Domain string
	// Port is the one that visitors dial.
	Port int32
}

// Label returns an Ingress's own. It depends on no other Ingress, so it never changes.
func (z Zone) Label(namespace, name string) string {
	words, suffix := name+"-"+namespace, "-"+z.Instance
	// With a dash in the namespace, another pair could give the same words.
	if len(words+suffix) > validation.DNS1123LabelMaxLength || strings.Contains(namespace, "-") || strings.Contains(name, ".") {
		sum := sha256.Sum256([]byte(namespace + "/" + name))
		suffix = fmt.Sprintf("-%x%s", sum[:3], suffix)
		words = words[:min(len(words), validation.DNS1123LabelMaxLength-len(suffix))]
		words = strings.TrimRight(strings.ReplaceAll(words, ".", "-"), "-")
	}
	return words + suffix
}

// Host returns the name of a label. A name outside the domain is its own label.
func (z Zone) Host(label string) string {
	if strings.Contains(label, ".") {
		return label
	}
	return label + "." + z.Domain
}

// labelOf returns the label of a host, and whether that host is in the zone.
func (z Zone) labelOf(host string) (string, bool) {
	label, below := strings.CutSuffix(host, "."+z.Domain)
	if strings.Contains(label, ".") {
		return host, false
	}
	return label, below && strings.HasSuffix(label, "-"+z.Instance) && len(validation.IsDNS1123Label(label)) == 0
}

// Site is what one name serves.
type Site struct {
	// Certificate is nil unless an Ingress has a Secret for the name.
	Certificate *tls.Certificate
	// paths has the older Ingress's first.
	paths    []*path
	fallback *path
}

type path struct {
	// text has no slash at its end, unless it is exact.
	text    string
	exact   bool
	backend *Backend

	outcome *Outcome
	service serviceKey
	// hostless is true if the rule names no host.
	hostless bool
	withheld []*protectedPath
}

func pathOf(written networking.HTTPIngressPath) *path {
	if ptr.Deref(written.PathType, "") == networking.PathTypeExact {
		return &path{text: written.Path, exact: true}
	}
	return &path{text: strings.TrimRight(written.Path, "/")}
}

// rank orders the paths that fit a request: the longer one wins, and then the exact one.
func (p *path) rank() int {
	if p.exact {
		return 2*len(p.text) + 1
	}
	return 2 * len(p.text)
}

// Backend is a port of a Service.
type Backend struct {
	// Pods are its ready endpoints. They are the tenant's text, and may be any address at all.
	Pods []netip.AddrPort
	// Protected means that it has none, because protection is asked for that Berth cannot give.
	Protected bool
	// HTTP2 is true if the pods speak that, without TLS.
	HTTP2 bool
	// Guard is nil if anyone may come.
	Guard *Guard
}

// Match returns the backend of the longest path that fits, an exact one before a prefix, or else the default, or nil.
func (s *Site) Match(requested string) *Backend {
	best, rank := s.fallback, -1
	for _, p := range s.paths {
		if rest, fits := strings.CutPrefix(requested, p.text); fits && (rest == "" || !p.exact && rest[0] == '/') && p.rank() > rank {
			best, rank = p, p.rank()
		}
	}
	if best == nil {
		return nil
	}
	if len(best.withheld) > 0 {
		form := canonical(requested)
		if slices.ContainsFunc(best.withheld, func(p *protectedPath) bool { return p.fits(form) }) {
			return &Backend{Protected: true}
		}
	}
	return best.backend
}

// segments splits a path as the most lenient servers do: at backslashes too, without empty segments and ";parameters".
func segments(path string) (names []string) {
	for segment := range strings.FieldsFuncSeq(path, func(r rune) bool { return r == '/' || r == '\\' }) {
		if name, _, _ := strings.Cut(segment, ";"); name != "" {
			names = append(names, name)
		}
	}
	return names
}

// Plain reports whether a request's path means the same to every server. One with ".." could reach a part of an app
// that no rule opens.
func Plain(requested string) bool {
	return strings.HasPrefix(requested, "/") && !slices.ContainsFunc(segments(requested), func(name string) bool { return name == ".." || name == "." })
}
