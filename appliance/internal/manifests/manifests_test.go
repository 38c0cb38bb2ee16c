package manifests

import (
	"strings"
	"testing"
)

const two = "apiVersion: v1\nkind: ConfigMap\nmetadata: {name: a}\n---\n# nothing\n---\napiVersion: v1\nkind: Namespace\nmetadata: {name: b}\n"

func TestFilesAsPeopleSaveThem(t *testing.T) {
	utf16 := "\xff\xfe" + strings.Join(strings.Split(two, ""), "\x00") + "\x00"
	list := `{"apiVersion": "v1", "kind": "List", "items": [{"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "a"}},
	{"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": "b"}}]}`
	for _, file := range []string{two, "\ufeff" + strings.ReplaceAll(two, "\n", "\r\n"), utf16, "---\n" + two + "---", list} {
		text, err := Decode([]byte(file))
		if objects, _ := Parse(text); err != nil || len(objects) != 2 || nameOf(objects[0]) != "Namespace b" {
			t.Errorf("%q gives %v, %v", file, objects, err)
		}
	}
}

func TestRefusalsQuoteNoValue(t *testing.T) {
	for text, words := range map[string]string{
		"apiVersion: v1\nkind: Secret\nmetadata: {name: a}\nstringdata: {a: hunter2}": "stringdata",
		"apiVersion: v1\nkind: Secret\nstringData: {a: hunter2}":                      "metadata.name",
		two + "---\nhunter2": "document 4",
		"apiVersion: v2\nkind: Secret\nmetadata: {name: a}": "no such kind",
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
