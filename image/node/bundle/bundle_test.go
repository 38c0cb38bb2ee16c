//go:build linux

package main

import (
	"errors"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
)

func TestBundledProgramLoadsOnlyItsOwnFiles(t *testing.T) {
	libc, _ := filepath.Glob("/lib/*-linux-gnu/libc.so.6")
	if len(libc) == 0 {
		t.Fatal("this host does not keep its libraries where Debian does")
	}
	root := t.TempDir()
	b := bundle{libraries: filepath.Dir(libc[len(libc)-1]), root: root, home: filepath.Join(root, "lib")}
	if err := errors.Join(os.Mkdir(filepath.Join(root, "bin"), 0o755), os.Mkdir(b.home, 0o755), b.addProgram("/bin/cat")); err != nil {
		t.Fatal(err)
	}
	cat := exec.Command(filepath.Join(root, "bin", "cat"), "/proc/self/maps")
	cat.Env = []string{"LC_ALL=C"}
	maps, err := cat.CombinedOutput()
	if err != nil || !strings.Contains(string(maps), b.home+"/libc.so.6") {
		t.Fatalf("got %v:\n%s", err, maps)
	}
	for line := range strings.Lines(string(maps)) {
		if strings.Contains(line, "/") && !strings.Contains(line, root) {
			t.Errorf("it has loaded %s", line)
		}
	}
}
