//go:build linux

package process

import (
	"os"
	"strconv"
	"strings"
	"time"
)

// Usage is what a group and those below it take. A group that is gone takes nothing.
type Usage struct {
	// Memory leaves out the page cache.
	Memory int64
	CPU    time.Duration
}

// Usage reads the kernel's counters.
func (g *Group) Usage() Usage {
	if g.unified {
		return Usage{g.counter("", "memory.stat", "anon "), time.Duration(g.counter("", "cpu.stat", "usage_usec ")) * time.Microsecond}
	}
	return Usage{g.counter("memory", "memory.stat", "total_rss "), time.Duration(g.counter("cpuacct", "cpuacct.usage", ""))}
}

// OOMKills counts the processes of the group that the kernel has killed for want of memory. A group that is gone has none.
func (g *Group) OOMKills() int {
	if g.unified {
		return int(g.counter("", "memory.events", "oom_kill "))
	}
	return int(g.counter("memory", "memory.oom_control", "oom_kill "))
}

func (g *Group) counter(controller, file, prefix string) int64 {
	counters, _ := os.ReadFile(g.file(controller, file))
	for line := range strings.Lines(string(counters)) {
		if text, found := strings.CutPrefix(line, prefix); found {
			count, _ := strconv.ParseInt(strings.TrimSpace(text), 10, 64) // the kernel writes a number
			return count
		}
	}
	return 0
}
