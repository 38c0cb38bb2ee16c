// Package fsutil has the questions about files that several packages ask. It builds everywhere.
package fsutil

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
)

// Exists reports whether a path is there. One that cannot be read counts as there, so that nothing replaces it by mistake.
func Exists(path string) bool {
	_, err := os.Lstat(path)
	return !errors.Is(err, fs.ErrNotExist)
}

// Attribute returns a small text file, such as one in sysfs, without the space around it. It is empty if it cannot be read.
func Attribute(path ...string) string {
	text, _ := os.ReadFile(filepath.Join(path...))
	return strings.TrimSpace(string(text))
}
