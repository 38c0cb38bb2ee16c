package routes

import (
	"fmt"
	"net/http"
	"slices"
	"strings"
	"testing"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/yaml"
)

const instance = "0123456789abcdef"

func zone() Zone { return Zone{Instance: instance, Domain: "berth.test", Port: 443} }

// reduced reads objects in which ID stands for the instance, and returns those that are kept.
func reduced[O, T any](t *testing.T, reduce func(*O) (T, bool), texts ...string) (kept []T) {
	t.Helper()
	for _, text := range texts {
		object := new(O)
		if err := yaml.UnmarshalStrict([]byte(strings.ReplaceAll(text, "ID", instance)), object); err != nil {
			t.Fatal(err)
		}
		if value, ok := reduce(object); ok {
			kept = append(kept, value)
		}
	}
	return kept
}

// facts has Ingresses in the order of their age. Service n leads to 10.0.0.n.
func facts(t *testing.T, ingresses ...string) Facts {
	f := Facts{
		Ingresses: reduced(t, ReduceIngress, ingresses...),
		Classes: reduced(t, ReduceClass("ours"),
			`{metadata: {name: berth, annotations: {ingressclass.kubernetes.io/is-default-class: "true"}}, spec: {controller: ours}}`,
			`{metadata: {name: nginx}, spec: {controller: theirs}}`),
		Services: reduced(t, ReduceService,
			`{metadata: {name: web}, spec: {ports: [{name: http, port: 80}, {name: admin, port: 81}, {name: dns, port: 53, protocol: UDP}]}}`,
			`{metadata: {name: away}, spec: {type: ExternalName, ports: [{port: 80}]}}`, `{metadata: {name: other, namespace: other}, spec: {ports: [{port: 80}]}}`),
		Slices: reduced(t, ReduceSlice,
			`{metadata: {labels: {kubernetes.io/service-name: web}}, ports: [{name: http, port: 8080}, {name: admin, port: 9090}],
  endpoints: [{addresses: [10.1.0.1]}, {addresses: [10.1.0.2], conditions: {ready: false}}, {addresses: []}]}`,
			`{metadata: {labels: {kubernetes.io/service-name: web}}, ports: [{name: http, port: 8080}], endpoints: [{addresses: [10.1.0.1]}, {addresses: [10.1.0.3]}]}`,
			`{metadata: {labels: {kubernetes.io/service-name: web}}, ports: [{name: http, port: 8080}], endpoints: [{addresses: ["fd00::1"]}, {addresses: [a.test]}]}`,
			`{metadata: {labels: {kubernetes.io/service-name: web}, namespace: other}, ports: [{name: http, port: 8080}], endpoints: [{addresses: [10.1.0.4]}]}`,
			`{metadata: {labels: {kubernetes.io/service-name: away}}, ports: [{port: 80}], endpoints: [{addresses: [10.1.0.5]}]}`),
	}
	for n := range 6 {
		f.Services = append(f.Services, reduced(t, ReduceService, fmt.Sprintf(`{metadata: {name: s%d}, spec: {ports: [{port: 80}]}}`, n))...)
		f.Slices = append(f.Slices, reduced(t, ReduceSlice,
			fmt.Sprintf(`{metadata: {labels: {kubernetes.io/service-name: s%d}}, ports: [{port: 80}], endpoints: [{addresses: [10.0.0.%[1]d]}]}`, n))...)
	}
	for i, in := range f.Ingresses {
		in.CreationTimestamp = metav1.NewTime(time.Unix(int64(i), 0))
	}
	slices.Reverse(f.Ingresses)
	return f
}

func to(n int) string { return fmt.Sprintf("{service: {name: s%d, port: {number: 80}}}", n) }

func at(kind, path string, n int) string {
	return fmt.Sprintf("{pathType: %s, path: %q, backend: %s}", kind, path, to(n))
}

func TestLabels(t *testing.T) {
	seen := map[string]bool{}
	long := strings.Repeat("a", 38)
	for _, row := range [][3]string{
		{"default", "web", "web-default-" + instance}, {"c", "a-b", "a-b-c-" + instance}, {"b-c", "a", "a-b-c-"}, {"c", "a.b", "a-b-c-"},
		{"default", long, long + "-default-" + instance}, {"default", long + "b", long + "b-"}, {"default", long + ".b", long + "-"}, {"default", long + ".c", long + "-"},
	} {
		label := zone().Label(row[0], row[1])
		if _, inZone := zone().labelOf(zone().Host(label)); !inZone || seen[label] || !strings.HasPrefix(label, row[2]) {
			t.Errorf("%s/%s has the label %s, want a good one of its own that starts with %s", row[0], row[1], label, row[2])
		}
		seen[label] = true
	}
}

