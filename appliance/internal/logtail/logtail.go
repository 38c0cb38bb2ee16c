// Package logtail keeps the last lines of a log whose file is another program's.
package logtail

import (
	"fmt"
	"slices"
	"strings"
	"sync"
)

const (
	maxLines = 1000
	maxRunes = 4000
)

// Tail is safe for concurrent use.
type Tail struct {
	mu    sync.Mutex
	lines []string
}

// Write takes one line, as a slog handler writes it.
func (t *Tail) Write(line []byte) (int, error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.lines = append(slices.Delete(t.lines, 0, max(len(t.lines)+1-maxLines, 0)), fmt.Sprintf("%.*s\n", maxRunes, strings.TrimSuffix(string(line), "\n")))
	return len(line), nil
}

// String returns the lines, oldest first.
func (t *Tail) String() string {
	t.mu.Lock()
	defer t.mu.Unlock()
	return strings.Join(t.lines, "")
}
