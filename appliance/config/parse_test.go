package config_test

import (
	"encoding/base64"
	"encoding/json"
	"fmt"
	"reflect"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/berth/berth/appliance/config"
	"github.com/berth/berth/appliance/config/configtest"
)

const everySetting = `listen: ":7443"
publicNames: [Berth.Example.org., 192.0.2.1]
clusters: [{name: web, version: v1.34.0, owner: "did:web:example.org", sleepAfter: 1h30m}]
kubernetes: {version: 1.33, paths: {v1.33.9: /opt/k}, releaseURL: "https://mirror.example.org/k"}
postgres: {url: "postgres://u:hunter2@db/berth?sslpassword=hunter2", path: /opt/pg, maxConnections: 50, clusterConnections: 3}
vault: {openbao: {address: "https://bao:8200", tokenFile: /etc/token, caFile: /etc/ca}}
network: {range: 10.100.0.0/16, ports: 20000 - 20999, bind: 192.0.2.1, allow: [192.0.2.7]}
limits: {memory: 1536Mi, cpus: 0.5, processes: 256}
certificates: {lifetime: 48h}
dataDisk: {device: /dev/sdb, wipe: yes}
install: {device: /dev/nvme0n1}
`

func TestEverySetting(t *testing.T) {
	cfg, err := config.Parse([]byte(everySetting))
	configtest.Must(t, err)
	got, err := json.Marshal(cfg)
	configtest.Must(t, err)
	for _, want := range []string{
		`"listen":":7443","publicNames":["berth.example.org","192.0.2.1"]`,
		`[{"name":"web","version":"1.34.0","owner":"did:web:example.org","sleepAfter":"1h30m0s"}]`,
		`{"version":"1.33.9","paths":{"1.33.9":"/opt/k"},"releaseURL":"https://mirror.example.org/k"`,
		`"path":"/opt/pg","maxConnections":50,"clusterConnections":3`,
		`{"address":"https://bao:8200","tokenFile":"/etc/token","caFile":"/etc/ca","mount":"secret"}`,
		`{"range":"10.100.0.0/16","ports":"20000-20999","bind":"192.0.2.1","allow":["192.0.2.7/32"]`,
		`{"memory":"1536Mi","cpus":0.5,"processes":256`, `"lifetime":"48h0m0s"`,
		`"dataDisk":{"device":"/dev/sdb","wipe":true},"install":{"device":"/dev/nvme0n1"}`,
	} {
		if !strings.Contains(string(got), want) {
			t.Errorf("%s is missing from %s", want, got)
		}
	}
	if nested, err := config.Parse([]byte(header + "berth:\n" + indent(everySetting))); err != nil || !reflect.DeepEqual(nested, cfg) {
		t.Errorf("under berth: got %+v, %v; want %+v", nested, err, cfg)
	}
	if shown, _ := describe(t, everySetting); strings.Contains(shown, "hunter2") || !strings.Contains(shown, "postgres://u:") {
		t.Errorf("want the URL without its passwords, got %s", shown)
	}
}

func TestNothingGivesTheDefaults(t *testing.T) {
	for _, text := range []string{"", "\ufeff\r\n", "# nothing yet\n", "{}", header, header + "berth:\n", "limits:\nclusters:\n"} {
		if cfg, err := config.Parse([]byte(text)); err != nil || !reflect.DeepEqual(cfg, config.Default()) {
			t.Errorf("%q: got %+v, %v; want the defaults", text, cfg, err)
		}
	}
}

