package state

import (
	"bytes"
	"encoding/json"
	"fmt"
	"os"

	"github.com/berth/berth/internal/durable"
)

// WriteFile replaces a file of root's in one step, unless it has that content, and returns when its name is on disk too.
func WriteFile(path string, content []byte) error {
	if found, err := os.ReadFile(path); err == nil && bytes.Equal(found, content) {
		return nil
	}
	if err := durable.WriteFile(path, content); err != nil {
		return fmt.Errorf("write %s: %w", path, err)
	}
	return nil
}

// WriteJSON is WriteFile for a value.
func WriteJSON[T any](path string, value T) error {
	text, err := json.MarshalIndent(value, "", "  ")
	if err != nil {
		return fmt.Errorf("write %s: %w", path, err)
	}
	return WriteFile(path, append(text, '\n'))
}
