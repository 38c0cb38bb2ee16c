package quota

import (
	"encoding/json"
	"fmt"
	"maps"
	"slices"

	jsonpatch "github.com/evanphx/json-patch/v5"
	"k8s.io/apimachinery/pkg/runtime"
	"sigs.k8s.io/yaml"

	"github.com/berth/berth/appliance/api"
)

// The components that can be overridden.
const (
	Requester         = "requester"
	AccountRequesters = "accountRequesters"
	// Clusters is applied when a cluster is made.
	Clusters = "clusters"
)

// Override applies a gateway's patch for a component to that component's spec.
func Override[T any](g *api.Gateway, component string, spec *T) error {
	return Patch(g.Spec.Overrides, component, spec)
}

// Patch applies a component's JSON merge patch, if it has one. It refuses a field that the spec lacks.
func Patch[T any](overrides map[string]runtime.RawExtension, component string, spec *T) error {
	patch, ok := overrides[component]
	if !ok {
		return nil
	}
	var patched T
	text, err := json.Marshal(spec)
	if err == nil {
		text, err = jsonpatch.MergePatch(text, patch.Raw)
	}
	if err == nil {
		err = yaml.UnmarshalStrict(text, &patched)
	}
	if err != nil {
		return fmt.Errorf("overrides.%s: %w", component, err)
	}
	*spec = patched
	return nil
}

// checkOverrides refuses a patch that is for no component, or that would change whose the component is.
func checkOverrides(g *api.Gateway) error {
	for _, component := range slices.Sorted(maps.Keys(g.Spec.Overrides)) {
		if !slices.Contains([]string{Requester, AccountRequesters, Clusters}, component) {
			return fmt.Errorf("overrides: there is no component %.64q: use %s, %s or %s", component, Requester, AccountRequesters, Clusters)
		}
		var fields map[string]json.RawMessage
		if err := json.Unmarshal(g.Spec.Overrides[component].Raw, &fields); err != nil {
			return fmt.Errorf("overrides.%s: expected fields of its spec", component)
		}
		var nodes api.NodeSettings
		if json.Unmarshal(fields["nodes"], &nodes) == nil && nodes.Local != 0 {
			return fmt.Errorf("overrides.%s: local nodes would make the gateway's users root on the host, so remove nodes.local", component)
		}
		for _, fixed := range []string{"account", "gateway", "running", "sharedOrigin", "suspend"} {
			if _, set := fields[fixed]; set {
				return fmt.Errorf("overrides.%s: the gateway sets %s itself, so remove that", component, fixed)
			}
		}
	}
	return nil
}
