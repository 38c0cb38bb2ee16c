package config

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"os"
	"reflect"

	"go.yaml.in/yaml/v3"
)

// MaxSize is the most that a configuration may hold.
const MaxSize = 16 << 20

// Load reads and parses a configuration file.
func Load(path string) (*Config, error) {
	file, err := os.Open(path)
	if err != nil {
		return nil, fmt.Errorf("read the configuration: %w", err)
	}
	defer file.Close()
	data, err := io.ReadAll(io.LimitReader(file, MaxSize+1))
	if err != nil {
		return nil, fmt.Errorf("read the configuration: %w", err)
	}
	cfg, err := Parse(data)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", path, err)
	}
	return cfg, nil
}

// Parse reads a configuration, fills in the defaults and checks it. An error names the line at fault.
func Parse(data []byte) (*Config, error) {
	if len(data) > MaxSize {
		return nil, fmt.Errorf("the configuration is larger than %d MiB", MaxSize>>20)
	}
	var document, second yaml.Node
	documents := yaml.NewDecoder(bytes.NewReader(data))
	if err := documents.Decode(&document); errors.Is(err, io.EOF) {
		return Default(), nil
	} else if err != nil {
		return nil, err
	}
	if err := documents.Decode(&second); !errors.Is(err, io.EOF) && (err != nil || second.Content[0].ShortTag() != "!!null") {
		return nil, errors.New(`the file holds more than one YAML document: remove the "---" between them`)
	}
	root := document.Content[0]
	for i := 0; root.Kind == yaml.MappingNode && i < len(root.Content); i += 2 {
		if root.Content[i].Value == "berth" {
			return fromNode(root.Content[i+1])
		}
	}
	return fromNode(root)
}

// fromNode decodes and checks the schema's own mapping.
func fromNode(node *yaml.Node) (*Config, error) {
	cfg := Default()
	d := decoder{lines: map[string]int{}}
	if err := d.decode(node, reflect.ValueOf(cfg).Elem(), ""); err != nil {
		return nil, err
	}
	if fault := cfg.check(); fault != nil {
		fault.line = d.lineOf(fault.path)
		return nil, fault
	}
	return cfg, nil
}
