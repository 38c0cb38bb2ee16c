package manifests

import (
	"errors"
	"os"
	"path/filepath"
	"strings"
	"testing"

	yamlv2 "go.yaml.in/yaml/v2"
	"sigs.k8s.io/yaml"
)

const two = "apiVersion: v1\nkind: ConfigMap\nmetadata: {name: a}\n---\n# nothing\n---\napiVersion: v1\nkind: Namespace\nmetadata: {name: b}\n"

func TestFilesAsPeopleSaveThem(t *testing.T) {
	utf16 := "\xff\xfe" + strings.Join(strings.Split(two, ""), "\x00") + "\x00"
	list := `{"apiVersion": "v1", "kind": "List", "items": [{"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "a"}},
	{"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": "b"}}]}`
	inline := "--- {apiVersion: v1, kind: ConfigMap, metadata: {name: a}}\n...\n--- {apiVersion: v1, kind: Namespace, metadata: {name: b}}"
	for _, file := range []string{two, strings.ReplaceAll(two, "\n", "\r"), inline, "\ufeff" + strings.ReplaceAll(two, "\n", "\r\n"), utf16, "---\n" + two + "---", list} {
		text, err := Decode([]byte(file))
		if objects, _ := Parse(text); err != nil || len(objects) != 2 || nameOf(objects[0]) != "Namespace b" {
			t.Errorf("%q gives %v, %v", file, objects, err)
		}
	}
}

func TestEmptyFiles(t *testing.T) {
	dir := t.TempDir()
	read := func(name, text string) error {
		if err := os.WriteFile(filepath.Join(dir, name), []byte(text), 0o600); err != nil {
			t.Fatal(err)
		}
		_, err := Read(dir)
		return err
	}
	if err := read("off.yaml", "# turned off\n---\n"); !errors.Is(err, errEmpty) {
		t.Errorf("with no object at all, got %v", err)
	}
	if err := read("on.yaml", two); err != nil {
		t.Errorf("with objects in another file, got %v", err)
	}
}

func TestRefusalsQuoteNoValue(t *testing.T) {
	for text, words := range map[string]string{
		"apiVersion: v1\nkind: Secret\nmetadata: {name: a}\nstringdata: {a: hunter2}": "stringdata",
		"apiVersion: v1\nkind: Secret\nstringData: {a: hunter2}":                      "metadata.name",
		two + "---\nhunter2":  "document 4",
		two + "kind: hunter2": "already set",
		`{"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "a"}}` + "\n" + `{"a": "hunter2"}`: "document start",
		"apiVersion: v2\nkind: Secret\nmetadata: {name: a}":                                             "no such kind",
	} {
		if err := Check(text, true); err == nil || !strings.Contains(err.Error(), words) || strings.Contains(err.Error(), "hunter2") {
			t.Errorf("%q gives %v, want %q", text, err, words)
		}
	}
}

func FuzzParse(f *testing.F) {
	f.Add(two)
	f.Add("{apiVersion: v1, kind: List, items: [null, 1]}")
	f.Fuzz(func(t *testing.T, text string) {
		objects, _ := Parse(text)
		for _, o := range objects {
			if o.GetKind() == "" || o.GetName() == "" {
				t.Errorf("it takes %v", o)
			}
		}
	})
}

func FuzzValuesAreReadAsKubectlReadsThem(f *testing.F) {
	f.Add(`{a: yes, b: "yes", c: 0755, d: "1e3", e: 2026-01-02, f: "\tx\n y \n\n", g: 1.0, 8: ~, h: !!binary aGk=, i: "<<"}`)
	f.Add("a: &x {b: 1}\nc: {<<: *x, d: 9007199254740993}\ne: |+\n  one\n\n")
	f.Fuzz(func(t *testing.T, text string) {
		want, err := yaml.YAMLToJSONStrict([]byte(text))
		if err != nil || string(want) == "null" {
			return
		}
		if got, err := nextAsJSON(yamlv2.NewDecoder(strings.NewReader(text))); string(got) != string(want) {
			t.Errorf("got %s, %v, want %s", got, err, want)
		}
	})
}
