package config

import (
	"cmp"
	"encoding/json"
	"fmt"

	"github.com/berth/berth/appliance/config/internal/yamltree"
	"github.com/berth/berth/appliance/config/netconfig"
)

// A Document is a configuration that remembers which of its settings were written and which are defaults.
//
// It is what Berth stores and sends. A stored default would pass for the user's choice in a later release, and a key
// that an earlier release does not know would stop that release after a rollback.
type Document struct {
	Config *Config
	// Files are those of write_files.
	Files Files
	// Warnings has one for each key and part that Berth will not act on.
	Warnings []string

	schema *yamltree.Node
	// seed is true of a cloud-config.
	seed bool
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

// NobodyCanLogIn is the warning for a seed without a key.
const NobodyCanLogIn = "there is no key under ssh_authorized_keys, so nobody will be able to manage the machine"

// Describe reads a configuration as Load does, or a file of network settings. It returns what is in effect as indented JSON
// that ends in a newline, with secrets redacted. There is a warning for each key and part that Berth will not act on.
func Describe(path string) (effective []byte, warnings []string, err error) {
	data, err := readFile(path)
	if err != nil {
		return nil, nil, err
	}
	var shown any
	switch {
	case netconfig.Is(data):
		shown, warnings, err = describeNetwork(path, netconfig.Parse, data)
	case netconfig.IsOpenStack(data):
		shown, warnings, err = describeNetwork(path, netconfig.ParseOpenStack, data)
	default:
		shown, warnings, err = describeDocument(path, data)
	}
	if err != nil {
		return nil, nil, err
	}
	effective, err = json.MarshalIndent(shown, "", "  ")
	if err != nil {
		return nil, nil, fmt.Errorf("print the configuration: %w", err)
	}
	return append(effective, '\n'), warnings, nil
}

func describeDocument(path string, data []byte) (*Config, []string, error) {
	doc, err := loadDocument(path, data)
	if err != nil {
		return nil, nil, err
	}
	if doc.seed && len(doc.Config.SSHAuthorizedKeys) == 0 && len(doc.Warnings) < maxWarnings {
		doc.Warnings = append(doc.Warnings, NobodyCanLogIn+", unless its meta-data has one")
	}
	return doc.Config.Redacted(), doc.Warnings, nil
}

func describeNetwork(path string, parse func([]byte) (*netconfig.Config, []string, error), data []byte) (*netconfig.Config, []string, error) {
	network, warnings, err := parse(data)
	if err != nil {
		return nil, nil, fmt.Errorf("%s: %w", path, err)
	}
	return cmp.Or(network, &netconfig.Config{}), warnings, nil
}