func TestHosts(t *testing.T) {
	for host, served := range map[string]bool{
		"www-ID.berth.test": true, "a-b-ID.berth.test": true,
		"berth.test": false, "ID.berth.test": false, "wwwID.berth.test": false, "*.berth.test": false, "a.www-ID.berth.test": false, "www-ID": false,
		"web-default-fedcba9876543210.berth.test": false, "www-ID-fedcba9876543210.berth.test": false, "www-ID.berth.test.example.org": false, "www-ID.xberth.test": false,
	} {
		plan := Decide(zone(), facts(t, fmt.Sprintf("{metadata: {name: a}, spec: {rules: [{host: %q, http: {paths: [%s]}}]}}", host, at("Prefix", "/", 1))))
		o := plan.Outcomes[0]
		if served && (len(plan.Sites) != 1 || len(o.Warnings) != 0 || o.Addresses[0].Hostname != strings.ReplaceAll(host, "ID", instance)) ||
			!served && (len(plan.Sites)+len(o.Addresses) != 0 || o.Warnings[0].Reason != "HostRefused") {
			t.Errorf("%s gives %d sites, %v and %v", host, len(plan.Sites), o.Addresses, o.Warnings)
		}
	}
}

func TestPaths(t *testing.T) {
	rule := func(paths ...string) string {
		return "rules: [{host: www-ID.berth.test, http: {paths: [" + strings.Join(paths, ",") + "]}}]"
	}
	plan := Decide(zone(), facts(t,
		"{metadata: {name: z}, spec: {"+rule(at("Prefix", "/a/", 1), at("ImplementationSpecific", "/a/b", 2), at("Exact", "/a/b", 3))+"}}",
		"{metadata: {name: b}, spec: {defaultBackend: "+to(0)+", "+rule(at("Prefix", "/a", 5), at("Exact", "/c/", 4))+"}}"))
	for path, n := range map[string]int{"/": 0, "/a": 1, "/a/": 1, "/ab": 0, "/A": 0, "/a/bc": 1, "/a/b": 3, "/a/b/": 2, "/a/b/c": 2, "/c": 0, "/c/": 4, "/c/d": 0} {
		if got := plan.Sites["www-"+instance].Match(path).Pods; fmt.Sprint(got) != fmt.Sprintf("[10.0.0.%d:80]", n) {
			t.Errorf("%s leads to %v, want Service %d", path, got, n)
		}
	}
	if younger := plan.Outcomes[1]; len(younger.Addresses) != 2 || len(younger.Warnings) != 1 || younger.Warnings[0].Reason != "PathTaken" {
		t.Errorf("the younger Ingress gets %v and %v", younger.Addresses, younger.Warnings)
	}
	for path, plain := range map[string]bool{"/": true, "/a..b/.c": true, "/a/../b": false, "/a/.": false, "/a/..;x/b": false, `/a\..\b`: false, "": false, "*": false} {
		if Plain(path) != plain {
			t.Errorf("Plain(%q) is not %t", path, plain)
		}
	}
}

func TestBackends(t *testing.T) {
	for backend, want := range map[string]string{
		"service: {name: web, port: {number: 80}}":   "[10.1.0.1:8080 10.1.0.3:8080] []",
		"service: {name: web, port: {name: admin}}":  "[10.1.0.1:9090] []",
		"service: {name: web, port: {number: 53}}":   "[] [{BackendRefused Service web has no TCP port 53",
		"service: {name: s1, port: {name: http}}":    "[] [{BackendRefused Service s1 has no TCP port http",
		"service: {name: other, port: {number: 80}}": "[] [{BackendRefused there is no Service other",
		"service: {name: away, port: {number: 80}}":  "[] [{BackendRefused Service away is of type ExternalName",
		"resource: {kind: Bucket, name: web}":        "[] [{BackendRefused only a Service",
	} {
		plan := Decide(zone(), facts(t, "{metadata: {name: a}, spec: {defaultBackend: {"+backend+"}}}"))
		if got := fmt.Sprint(plan.Sites[zone().Label("", "a")].Match("/").Pods, plan.Outcomes[0].Warnings); !strings.HasPrefix(got, want) {
			t.Errorf("%s gives %s, want %s", backend, got, want)
		}
	}
}

