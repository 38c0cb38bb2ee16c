package config

import (
	"encoding/json"
	"fmt"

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

// Describe reads a file as Load does, and returns the effective configuration as indented JSON that ends in a
// newline, with secrets redacted. There is a warning for each key and part that Berth will not act on.
func Describe(path string) (effective []byte, warnings []string, err error) {
	doc, err := LoadDocument(path)
	if err != nil {
		return nil, nil, err
	}
	effective, err = json.MarshalIndent(doc.Config.Redacted(), "", "  ")
	if err != nil {
		return nil, nil, fmt.Errorf("print the configuration: %w", err)
	}
	return append(effective, '\n'), doc.Warnings, nil
}
