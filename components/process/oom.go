//go:build linux

package process

import (
	"os"
	"strings"
)

// OutOfMemory reports whether the kernel has killed a process of the group for want of memory.
// A group that is gone cannot tell, and says no.
func (g *Group) OutOfMemory() bool {
	name := "memory.oom_control"
	if g.unified {
		name = "memory.events"
	}
	counters, _ := os.ReadFile(g.file("memory", name))
	for line := range strings.Lines(string(counters)) {
		if kills, found := strings.CutPrefix(line, "oom_kill "); found {
			return strings.TrimSpace(kills) != "0"
		}
	}
	return false
}
