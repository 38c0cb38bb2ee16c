package recipe

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"strings"
	"testing"
	"time"

	"sigs.k8s.io/yaml"
)

// A shelf is a vault's contents. A key's older versions are under KEY@VERSION.
type shelf map[string]map[string]any

func (s shelf) Read(_ context.Context, key string, version int) (data, metadata map[string]any, err error) {
	if version != 0 {
		key = fmt.Sprint(key, "@", version)
	}
	return s[key], map[string]any{"name": key}, nil
}

func (s shelf) List(_ context.Context, folder string) (names []string, err error) {
	for key := range s {
		if rest, ok := strings.CutPrefix(key, folder); ok && !strings.Contains(key, "@") {
			names = append(names, strings.SplitAfter(rest, "/")[0])
		}
	}
	slices.Sort(names)
	return slices.Compact(names), nil
}

func parseSpec(t *testing.T, text string) (*Recipe, error) {
	t.Helper()
	spec := map[string]any{"secretStoreRef": map[string]any{"kind": StoreKind, "name": StoreName}}
	if err := yaml.Unmarshal([]byte("{"+text+"}"), &spec); err != nil {
		t.Fatal(err)
	}
	return Parse("name", spec)
}

const fromDB = "dataFrom: [{extract: {key: shop/db}}]"

func one(ref string) string { return "data: [{secretKey: v, remoteRef: {" + ref + "}}]" }

func templated(text string) string {
	return fmt.Sprintf("%s, target: {template: {data: {v: %q}}}", fromDB, text)
}

