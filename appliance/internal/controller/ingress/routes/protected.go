package routes

import (
	"cmp"
	"maps"
	"math"
	"regexp"
	"slices"
	"strings"

	networking "k8s.io/api/networking/v1"
	"k8s.io/utils/ptr"
)

const (
	// maxProtected is how many paths one cluster's protected Ingresses have together.
	maxProtected    = 512
	reasonProtected = "ProtectionUnsupported"
)

// Other controllers take requests for protection as annotations, and Berth carries out only those in guard.go. They are known by
// the words in their names, whatever the prefix, since every controller has its own prefix and most share the words.
var (
	// The names are in lowercase, with a dash for each dot and underscore and at both ends.
	protectingName = regexp.MustCompile(`-(` +
		`(basic|forward|ext|o)?auth[nz2]?|authenticat(e|ion)|authori[sz](e|ation)|oidc|jwt|saml|ldap|sso|htpasswd|api-?keys?|` +
		`(ip)?(white|allow|black|block|deny)-?list(ed)?|source-ranges?|cidrs?|acls?|access-control|security-groups?|private-ip|` +
		`waf(v2)?|modsecurity|owasp|csrf|(allow|block)-methods|(traffic|security|access)-polic(y|ies)|` +
		`snippets?|middlewares?|plugins?|skipper-(filter|predicate|routes)|config-backend` +
		`)-`)
	// These protect every path of a host, also those of other Ingresses.
	protectingHost = regexp.MustCompile(`-(` +
		`auth-tls|mtls|mutual-authentication|client-(ca|crl|cert|certificates?)|verify-client|tls-options|ssl-?profile|ssl-passthrough|` +
		`(server|frontend-config)-snippets?|config-frontend` +
		`)-`)
	// These have no such word, and are matched whole.
	protectingKey = regexp.MustCompile(`^(` +
		`(plugins\.konghq\.com|ingress\.pomerium\.io|appprotect(dos)?\.f5\.com)(/.*)?|konghq\.com/(methods|headers\..*)|` +
		`nginx\.(org|com)/policies|k8s\.ngrok\.com/modules|alb\.ingress\.kubernetes\.io/conditions\..*` +
		`)$`)
	// These have such a word and protect nothing: other tools' annotations, CORS, and the exemptions from a rate limit.
	harmlessKey = regexp.MustCompile(`^(checksum|([^/]*\.)?(cert-manager\.io|argoproj\.io|backstage\.io|gethomepage\.dev))/|` +
		`[/-]cors-|/(rate-)?limit-(white|allow)list$`)
	allowedSources = regexp.MustCompile(`(white|allow)-?list|inbound-cidrs`)
	// These controllers read their annotations on a Service too.
	serviceKeyPrefix = regexp.MustCompile(`^(konghq\.com|haproxy\.(org|com)|haproxy-ingress\.github\.io|(alb\.)?ingress\.kubernetes\.io)/`)
)

func wordsOf(key string) string {
	return "-" + strings.NewReplacer(".", "-", "_", "-").Replace(strings.ToLower(key[strings.LastIndex(key, "/")+1:])) + "-"
}

// asksProtection reports whether an annotation asks that some requests be refused.
func asksProtection(key, value string) bool {
	key, words := strings.ToLower(key), wordsOf(key)
	values := strings.FieldsFunc(strings.ToLower(value), func(r rune) bool { return strings.ContainsRune(", \t\r\n", r) })
	allAmong := func(among ...string) bool {
		return !slices.ContainsFunc(values, func(v string) bool { return !slices.Contains(among, v) })
	}
	switch {
	case allAmong("false", "off", "none"), harmlessKey.MatchString(key):
		return false
	case allowedSources.MatchString(words) && slices.Contains(values, "0.0.0.0/0") && allAmong("0.0.0.0/0", "::/0"):
		return false
	case key == "alb.ingress.kubernetes.io/scheme":
		return !allAmong("internet-facing")
	case words == "-router-entrypoints-":
		return !allAmong("web", "websecure", "http", "https")
	}
	return protectingName.MatchString(words) || protectingHost.MatchString(words) || protectingKey.MatchString(key)
}

// protections returns the annotations that ask for protection. Only those that Berth carries out keep their values.
func protections(annotations map[string]string) map[string]string {
	asking := map[string]string{}
	for key, value := range annotations {
		if asksProtection(key, value) {
			// A list of ranges that is cut would mean something else.
			if asking[key] = value; len(value) > 4096 {
				asking[key] = ""
			}
		}
	}
	if !guarded(asking) {
		for key := range asking {
			asking[key] = ""
		}
	}
	return asking
}