func badInputs() map[string]string {
	const jinja = "## template: jinja\n" + header
	return map[string]string{
		header + "berth:\n  clustrs: []":                                   `line 3: unknown key "clustrs"; the nearest known key is "clusters"`,
		crlf(header + "berth:\n  clusters:\n  - name: a\n    sleepafter:"): `line 5: clusters[0]: unknown key "sleepafter"; the nearest known key is "sleepAfter"`,
		configtest.Gzip(header + "\nberth: {limits: {cpu: 1}}"):            `line 3: limits: unknown key "cpu"; the nearest known key is "cpus"`,
		jinja + "berth:\n  instal: {}":                                     `line 4: unknown key "instal"`,
		multipart("a", part("text/cloud-config", "berth:\n  vaul: {}")):    `part 1: line 2: unknown key "vaul"`,
		header + "berth:\n  limits: {cpus: 0}":                             "line 3: limits.cpus: expected 0.1 to 1024",
		header + "berth:\n  hostname: a":                                   `line 3: "hostname" belongs beside "berth:"`,
		header + "berth: [a]":                                              `line 2: expected settings`,
		header + "- a":                                                     `line 2: a #cloud-config holds settings`,
		"runcmd: []":                                                       `needs "#cloud-config" as its first line`,
		"listen: a\nlisten: b":                                             `line 2: "listen" is already set on line 1`,
		"limits:\n\tcpus: 1":                                               "takes spaces only",
		"listen: ':1'\n---\nlisten: ':2'":                                  "line 3: a second YAML document",
		"# caf\xe9\n":                                                      "line 1: this is not UTF-8",
		"```yaml\n" + sample():                                             "line 1: this is a Markdown fence",
		header + "hostname:\u00a0a\nberth:":                                "line 2: this line has a no-break space",
		header + "berth:\n\u00a0\u00a0clusters: []":                        "line 3: this line has a no-break space",
		"listen: 7443":                                                     "not an address to listen on",
		"publicNames: ['https://a']":                                       "leave out any scheme",
		"publicNames: a":                                                   "expected a list",
		"clusters: [{name: Web}]":                                          "not a cluster name",
		"clusters: [{name: a}, {name: a}]":                                 `clusters[1].name: "a" is listed twice`,
		"clusters: [{name: a, sleepAfter: 10}]":                            "not a duration",
		"clusters: [{name: a, owner: ann}]":                                "not a DID",
		"kubernetes: {version: 1.40}":                                      "and not 1.40",
		"kubernetes: {version: newest}":                                    "write it like 1.37",
		"kubernetes: {paths: {1.34: /opt/k}}":                              "all three numbers",
		"kubernetes: {paths: {1.34.3: bin}}":                               "not an absolute path",
		"kubernetes: {releaseURL: 'https://u:hunter2@a'}":                  "without a user name or password",
		"postgres: {url: 'postgres://u:hunter2%@db'}":                      "percent-encoded",
		"postgres: {clusterConnections: 300}":                              "expected 2 to 200",
		"postgres: {maxConnections: 1.5}":                                  "a whole number",
		"vault: {keyFile: /k, openbao: {address: 'http://a'}}":             "remove it, or remove vault.openbao",
		"network: {range: 8.8.0.0/16}":                                     "not private",
		"network: {range: 10.0.0.1/16}":                                    "write 10.0.0.0/16",
		"network: {ports: 9-1}":                                            "not a range",
		"limits: {memory: 2GB}":                                            "not a size",
		"limits: {cpus: .nan}":                                             "expected 0.1 to 1024",
		"updateKeys: [id_ed25519.pub]":                                     "not an SSH public key",
		"dataDisk: {wipe: true}":                                           "name a whole disk",
		"install: {device: /dev/../etc/passwd}":                            "name a whole disk",
		"hostname: a_b":                                                    "not a host name",
		"hostname: \"a\\nb\"":                                              "without control characters",
		"hostname: {{ name }}":                                             "## template: jinja",
		"ntp: {servers: ['a b']}":                                          "ntp.servers[0]",
		"ssh_authorized_keys: [hunter2]":                                   "not an SSH public key",
		"ssh_authorized_keys: ['-----BEGIN PRIVATE KEY----- hunter2']":     "this is a private key",
		configtest.Gzip(sample())[:40]:                                     "gzip data is damaged or cut short",
		multipart("abc", part("text/cloud-config", sample()))[:150]:        "cut short",
		"Content-Type: multipart/mixed\n\n":                                "names no boundary",
		multipart("a", "Content-Transfer-Encoding: base64\n\n%%"):          "part 1: the content is not base64",
		"#cloud-config-archive\ncontent: a":                                "is a list",
		"#cloud-config-jsonp\n{":                                           "not a JSON patch",
		"#include\nhttp://127.0.0.1/":                                      "send its content instead",
		header + "merge_how: sets()":                                       "not a merger",
		jinja + "a: hunter2\nb: {{ v1.nope }}":                             "line 4",
		jinja + "a: hunter2\n{% if %}":                                     "render the jinja template",
		jinja + "a: {{ 1 % 0 }}":                                           "render the jinja template",
		jinja + "{% include '/etc/hostname' %}":                            "render the jinja template",
	}
}

