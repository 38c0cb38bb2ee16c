package routes

import (
	"fmt"
	"strings"
	"testing"
)

const basicAuth = "nginx.ingress.kubernetes.io/auth-type: basic"

func TestIngressThatAsksForProtectionIsNotServed(t *testing.T) {
	const nginx, traefik, alb = "nginx.ingress.kubernetes.io/", "traefik.ingress.kubernetes.io/", "alb.ingress.kubernetes.io/"
	decide := func(annotation string) (Plan, Outcome) {
		key, value, given := strings.Cut(annotation, "=")
		if !given {
			value = "x"
		}
		plan := Decide(zone(), facts(t, fmt.Sprintf(`{metadata: {name: a, annotations: {%q: %q}}, spec: {defaultBackend: %s},
  status: {loadBalancer: {ingress: [{hostname: old-ID.berth.test}]}}}`, key, value, to(1))))
		return plan, plan.Outcomes[0]
	}
	for _, annotation := range []string{
		nginx + "auth-type", nginx + "auth-url", nginx + "auth-tls-secret", nginx + "auth-type=digest", nginx + "auth-type=basic", nginx + "auth-secret",
		nginx + "denylist-source-range=" + strings.Repeat("192.0.2.0/24,", 400), nginx + "configuration-snippet", nginx + "server-snippet", nginx + "enable-modsecurity=true",
		nginx + "ssl-passthrough=true", nginx + "Auth-Secret", "ingress.kubernetes.io/auth-type", "nginx.org/basic-auth-secret", "nginx.com/jwt-key",
		"nginx.org/location-snippets", "nginx.org/policies", "appprotect.f5.com/app-protect-enable=True",
		traefik + "router.middlewares", traefik + "router.tls.options", traefik + "router.entrypoints=websecure,internal",
		"konghq.com/plugins", "plugins.konghq.com", "konghq.com/methods", "haproxy.org/allow-list", "haproxy.org/deny-list", "haproxy.org/client-ca",
		"haproxy-ingress.github.io/oauth", "haproxy-ingress.github.io/waf", "haproxy.router.openshift.io/ip_whitelist",
		alb + "auth-type=oidc", alb + "inbound-cidrs", alb + "scheme=internal", alb + "wafv2-acl-arn", alb + "mutual-authentication", alb + "security-groups",
		"appgw.ingress.kubernetes.io/use-private-ip=true", "k8s.apisix.apache.org/plugin-config-name", "k8s.apisix.apache.org/blocklist-source-range",
		"ingress.pomerium.io/policy", "zalando.org/skipper-filter", "k8s.ngrok.com/traffic-policy", "bunkerweb.io/USE_AUTH_BASIC=yes",
	} {
		key, _, _ := strings.Cut(annotation, "=")
		if plan, o := decide(annotation); len(plan.Sites)+len(o.Addresses) != 0 || len(o.Warnings) != 1 || !strings.Contains(o.Warnings[0].Message, key) {
			t.Errorf("%s gives %d sites, %v and %v", annotation, len(plan.Sites), o.Addresses, o.Warnings)
		}
	}
	for _, annotation := range []string{
		nginx + "proxy-body-size", nginx + "force-ssl-redirect=true", nginx + "cors-allow-methods", nginx + "limit-whitelist", nginx + "enable-global-auth=false",
		nginx + "whitelist-source-range=0.0.0.0/0, ::/0", nginx + "auth-url=", traefik + "router.entrypoints=web, websecure", traefik + "router.tls=true",
		alb + "auth-type=none", alb + "scheme=internet-facing", alb + "ssl-policy", "cert-manager.io/cluster-issuer", "kubernetes.io/tls-acme=true",
		"helm.sh/resource-policy", "kubectl.kubernetes.io/last-applied-configuration=auth-type", "example.org/author", "checksum/auth",
	} {
		if plan, o := decide(annotation); len(plan.Sites) != 1 || len(o.Warnings) != 0 {
			t.Errorf("%s gives %d sites and %v", annotation, len(plan.Sites), o.Warnings)
		}
	}
}

