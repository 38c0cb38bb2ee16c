//go:build linux && !unit

package process

import (
	"crypto/rand"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/berth/berth/netns"
)

const testUser = 0x6fff0001

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func shell(t *testing.T, script string) Spec {
	t.Helper()
	root, errRoot := RootGroup()
	network, errNetwork := netns.New()
	must(t, errors.Join(errRoot, errNetwork))
	group := root.Child("berth-test-" + rand.Text())
	t.Cleanup(func() {
		network.Close()
		must(t, group.Remove())
	})
	must(t, group.Limit(Limits{Memory: 32 << 20, CPUs: 1, Processes: 16}))
	return Spec{
		Args: []string{"/bin/sh", "-c", script}, Env: []string{"PATH=/usr/bin:/bin"}, User: testUser, Hostname: "test",
		Group: group, Network: network, Log: filepath.Join(t.TempDir(), "log"),
	}
}

func TestConfinement(t *testing.T) {
	shown := t.TempDir()
	must(t, os.Chmod(shown, 0o777))
	for script, want := range map[string]string{
		"id -u; id -G":                          fmt.Sprint(testUser),
		"ls /root":                              "No such file",
		"touch /shown/new":                      "Read-only",
		"cat /proc/1/cmdline":                   "No such file",
		"cat; exit 3":                           "exit status 3 from stdin",
		"for i in $(seq 20); do sleep 9 & done": "fork",
		"exec awk 'BEGIN { s = \"x\"; for (i = 0; i < 28; i++) s = s s }'": "killed",
	} {
		spec := shell(t, script)
		spec.Mounts, spec.Stdin = []Mount{{Source: shown, Target: "/shown"}}, []byte("from stdin")
		p, err := Start(spec)
		must(t, err)
		if got := fmt.Sprint(p.Wait(t.Context()), " ", LastLine(spec.Log)); !strings.Contains(got, want) {
			t.Errorf("%s gives %q, want %q", script, got, want)
		}
	}
}

func TestAdoptAndStop(t *testing.T) {
	spec := shell(t, "trap '' TERM; echo deaf; exec sleep 600")
	started, err := Start(spec)
	must(t, err)
	sleeps := func(args []string) bool { return slices.Equal(args, []string{"sleep", "600"}) }
	var adopted *Process
	for ; adopted == nil && started.Alive(); time.Sleep(time.Millisecond) {
		adopted, err = Adopt(spec.Group, testUser, sleeps)
		must(t, err)
	}
	if stranger, err := Adopt(spec.Group, testUser+1, sleeps); stranger != nil || err != nil || adopted.PID != started.PID {
		t.Errorf("adopted %v of another user (%v), and %d for %d", stranger, err, adopted.PID, started.PID)
	}
	if must(t, adopted.Stop(unix.SIGTERM, 10*time.Millisecond)); adopted.Alive() {
		t.Error("a process that ignores SIGTERM lives on")
	}
}

func TestLogs(t *testing.T) {
	path := filepath.Join(t.TempDir(), "log")
	must(t, os.WriteFile(path, []byte("one\ntwo\nthree\n"), 0o600))
	must(t, RotateLog(path))
	for tail, want := range map[int]string{-1: "one\ntwo\nthree\n", 0: "", 2: "two\nthree\n", 9: "one\ntwo\nthree\n"} {
		var got strings.Builder
		if must(t, CopyLog(t.Context(), &got, path, tail, false)); got.String() != want {
			t.Errorf("tail %d gives %q, want %q", tail, &got, want)
		}
	}
	must(t, errors.Join(os.Truncate(path, maxLog), RotateLog(path)))
	for name, want := range map[string]int64{path: 0, path + ".1": maxLog} {
		if info, err := os.Stat(name); err != nil || info.Size() != want {
			t.Errorf("after a rotation %s is %v, %v; want %d bytes", name, info, err, want)
		}
	}
	must(t, os.Symlink(path, path+".link"))
	if err := CopyLog(t.Context(), os.Stderr, path+".link", -1, false); err == nil {
		t.Error("a link is followed")
	}
}

func TestBurstFollowsTheQuotaDown(t *testing.T) {
	group := shell(t, "").Group
	must(t, group.Limit(Limits{Memory: 32 << 20, CPUs: 0.5, Processes: 16}))
	files, _ := filepath.Glob(group.file("cpu", "cpu.*burst*"))
	if len(files) != 1 {
		t.Fatalf("the group has the bursts %q: this test needs Linux 5.14", files)
	}
	if burst, err := os.ReadFile(files[0]); string(burst) != "50000\n" {
		t.Errorf("the burst is %q: %v", burst, err)
	}
}
