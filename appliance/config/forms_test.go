package config_test

import (
	"encoding/base64"
	"fmt"
	"math/rand/v2"
	"net/http"
	"net/http/httptest"
	"strconv"
	"strings"
	"testing"

	"golang.org/x/text/encoding/unicode"

	"github.com/berth/berth/appliance/config"
	"github.com/berth/berth/appliance/config/configtest"
)

const (
	header    = "#cloud-config\n"
	berthPart = "berth:\n  clusters:\n    - name: web\n      sleepAfter: 5m\n"
	script    = "#!/bin/sh\necho hello\n"
)

func machinePart() string {
	return "hostname: pier-1\nssh_authorized_keys:\n  - " + configtest.Key(1) + " zoë@desk\nntp:\n  enabled: false\n"
}

func sample() string { return header + machinePart() + berthPart }

func describe(t *testing.T, text string) (effective string, warnings []string) {
	t.Helper()
	out, warnings, err := config.Describe(configtest.Save(t, "user-data", text))
	if err != nil {
		t.Fatalf("%v, for:\n%.2000s", err, text)
	}
	return string(out), warnings
}

func encode(text string) string { return base64.StdEncoding.EncodeToString([]byte(text)) }
func crlf(text string) string   { return strings.ReplaceAll(text, "\n", "\r\n") }

func indent(text string) string { return "    " + strings.ReplaceAll(text, "\n", "\n    ") + "\n" }

func part(mediaType, body string) string { return "Content-Type: " + mediaType + "\n\n" + body }

func base64Part(mediaType, body string) string {
	return "Content-Transfer-Encoding: base64\n" + part(mediaType, encode(body))
}

func multipart(boundary string, parts ...string) string {
	return fmt.Sprintf("MIME-Version: 1.0\nContent-Type: multipart/mixed;\n boundary=%q\n\n--%s\n%s\n--%[2]s--\n",
		boundary, boundary, strings.Join(parts, "\n--"+boundary+"\n"))
}