func TestBuild(t *testing.T) {
	vault := shelf{
		"shop/db": {"user": "shop", "password": "p&ss"}, "shop/db@1": {"user": "old"}, "shop/mail/smtp": {"host": "mx"},
		"nested": {"a.b": "flat", "json": `{"list": [1, {"n": 12345678901234567890}]}`, "coded": "aGk="},
		"odd":    {"a b": "1", "a/b": "2"}, "big": {"v": strings.Repeat("x", 600<<10)},
	}
	for i := range maxReads {
		vault[fmt.Sprint("many/", i)] = map[string]any{}
	}
	for _, c := range []struct{ spec, want, wantErr string }{
		{spec: one("key: shop/db, property: user"), want: "v=shop"},
		{spec: one("key: secret/data/shop/db, property: user, metadataPolicy: None, conversionStrategy: Default"), want: "v=shop"},
		{spec: one("key: shop/db, property: user, version: '1'"), want: "v=old"},
		{spec: one("key: shop/db"), want: `v={"password":"p&ss","user":"shop"}`},
		{spec: one("key: nested, property: a.b"), want: "v=flat"},
		{spec: one("key: nested, property: json.list.1.n"), want: "v=12345678901234567890"},
		{spec: one("key: nested, property: coded, decodingStrategy: Base64"), want: "v=hi"},
		{spec: one("key: shop/db, property: password, decodingStrategy: Auto"), want: "v=p&ss"},
		{spec: fromDB + ", data: [{secretKey: user, remoteRef: {key: nested, property: a.b}}]", want: "password=p&ss user=flat"},
		{spec: "dataFrom: [{extract: {key: shop/db}, rewrite: [{regexp: {source: '^(.*)$', target: 'db_$1'}}]}]", want: "db_password=p&ss db_user=shop"},
		{spec: "dataFrom: [{extract: {key: odd, conversionStrategy: Unicode}}]", want: "a_U0020_b=1 a_U002f_b=2"},
		{spec: "dataFrom: [{find: {path: shop, name: {regexp: smtp}}}]", want: `shop_mail_smtp={"host":"mx"}`},
		{spec: "dataFrom: [{find: {path: shop/, tags: {name: shop/mail/smtp}}}]", want: `shop_mail_smtp={"host":"mx"}`},
		{spec: one("key: gone") + ", " + fromDB + ", target: {deletionPolicy: Merge}", want: "password=p&ss user=shop"},
		{spec: one("key: gone") + ", target: {deletionPolicy: Delete, template: {data: {a: '{{ .v }}'}}}", want: ""},
		{spec: fromDB + ", target: {template: {mergePolicy: Merge, data: {a: b}}}", want: "a=b password=p&ss user=shop"},
		{spec: templated(`{{ .user | upper }}:{{ .password | urlquery }}`), want: "v=SHOP:p%26ss"},
		{spec: templated(`{{ printf "%s:%q 1%%" .user "" | b64enc | b64dec }}`), want: `v=shop:"" 1%`},
		{spec: templated(`{{ index . "none" | default "d" }}{{ if eq .user "shop" }}{{ .user | replace "o" "i" | nindent 2 }}{{ end }}`), want: "v=d\n  ship"},
		{spec: templated(`{{ $a := "é" }}{{ $b := "è" }}` + strings.Repeat(`{{ $a = print $a $a }}{{ $b = print $b $b }}`, 18) +
			`{{ print $a "x" $a | trimAll (print $b "é") }}`), want: "v=x"},

		{spec: one("key: gone"), wantErr: `data[0]: "secret/gone" is not in the vault`},
		{spec: one("key: nested, property: json.list.2"), wantErr: "is not in the vault"},
		{spec: one("key: shop/db, property: slip") + ", target: {deletionPolicy: Delete}", wantErr: `the property "slip"`},
		{spec: one("key: shop/db, property: slip") + ", " + fromDB + ", target: {deletionPolicy: Merge}", wantErr: `the property "slip"`},
		{spec: "dataFrom: [{extract: {key: nested, property: json.slip}}], target: {deletionPolicy: Delete}", wantErr: `the property "json.slip"`},
		{spec: "dataFrom: [{find: {path: gone}}]", wantErr: "Retain leaves the Secret as it is"},
		{spec: "dataFrom: [{find: {name: {regexp: '(a?){1000}'}}}]", wantErr: "at most 1000 steps"},
		{spec: one("key: shop/db, version: last"), wantErr: "not a number"},
		{spec: one("key: shop/db, property: password, decodingStrategy: Base64"), wantErr: "not in Base64"},
		{spec: one("key: ../../sys/policy"), wantErr: "is not a key"},
		{spec: one("key: shop/db, metadataPolicy: Fetch"), wantErr: `does not support metadataPolicy "Fetch"`},
		{spec: "dataFrom: [{find: {path: a/../..}}]", wantErr: "is not a key"},
		{spec: "dataFrom: [{find: {path: many}}]", wantErr: "reads at most"},
		{spec: "dataFrom: [{find: {name: {regexp: '('}}}]", wantErr: "missing closing"},
		{spec: "dataFrom: [{extract: {key: odd}}]", wantErr: "would both be named"},
		{spec: "dataFrom: [{extract: {key: shop/db, property: password}}]", wantErr: "not a JSON object"},
		{spec: "dataFrom: [{}]", wantErr: "either extract or find"},
		{spec: "dataFrom: [{extract: {key: big}}], data: [{secretKey: w, remoteRef: {key: big}}]", wantErr: "at most 1 MiB"},
		{spec: "data: [{secretKey: a b, remoteRef: {key: big}}]", wantErr: "cannot name a value"},
		{spec: "", wantErr: "0 entries"},
		{spec: fromDB + ", secretStoreRef: {name: openbao}", wantErr: "Berth has one store"},
		{spec: fromDB + ", refreshInterval: 1d", wantErr: "not a duration"},
		{spec: fromDB + ", target: {creationPolicy: Merge, deletionPolicy: Delete}", wantErr: "needs creationPolicy Owner"},
		{spec: fromDB + ", target: {template: {templateFrom: []}}", wantErr: "spec.target.template.templateFrom"},
		{spec: fromDB + ", target: {template: {type: kubernetes.io/service-account-token}}", wantErr: "create it directly"},
		{spec: templated(strings.Repeat("x", maxSpec)), wantErr: "at most 64 KiB"},
		{spec: templated(`{{ .missing }}`), wantErr: `no entry for key "missing"`},
		{spec: templated(`{{ env "HOME" }}`), wantErr: `"env" not defined`},
		{spec: templated(`{{ fromJson .password }}`), wantErr: "not JSON"},
		{spec: templated(`{{ with 1 }}{{ else }}{{ range 9999999999 }}{{ end }}{{ end }}`), wantErr: "does not support range"},
		{spec: templated(`{{ define "a" }}x{{ end }}`), wantErr: "does not support range"},
		{spec: templated(`{{ printf "%999999s" "" }}`), wantErr: "give a format"},
		{spec: templated(`{{ $a := .user }}` + strings.Repeat(`{{ $a = print $a $a }}`, 60)), wantErr: "more than 16 MiB"},
		{spec: templated(`{{ $a := .user }}` + strings.Repeat(`{{ $a = replace "" $a $a }}`, 9)), wantErr: "more than 16 MiB"},
	} {
		var content Content
		r, err := parseSpec(t, c.spec)
		if err == nil {
			content, err = r.Build(t.Context(), vault, Metadata{})
		}
		var got []string
		for _, name := range slices.Sorted(maps.Keys(content.Data)) {
			got = append(got, name+"="+string(content.Data[name]))
		}
		message := fmt.Sprint(err)
		if strings.Join(got, " ") != c.want || (err != nil) != (c.wantErr != "") || !strings.Contains(message, c.wantErr) || strings.Contains(message, "p&ss") {
			t.Errorf("%.200s\ngives %.200q, %.300v; want %q, %s", c.spec, got, err, c.want, c.wantErr)
		}
	}
}