func TestProtectedPathsDoNotFallThrough(t *testing.T) {
	const www, other = "www-ID.berth.test", "other-ID.berth.test"
	on := func(host string, paths ...string) string {
		return fmt.Sprintf("rules: [{host: %q, http: {paths: [%s]}}]", host, strings.Join(paths, ","))
	}
	root, admin := at("Prefix", "/", 1), at("Prefix", "/admin", 1)
	for name, c := range map[string]struct{ annotation, protected, open, refused, served string }{
		"a shorter path":    {basicAuth, on(www, admin), on(www, root), `/admin /admin/ /admin/x //admin /ADMIN /admin;a/x /;/admin /\admin`, "/ /administer"},
		"another Service":   {basicAuth, on(www, admin), on(www, at("Prefix", "/", 2)), "/admin", "/"},
		"the same path":     {basicAuth, on(www, admin), on(www, at("Prefix", "/admin/", 1), root), "/admin /admin/x", "/"},
		"a longer path":     {basicAuth, on(www, root), on(www, at("Prefix", "/hooks", 1), at("Exact", "/", 1), root), "/x /hooksx", "/ /hooks /hooks/x"},
		"an exact path":     {basicAuth, on(www, at("Exact", "/metrics", 1)), on(www, root), "/metrics /metrics/", "/metrics/x"},
		"a default backend": {basicAuth, on(www, admin), "defaultBackend: " + to(1) + ", rules: [{host: " + www + "}]", "/admin", "/"},
		"its own default":   {basicAuth, "defaultBackend: " + to(1) + ", " + on(www, admin), on(www, at("Prefix", "/", 2)), "/admin", "/"},
		"a pattern":         {basicAuth, on(www, at("ImplementationSpecific", "/admins?(/|$)(.*)", 1)), on(www, root), "/admin /admins/x", "/"},
		"a glob":            {basicAuth, on(www, at("ImplementationSpecific", "/admin/*", 1)), on(www, root), "/admin/x", "/"},
		"no hosts":          {basicAuth, on("", admin), on("", root), "/admin", "/"},
		"no hosts, one app": {basicAuth, "defaultBackend: " + to(1), on("", root, at("Prefix", "/hooks", 1)), "/ /x", "/hooks"},
		"no hosts, 2 apps":  {basicAuth, on("", root), on("", at("Prefix", "/", 2)), "", "/ /admin"},
		"a foreign host":    {basicAuth, on("example.org", admin), on("", root), "/admin", "/"},
		"another host":      {basicAuth, on(other, admin), on(www, root), "/admin", "/"},
		"published on one":  {basicAuth, on(other, root), on(www, root), "", "/ /admin"},
		"a host's settings": {basicAuth, "rules: [{host: " + www + "}]", on(www, at("Prefix", "/a", 2)), "/a", ""},
		"client certificates": {
			"nginx.ingress.kubernetes.io/auth-tls-secret: ca", on(www, admin), on(www, at("Prefix", "/shop", 2)), "/shop", "",
		},
	} {
		// The open Ingress is the older one, which otherwise wins.
		plan := Decide(zone(), facts(t, "{metadata: {name: open}, spec: {"+c.open+"}}",
			"{metadata: {name: protected, annotations: {"+c.annotation+"}}, spec: {"+c.protected+"}}"))
		open := plan.Outcomes[0]
		site := plan.Sites[open.Labels[len(open.Labels)-1]]
		for path := range strings.FieldsSeq(c.refused) {
			if got := site.Match(path); got == nil || !got.Protected || len(got.Pods) > 0 {
				t.Errorf("%s: %s leads to %+v", name, path, got)
			}
		}
		for path := range strings.FieldsSeq(c.served) {
			if got := site.Match(path); got == nil || len(got.Pods) == 0 {
				t.Errorf("%s: %s is not served", name, path)
			}
		}
		if told := strings.Contains(fmt.Sprint(open.Warnings), "/protected are refused"); told != (c.refused != "") {
			t.Errorf("%s: the open Ingress gets %v", name, open.Warnings)
		}
	}
}

func TestServiceThatAsksForProtectionIsNotServed(t *testing.T) {
	for key, refused := range map[string]bool{"konghq.com/plugins": true, "service.beta.kubernetes.io/load-balancer-source-ranges": false} {
		f := facts(t, "{metadata: {name: a}, spec: {defaultBackend: "+to(1)+"}}")
		f.Services = reduced(t, ReduceService, "{metadata: {name: s1, annotations: {"+key+": x}}, spec: {ports: [{port: 80}]}}")
		plan := Decide(zone(), f)
		got, warnings := plan.Sites[zone().Label("", "a")].Match("/"), fmt.Sprint(plan.Outcomes[0].Warnings)
		if (len(got.Pods) == 0) != refused || strings.Contains(warnings, key) != refused {
			t.Errorf("%s gives %+v and %s", key, got, warnings)
		}
	}
}

func TestTooManyProtectedPathsServeNothing(t *testing.T) {
	plan := Decide(zone(), facts(t, "{metadata: {name: a}, spec: {defaultBackend: "+to(1)+"}}",
		"{metadata: {name: b, annotations: {"+basicAuth+"}}, spec: {rules: [{http: {paths: ["+strings.Repeat(at("Exact", "/a", 1)+",", maxProtected+1)+"]}}]}}"))
	if o := plan.Outcomes[0]; len(plan.Sites) != 0 || o.Warnings[0].Reason != "TooManyPaths" {
		t.Errorf("there are %d sites, and the open Ingress gets %v", len(plan.Sites), o.Warnings)
	}
}