func TestEveryFormGivesTheSameJSON(t *testing.T) {
	want, _ := describe(t, sample())
	for _, value := range []string{`"hostname": "pier-1"`, configtest.Key(1) + " zoë@desk", `"enabled": false`, `"name": "web"`, `"sleepAfter": "5m0s"`} {
		if !strings.Contains(want, value) {
			t.Fatalf("%s is missing from %s", value, want)
		}
	}
	utf16, err := unicode.UTF16(unicode.LittleEndian, unicode.UseBOM).NewEncoder().String(crlf(sample()))
	configtest.Must(t, err)
	machine, berth := configtest.Save(t, "machine", header+machinePart()), configtest.Save(t, "berth", header+berthPart)
	twoParts := multipart("a", part("text/cloud-config", machinePart()), part(`text/cloud-config; charset="us-ascii"`, header+berthPart))
	for name, text := range map[string]string{
		"CRLF":                    crlf(sample()),
		"BOM":                     "\ufeff" + sample(),
		"UTF-16":                  utf16,
		"blank lines first":       "\n  \n" + sample(),
		"header in other case":    "#Cloud-Config \n" + machinePart() + berthPart,
		"host name in other case": strings.Replace(sample(), "pier-1", "PIER-1", 1),
		"YAML 1.1 boolean":        strings.Replace(sample(), "false", "No", 1),
		"document markers":        header + "---\n" + machinePart() + berthPart + "...\n",
		"no final newline":        strings.TrimSpace(sample()),
		"no header":               machinePart() + berthPart,
		"standalone":              machinePart() + "clusters: [{name: web, sleepAfter: 300s}]\n",
		"its own output":          want,
		"JSON":                    header + "{\n\t\"berth\": {\"clusters\": [{\"name\": \"web\", \"sleepAfter\": \"5m\"}]},\n\t\"hostname\": \"pier-1\", \"ntp\": {\"enabled\": false},\n\t\"ssh_authorized_keys\": [\"" + configtest.Key(1) + " zo\\u00eb@desk\"]\n}",
		"merge key":               header + machinePart() + "berth:\n  clusters:\n    - <<: &base {sleepAfter: 5m, name: other}\n      name: web\n",
		"gzip":                    configtest.Gzip(sample()),
		"gzip in two members":     configtest.Gzip(header+machinePart()) + configtest.Gzip(berthPart),
		"base64":                  encode(sample()) + "\n",
		"base64 of gzip":          encode(configtest.Gzip(sample())),
		"MIME":                    twoParts,
		"MIME with CRLF and BOM":  "\ufeff" + crlf(twoParts),
		"MIME in other case":      strings.NewReplacer("Content-Type", "content-type", "text/cloud-config", "Text/Cloud-Config", "multipart", "MULTIPART").Replace(twoParts),
		"MIME in gzip":            configtest.Gzip(twoParts),
		"MIME of one part":        "MIME-Version: 1.0\n" + part("text/cloud-config", sample()),
		"MIME nested":             multipart("outer", twoParts),
		"MIME base64":             multipart("a", base64Part("text/cloud-config", sample())),
		"MIME gzip part":          multipart("a", base64Part("application/x-gzip", configtest.Gzip(sample()))),
		"MIME quoted-printable":   multipart("a", "Content-Transfer-Encoding: quoted-printable\n"+part("text/cloud-config", strings.Replace(sample(), "ë", "=C3=\n=AB", 1))),
		"MIME text/plain":         multipart("a", part("text/plain", sample())),
		"MIME mistyped as script": multipart("a", part("text/x-shellscript", sample())),
		"write-mime-multipart":    configtest.Run(t, "write-mime-multipart", berth, configtest.Save(t, "include", "file://"+machine)+":text/x-include-url"),
		"archive":                 "#cloud-config-archive\n- type: text/cloud-config\n  filename: a\n  launch-index: 0\n  content: |\n" + indent(machinePart()) + "- |\n" + indent(berthPart),
		"archive with CRLF":       crlf("#cloud-config-archive\n- content: |\n" + indent(sample())),
		"archive of binary":       "#cloud-config-archive\n- content: !!binary " + encode(configtest.Gzip(sample())),
		"archive in MIME":         multipart("a", part("text/cloud-config-archive", "- content: |\n"+indent(sample()))),
		"include":                 crlf("#include\n# a comment\nfile://" + machine + "\n\n" + berth + "\n"),
		"include-once":            "#include-once file://" + machine + "\nfile://" + berth,
		"JSON patch": multipart("a", part("text/cloud-config", strings.Replace(sample(), "pier-1", "old", 1)),
			part("text/cloud-config-jsonp", `#cloud-config-jsonp [{"op": "replace", "path": "/hostname", "value": "pier-1"}]`)),
	} {
		t.Run(name, func(t *testing.T) {
			if got, warnings := describe(t, text); got != want || len(warnings) > 0 {
				t.Errorf("got %s with the warnings %q, want %s", got, warnings, want)
			}
		})
	}
	template := header + "{% set n = 1 %}\n" + strings.Replace(machinePart(), "pier-1", "{{ 'PIER' | lower }}-{{ n }}", 1) +
		"{% if v1.distro == 'berth' %}\n" + berthPart + "{% endif %}\n"
	for _, text := range []string{
		"## template: jinja\n" + template, crlf("\ufeff## Template:Jinja\n" + template), configtest.Gzip("## template: jinja\n" + template),
		multipart("a", part("text/jinja2", template)), multipart("a", part("text/jinja", "## template: jinja\n"+template)),
		strings.ReplaceAll("## template: jinja\n"+template, "\n", "\r"),
	} {
		got, warnings := describe(t, text)
		if configtest.WantMessages(t, warnings, "example instance-id"); got != want {
			t.Errorf("got %s, want %s, for:\n%s", got, want, text)
		}
	}
}

// Any stack of containers, over any split into parts, means the same as the plain file.
func TestContainersCompose(t *testing.T) {
	want, _ := describe(t, sample())
	random := rand.New(rand.NewPCG(1, 2))
	var wrap func(depth int, texts ...string) string
	wrap = func(depth int, texts ...string) string {
		if depth == 0 {
			return texts[0]
		}
		var packed string
		switch choice := random.IntN(5); {
		case choice == 0 && len(texts) == 1:
			packed = configtest.Gzip(texts[0])
		case choice == 1 && len(texts) == 1 && strings.ContainsAny(texts[0], "\n\x1f"): // not base64 twice
			packed = encode(texts[0])
		case choice == 2:
			packed = "#include\n"
			for _, text := range texts {
				packed += configtest.Save(t, "part", text) + "\n"
			}
		case choice == 3:
			packed = "#cloud-config-archive\n"
			for _, text := range texts {
				packed += "- type: text/plain\n  content: !!binary " + encode(text) + "\n"
			}
		default:
			var parts []string
			for _, text := range texts {
				parts = append(parts, base64Part("application/octet-stream", text))
			}
			packed = multipart("b"+strconv.Itoa(depth), parts...)
		}
		return wrap(depth-1, packed)
	}
	for range 200 {
		texts := []string{wrap(random.IntN(2), header+machinePart()), wrap(random.IntN(3), crlf(header+berthPart))}
		random.Shuffle(len(texts), func(i, j int) { texts[i], texts[j] = texts[j], texts[i] })
		text := wrap(1+random.IntN(2), texts...)
		if got, warnings := describe(t, text); got != want || len(warnings) > 0 {
			t.Fatalf("got %s with the warnings %q, for %q", got, warnings, text)
		}
	}
}