func TestBadInputNamesItsCause(t *testing.T) {
	for text, want := range badInputs() {
		_, err := config.Parse([]byte(text))
		if configtest.WantError(t, err, want); strings.Contains(fmt.Sprint(err), "hunter2") {
			t.Errorf("the error gives a secret away: %v", err)
		}
	}
}

func TestLimits(t *testing.T) {
	padded := func(size int) string { return sample() + "#" + strings.Repeat("x", size-len(sample())-1) }
	want, _ := describe(t, sample())
	for _, text := range []string{padded(config.MaxSize), configtest.Gzip(padded(config.MaxSize))} {
		if got, _ := describe(t, text); got != want {
			t.Errorf("at the limit: got %s, want %s", got, want)
		}
	}
	half := base64Part("application/gzip", configtest.Gzip(padded(config.MaxSize/2+1)))
	aliases, nested := header+"a0: &a0 [x, x]\n", sample()
	for i := range 40 {
		aliases += fmt.Sprintf("a%d: &a%[1]d [*a%d, *a%[2]d]\n", i+1, i)
		nested = configtest.Gzip(nested)
	}
	const jinja = "## template: jinja\n" + header
	for _, c := range [][2]string{
		{padded(config.MaxSize + 1), "larger than 16 MiB"},
		{configtest.Gzip(padded(config.MaxSize + 1)), "larger than 16 MiB"},
		{multipart("a", half, half), "larger than 16 MiB"},
		{"#cloud-config-archive\n- &a '" + strings.Repeat("#", 1<<20) + "'\n" + strings.Repeat("- *a\n", 20), "larger than 16 MiB"},
		{header + "a: [" + strings.Repeat("a,", 8_000_000) + "]", "more than 1000000 lines and list items"},
		{aliases, "more than 100000 values"},
		{header + "a: &a [*a]", "nested more than 64 deep"},
		{nested, "nested more than 10 deep"},
		{"#cloud-config-archive\n" + strings.Repeat("- '{}'\n", 300), "more than 256 parts"},
		{jinja + strings.Repeat("#\n", 200<<10), "may hold 256 KiB"},
		{jinja + "{% for i in range(1000000000) %}{% endfor %}", "range may give 10000"},
		{jinja + "{% for i in range(9000) %}" + strings.Repeat("#", 9000) + "{% endfor %}", "larger than 16 MiB"},
		{jinja + "{% for i in [1] recursive %}{{ loop([1]) }}{% endfor %}", "may not be recursive"},
		{jinja + "a: {{ " + strings.Repeat("(", 100_000) + " }}", "more than 1000 words and signs"},
		{jinja + `{% set s = "x" * 5000 %}` + strings.Repeat("{% for c in s %}", 4) + strings.Repeat("{% endfor %}", 4), "more than 3s"},
		{jinja + `{{ ("x" * 4000000000) | length }}`, "128 MiB of memory"},
		{jinja + `{% set s = "xx" %}` + strings.Repeat("{% set s = s ~ s %}", 40), "128 MiB of memory"},
		{jinja + `{% set n = namespace(a=1) %}{% set n.a = n %}{{ n }}`, "rendering takes more than"},
		{jinja + `{{ "x" | center(4000000000) | length }}`, "128 MiB of memory"},
		{header + "a: &a " + strings.Repeat("x", 1<<20) + "\nb: [" + strings.Repeat("*a,", 50_000) + "]", "16 MiB with their aliases expanded"},
		{header + "a: &a\n  ? " + strings.Repeat("x", 1<<20) + "\n  : 1\nb: [" + strings.Repeat("*a,", 20_000) + "]", "16 MiB with their aliases expanded"},
		{"#cloud-config-archive\n- &a 'a: [" + strings.Repeat("x,", 60_000) + "]'\n" + strings.Repeat("- *a\n", 100), "more than 100000 values"},
		{"#cloud-config-archive\n- &a {content-transfer-encoding: base64, content: " + base64.StdEncoding.EncodeToString([]byte(configtest.Gzip(
			"#cloud-config-archive\n#"+strings.Repeat("x", 15<<20)))) + "}\n" + strings.Repeat("- *a\n", 80), "more than 64 MiB together"},
		{header + "merge_how: [[list" + strings.Repeat(", append", 50_000) + "]]", "longer than 1024 bytes"},
		{"#cloud-config-jsonp\n[" + strings.Repeat(`{"op": "add", "path": "/a", "value": 1},`, 1000) + `{"op": "remove", "path": "/a"}]`, "1000 operations"},
	} {
		_, _, err := config.Describe(configtest.Save(t, "user-data", c[0]))
		configtest.WantError(t, err, c[1])
	}
}