func TestClasses(t *testing.T) {
	for _, row := range []struct {
		annotations, class string
		byDefault, served  bool
	}{
		{"", "berth", false, true}, {"", "null", true, true}, {"", "null", false, false}, {"", "nginx", true, false},
		{"kubernetes.io/ingress.class: nginx", "null", true, false}, {"kubernetes.io/ingress.class: berth", "null", false, true},
	} {
		f := facts(t, fmt.Sprintf(`{metadata: {name: a, namespace: b, annotations: {%s}}, spec: {ingressClassName: %s, defaultBackend: %s},
  status: {loadBalancer: {ingress: [{hostname: old-ID.berth.test}, {hostname: theirs.test}]}}}`, row.annotations, row.class, to(1)))
		f.Classes[0].Default = row.byDefault
		plan, want := Decide(Zone{instance, "berth.test", 8443}, f), "[{ theirs.test []}]"
		if row.served {
			want = "[{ a-b-" + instance + ".berth.test [{8443 TCP <nil>}]}]"
		}
		if got := fmt.Sprint(plan.Outcomes[0].Addresses); got != want || (len(plan.Sites) == 1) != row.served {
			t.Errorf("%+v gives %d sites and the status %s", row, len(plan.Sites), got)
		}
	}
}

func TestLimits(t *testing.T) {
	var paths, ingresses []string
	for i := range MaxPaths + 1 {
		paths = append(paths, at("Exact", fmt.Sprint("/", i), 1))
	}
	for i := range MaxNames + 1 {
		ingresses = append(ingresses, fmt.Sprintf("{metadata: {name: a%d}, spec: {rules: [{http: {paths: [%s]}}]}}", i, strings.Join(paths, ",")))
		paths = paths[:1]
	}
	plan := Decide(zone(), facts(t, ingresses...))
	first, last := plan.Outcomes[0], plan.Outcomes[MaxNames]
	if site := plan.Sites[first.Labels[0]]; site.Match(fmt.Sprint("/", MaxPaths)) != nil || first.Warnings[0].Reason != "TooManyPaths" {
		t.Errorf("the path past the limit is served, with %v", first.Warnings)
	}
	if len(plan.Sites) != MaxNames || len(last.Addresses) != 0 || last.Warnings[0].Reason != "TooManyNames" {
		t.Errorf("there are %d sites, and the newest Ingress gets %v and %v", len(plan.Sites), last.Addresses, last.Warnings)
	}
}

func TestCookies(t *testing.T) {
	for _, row := range [][3]string{
		{"Cookie", "a=1; b=2", "a=1; b=2"}, {"Cookie", "__Host-berth-session=1; a=1;__HOST-BERTH=2; b=__Host-berth", "a=1; b=__Host-berth"}, {"Cookie", "__Host-berth=1", ""},
		{"Set-Cookie", "__Host-app=1; Secure; Path=/", "__Host-app=1; Secure; Path=/"}, {"Set-Cookie", "domain=1; Domain=berth.test; Secure;\tDOMAIN = .test", "domain=1; Secure"},
		{"Set-Cookie", "__Host-berth-session=1; Secure", ""}, {"Set-Cookie", " = __host-berth=1", ""},
		{"Clear-Site-Data", `"cookies", "storage"`, `"storage"`}, {"Clear-Site-Data", `"*"`, ""},
	} {
		header := http.Header{row[0]: {row[1], "kept"}}
		ScrubRequest(header)
		ScrubResponse(header)
		if want := slices.DeleteFunc([]string{row[2], "kept"}, func(line string) bool { return line == "" }); !slices.Equal(header[row[0]], want) {
			t.Errorf("%s: %s becomes %q, want %q", row[0], row[1], header[row[0]], want)
		}
	}
}

// FuzzCookies holds the scrubbing against net/http's reading of cookies.
func FuzzCookies(f *testing.F) {
	f.Add("a=1; Domain=berth.test; __Host-berth=2")
	f.Add("__Host-berth=2; domain =x")
	f.Fuzz(func(t *testing.T, line string) {
		if strings.ContainsAny(line, "\r\n") {
			return // no header has these
		}
		header := http.Header{"Cookie": {line}, "Set-Cookie": {line}}
		ScrubRequest(header)
		ScrubResponse(header)
		for _, cookie := range append((&http.Request{Header: header}).Cookies(), (&http.Response{Header: header}).Cookies()...) {
			if cookie.Domain != "" || strings.HasPrefix(cookie.Name, "__Host-berth") {
				t.Errorf("%q leaves %s", line, cookie)
			}
		}
	})
}

func FuzzParseRanges(f *testing.F) {
	f.Add("192.0.2.0/24, 2001:db8::1\r\n")
	f.Add("fe80::1%eth0,,10.0.0.1/33")
	f.Fuzz(func(t *testing.T, list string) {
		ranges, _ := ParseRanges(list)
		for _, prefix := range ranges {
			if !prefix.Contains(prefix.Addr()) {
				t.Errorf("it takes %v", prefix)
			}
		}
	})
}