func TestIncludeOverHTTP(t *testing.T) {
	if !configtest.Isolated(t) {
		return
	}
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		switch r.URL.Path {
		case "/good":
			fmt.Fprint(w, configtest.Gzip(sample()))
		case "/moved":
			http.Redirect(w, r, "/good", http.StatusFound)
		case "/typo":
			fmt.Fprint(w, header+"berth:\n  limitz: {}\n")
		case "/self":
			fmt.Fprint(w, "#include http://"+r.Host+"/self")
		case "/large":
			fmt.Fprint(w, header+strings.Repeat(" ", config.MaxSize))
		case "/busy":
			w.WriteHeader(http.StatusServiceUnavailable)
		default:
			http.NotFound(w, r)
		}
	}))
	defer server.Close()
	want, _ := describe(t, sample())
	if got, _ := describe(t, "#include\n"+server.URL+"/moved\n"); got != want {
		t.Errorf("got %s, want %s", got, want)
	}
	base := strings.Replace(server.URL, "//", "//user:hunter2@", 1)
	for address, want := range map[string]string{
		base + "/typo":        server.URL + `/typo: line 3: unknown key "limitz"`,
		base + "/self":        "does a file include itself",
		base + "/large":       "larger than 16 MiB",
		base + "/busy":        "HTTP status 503",
		base + "/gone":        "line 2: #include: fetch " + server.URL + "/gone: file does not exist",
		"http://127.0.0.1:1/": "connection refused",
		"ftp://127.0.0.1/":    "expected a URL that starts with http://",
	} {
		_, _, err := config.Describe(configtest.Save(t, "user-data", "#include\n"+address+"?token=hunter2\n"))
		if configtest.WantError(t, err, want); strings.Contains(fmt.Sprint(err), "hunter2") {
			t.Errorf("the error gives a secret away: %v", err)
		}
	}
}

func TestMergeRules(t *testing.T) {
	first := part("text/cloud-config", "hostname: first\nberth:\n  publicNames: [a]\n  limits: {cpus: 3}\n")
	second := "hostname: second\nberth:\n  publicNames: [b]\n"
	for _, c := range []struct{ name, part, want string }{
		{"default", part("text/cloud-config", second), "second [b] 2"},
		{"text", part("text/cloud-config", second+"merge_how: list(append)+dict(no_replace,recurse_list)+str()\n"), "first [a b] 3"},
		{"list", part("text/cloud-config", second+"merge_how:\n- {name: list, settings: [prepend]}\n- {name: dict, settings: [recurse_array]}\n"), "first [b a] 3"},
		{"header", "Merge-Type: list(append)+dict(recurse_array)+str()\n" + part("text/cloud-config", second), "first [a b] 3"},
		{"strings", part("text/cloud-config", second+"merge_type: dict(recurse_str)+str(append)\n"), "firstsecond [a] 3"},
		{"no merger", part("text/cloud-config", second+"merge_type: dict(recurse_list,recurse_str)\n"), "first [a] 3"},
		{"delete", part("text/cloud-config", "hostname:\nmerge_how: dict(allow_delete)\n"), " [a] 3"},
	} {
		cfg, warnings, err := config.Reader{}.Read([]byte(multipart("a", first, c.part)))
		configtest.Must(t, err)
		if got := fmt.Sprint(cfg.Hostname, " ", cfg.PublicNames, " ", cfg.Limits.CPUs); got != c.want {
			t.Errorf("%s: got %q, want %q", c.name, got, c.want)
		}
		if c.name == "default" {
			configtest.WantMessages(t, warnings, "part 1: line 1: hostname is ignored, because part 2 sets it too", "berth is ignored")
		}
	}
}