// Each item that a merge drops is compared with the list that is kept, which must not take the square of their lengths.
func TestLongListsMerge(t *testing.T) {
	list := "merge_how: list(no_replace)+dict(recurse_list)\na: [[" + strings.Repeat("x,", 45_000) + "]]"
	_, warnings := describe(t, multipart("b", part("text/cloud-config", list), part("text/cloud-config", strings.NewReplacer("[[", "[", "]]", "]").Replace(list))))
	if len(warnings) == 0 || !strings.Contains(warnings[0], "a is ignored") {
		t.Errorf("got the warnings %.200q", warnings)
	}
}

func TestReferenceHasValidExamples(t *testing.T) {
	page := string(configtest.Load(t, "../../docs/configuration.md"))
	examples := regexp.MustCompile("(?s)```yaml\n(.*?)```").FindAllStringSubmatch(page, -1)
	if len(examples) == 0 {
		t.Error("docs/configuration.md has no example")
	}
	for _, example := range examples {
		_, warnings := describe(t, example[1])
		// No key that a reader could use can be printed.
		configtest.WantMessages(t, slices.DeleteFunc(warnings, func(w string) bool { return strings.HasPrefix(w, config.NobodyCanLogIn) }))
	}
}

func TestCheckTakesEachFileOfASeed(t *testing.T) {
	for text, want := range map[string][2]string{
		header + "hostname: a": {`"hostname": "a"`, "nobody will be able to manage the machine"},
		"\ufeffversion: 2\r\nethernets:\r\n  eth0: {addresses: [192.0.2.7]}": {"192.0.2.7/24", "has no mask"},
		`{"links": [{"id": "eth0"}]}`:                                        {`"id": "eth0"`, "no link has an address"},
	} {
		got, warnings := describe(t, text)
		if configtest.WantMessages(t, warnings, want[1]); !strings.Contains(got, want[0]) {
			t.Errorf("%q gives %s", text, got)
		}
	}
}

// FuzzParse checks that what is accepted survives being stored, and that messages are safe on a console.
func FuzzParse(f *testing.F) {
	f.Add([]byte(sample()))
	f.Add([]byte(everySetting))
	for text := range badInputs() {
		f.Add([]byte(text))
	}
	f.Fuzz(func(t *testing.T, data []byte) {
		cfg, warnings, err := config.Reader{}.Read(data)
		if messages := fmt.Sprint(err, warnings); strings.ContainsAny(messages, "\x1b\r\n") {
			t.Errorf("a message has control characters: %q", messages)
		}
		if err != nil {
			return
		}
		stored, err := json.Marshal(cfg)
		configtest.Must(t, err)
		if again, err := config.Parse(stored); err != nil || !reflect.DeepEqual(again, cfg) {
			t.Errorf("stored as %s, %+v came back as %+v, %v", stored, cfg, again, err)
		}
		doc, err := config.Reader{}.ReadDocument(data)
		configtest.Must(t, err)
		stored, err = json.Marshal(doc)
		configtest.Must(t, err)
		if again, err := config.Parse(stored); err != nil || !reflect.DeepEqual(again, cfg) {
			t.Errorf("stored without defaults as %s, %+v came back as %+v, %v", stored, cfg, again, err)
		}
	})
}
