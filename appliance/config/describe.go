package config

import (
	"encoding/json"
	"fmt"
)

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
