//go:build linux

package agent

import (
	"strings"
	"testing"
)

// SELinux's targeted policy labels what is under /usr/bin as bin_t, which systemd may run, and what is under /var/lib as var_lib_t, which it may not.
func TestSystemdRunsOnlyASystemProgram(t *testing.T) {
	_, rest, _ := strings.Cut(unit, "\nExecStart=")
	line, _, _ := strings.Cut(rest, "\n")
	if !strings.HasPrefix(line, "/usr/bin/") || !strings.HasSuffix(line, " "+installedAgent+" node run") {
		t.Errorf("the unit runs %q", line)
	}
}
