//go:build linux

package process

import (
	"os"
	"strconv"
	"strings"
)

// OutOfMemory reports whether the kernel has killed a process of the group for want of memory.
func (g *Group) OutOfMemory() bool { return g.OOMKills() > 0 }

// OOMKills counts the processes of the group that the kernel has killed for want of memory. A group that is gone has none.
func (g *Group) OOMKills() int {
	name := "memory.oom_control"
	if g.unified {
		name = "memory.events"
	}
	counters, _ := os.ReadFile(g.file("memory", name))
	for line := range strings.Lines(string(counters)) {
		if text, found := strings.CutPrefix(line, "oom_kill "); found {
			kills, _ := strconv.Atoi(strings.TrimSpace(text)) // the kernel writes a number
			return kills
		}
	}
	return 0
}
