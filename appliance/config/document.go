package config

import (
	"encoding/json"

	"github.com/berth/berth/appliance/config/internal/yamltree"
)

// A Document is a configuration that remembers which of its settings were written and which are defaults.
//
// It is what Berth stores and sends. A stored default would pass for the user's choice in a later release, and a key
// that an earlier release does not know would stop that release after a rollback.
type Document struct {
	Config *Config
	// Warnings has one for each key and part that Berth will not act on.
	Warnings []string

	schema *yamltree.Node
}

// MarshalJSON returns the settings that were written, with the values that Config has for them. Parse reads the result.
func (d Document) MarshalJSON() ([]byte, error) {
	var settings map[string]any
	if d.schema != nil {
		settings, _ = yamltree.Written(d.schema, d.Config).(map[string]any)
	}
	// The machine's settings have no defaults, and come from meta-data too.
	machine, err := json.Marshal(d.Config.Machine)
	if err == nil {
		err = json.Unmarshal(machine, &settings)
	}
	if err != nil {
		return nil, err
	}
	return json.Marshal(settings)
}
