package recipe

import (
	"encoding/json"
	"testing"
)

// A tenant writes the spec, and the daemon that all tenants share reads it.
func FuzzParse(f *testing.F) {
	f.Add(`{"data": [{"secretKey": "a", "remoteRef": {"key": "b", "property": "c"}}], "refreshInterval": "1s"}`)
	f.Add(`{"dataFrom": [{"find": {"name": {"regexp": "^a"}}, "rewrite": [{"regexp": {"source": "(", "target": "$1"}}]}], "target": {"template": {"data": {"a": "{{ .a }}"}}}}`)
	f.Add(`{"data": [null], "dataFrom": [null, {}], "target": null}`)
	f.Fuzz(func(t *testing.T, text string) {
		var spec map[string]any
		if json.Unmarshal([]byte(text), &spec) != nil || spec == nil {
			return
		}
		spec["secretStoreRef"] = map[string]any{"kind": StoreKind, "name": StoreName}
		if recipe, err := Parse("name", spec); recipe == nil && err == nil {
			t.Errorf("%s gives neither a recipe nor an error", text)
		}
	})
}
