package routes

import (
	"regexp"
	"slices"
	"strings"
)

// Other controllers take requests for protection as annotations, and Berth carries none of them out. They are known by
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

// protections returns the annotations that ask for protection, without their values.
func protections(annotations map[string]string) map[string]string {
	asking := map[string]string{}
	for key, value := range annotations {
		if asksProtection(key, value) {
			asking[key] = ""
		}
	}
	return asking
}