func TestMetadata(t *testing.T) {
	own := Metadata{Labels: map[string]string{"a": "own"}, Annotations: map[string]string{"kubectl.kubernetes.io/last-applied-configuration": "{}", "b": "own"}}
	for spec, want := range map[string]string{
		fromDB: "{map[a:own] map[b:own]} ",
		fromDB + ", target: {template: {type: x, metadata: {labels: {user: '{{ .user }}'}}}}": "{map[user:shop] map[]} x",
	} {
		r, err := parseSpec(t, spec)
		if err != nil {
			t.Fatal(err)
		}
		content, err := r.Build(t.Context(), shelf{"shop/db": {"user": "shop"}}, own)
		if got := fmt.Sprintf("%v %s", content.Metadata, content.Type); err != nil || got != want || len(content.Data) != 1 {
			t.Errorf("%s gives %s with %q, %v; want %s", spec, got, content.Data, err, want)
		}
	}
}

func TestDue(t *testing.T) {
	now := time.Now()
	age := func(d time.Duration) func(*Facts) { return func(f *Facts) { f.RefreshedAt = now.Add(-d) } }
	events := []struct {
		name   string
		happen func(*Facts)
	}{
		{"new", func(f *Facts) { f.RefreshedAt = time.Time{} }}, {"damaged", func(f *Facts) { f.Intact = false }},
		{"edited", func(f *Facts) { f.Edited = true }}, {"written", func(f *Facts) { f.Written = true }}, {"failed", func(f *Facts) { f.Ready = false }},
		{"clock", age(-time.Hour)}, {"hour", age(time.Hour)}, {"minute", age(time.Minute)}, {"second", age(time.Second)},
	}
	for spec, want := range map[string]string{
		"refreshPolicy: Periodic":    "new damaged edited written failed clock hour",
		"refreshInterval: 1ms":       "new damaged edited written failed clock hour minute",
		"refreshPolicy: OnChange":    "new damaged edited",
		"refreshPolicy: CreatedOnce": "new damaged",
		"refreshInterval: '0'":       "new damaged",
		"target: {immutable: true}":  "new damaged",
	} {
		r, err := parseSpec(t, fromDB+", "+spec)
		if err != nil {
			t.Fatal(err)
		}
		var got []string
		for _, event := range events {
			facts := Facts{Now: now, RefreshedAt: now, Ready: true, Intact: true}
			if event.happen(&facts); r.Due(facts) {
				got = append(got, event.name)
			}
		}
		if strings.Join(got, " ") != want {
			t.Errorf("with %s it is due when %v, want %s", spec, got, want)
		}
	}
}