// A protectedPath belongs to an Ingress that asks for protection. Leaving that Ingress out is not enough: another's
// shorter path would then take its requests, often to the same app.
type protectedPath struct {
	owner      *networking.Ingress
	annotation string
	// served is true if its own Ingress serves it, behind a guard.
	served   bool
	label    string
	hostless bool
	// fallback marks a default backend, which takes nothing from a rule for another app.
	fallback bool
	service  serviceKey

	// text is in canonical form. With partial, it fits in the middle of a segment too.
	text           string
	exact, partial bool
	// rank is what another path must exceed to be served within this one.
	rank int
}

// canonical gives one form to the spellings that an app may take for the same path.
func canonical(path string) string {
	var form strings.Builder
	for _, segment := range segments(strings.ToLower(path)) {
		form.WriteString("/" + segment)
	}
	return form.String()
}

// fits takes a request's path in canonical form.
func (p *protectedPath) fits(requested string) bool {
	rest, fits := strings.CutPrefix(requested, p.text)
	return fits && (rest == "" || p.partial || !p.exact && rest[0] == '/')
}

// covers reports whether a path of a name could take requests that belong to p.
func (p *protectedPath) covers(label string, other *path) bool {
	// Other controllers serve all rules without a host together, where Berth gives each Ingress a name.
	sameApp := p.service == other.service
	sameHost := p.label == label && (sameApp || !p.fallback) || p.hostless && other.hostless && sameApp
	text := canonical(other.text)
	switch {
	case !p.fits(text) && (other.exact || !strings.HasPrefix(p.text+"/", text+"/")):
		return false
	case sameHost:
		return p.rank >= other.rank()
	}
	// On another host, the same path to the same app is published on purpose.
	return sameApp && p.text != text && !p.fits(text)
}

// protectedPaths returns those of an Ingress that asks for protection.
func (z Zone) protectedPaths(o *Outcome) (paths []*protectedPath) {
	in := o.Ingress
	keys := slices.Sorted(maps.Keys(in.Annotations))
	forHost := slices.IndexFunc(keys, func(key string) bool { return protectingHost.MatchString(wordsOf(key)) })
	add := func(host string, backend *networking.IngressBackend, p protectedPath) {
		p.owner, p.annotation, p.hostless, p.service = in, keys[max(forHost, 0)], host == "", serviceOf(in, backend)
		p.label, _ = z.labelOf(cmp.Or(host, z.Host(z.Label(in.Namespace, in.Name))))
		p.served = o.guard != nil
		paths = append(paths, &p)
	}
	if in.Spec.DefaultBackend != nil {
		add("", in.Spec.DefaultBackend, protectedPath{fallback: true})
	}
	for _, rule := range in.Spec.Rules {
		// A rule without paths is there to say something about its host.
		if rule.HTTP == nil || forHost >= 0 {
			add(rule.Host, in.Spec.DefaultBackend, protectedPath{rank: math.MaxInt})
		} else if in.Spec.DefaultBackend != nil {
			add(rule.Host, in.Spec.DefaultBackend, protectedPath{fallback: true})
		}
		for _, written := range ptr.Deref(rule.HTTP, networking.HTTPIngressRuleValue{}).Paths {
			add(rule.Host, &written.Backend, protect(written))
		}
	}
	return paths
}

// protect reads a path as widely as other controllers do: of a pattern, it keeps the literal start.
func protect(written networking.HTTPIngressPath) protectedPath {
	plain := pathOf(written)
	p := protectedPath{exact: plain.exact, rank: plain.rank()}
	p.partial = !p.exact && ptr.Deref(written.PathType, "") != networking.PathTypePrefix
	text := written.Path
	if at := strings.IndexAny(text, `\()[]{}*+?|^$`); at >= 0 {
		switch p.exact, p.partial = false, true; text[at] {
		case '|':
			at = 0
		case '*', '?', '{':
			at = max(at-1, 0)
		}
		text, _, _ = strings.Cut(text[:at], ".")
	}
	p.text = canonical(text)
	return p
}

// withhold gives each served path the protected ones that it must not serve, and tells its Ingress.
func (p *planner) withhold(protected []*protectedPath) {
	for _, label := range slices.Sorted(maps.Keys(p.Sites)) {
		site := p.Sites[label]
		for _, served := range append(slices.Clip(site.paths), site.fallback) {
			for _, other := range protected {
				// Behind a guard of its own, an app is published on purpose.
				if served == nil || served.outcome.Ingress == other.owner || served.outcome.guard != nil && other.served && other.label != label || !other.covers(label, served) {
					continue
				}
				// On its own name a guarded path is served, and only its other spellings are refused.
				if served.withheld = append(served.withheld, other); !other.served || other.label != label {
					served.outcome.Warn(reasonProtected, "requests for the paths of Ingress %s/%s are refused here too, since it asks for protection with %s",
						other.owner.Namespace, other.owner.Name, other.annotation)
				}
			}
		}
	}
}
