//go:build linux

package reaper_test

import (
	"errors"
	"fmt"
	"os"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/berth/berth/init/internal/reaper"
)

// Each child leaves an orphan that ends at about the same moment, with a code that nobody may be handed.
func TestExitCodesAmongOrphans(t *testing.T) {
	if err := unix.Prctl(unix.PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0); err != nil {
		t.Fatal(err)
	}
	r := reaper.New()
	defer r.Close()
	var all sync.WaitGroup
	for want := range 100 {
		all.Go(func() {
			child, err := r.Start(reaper.Command{Args: []string{"/bin/sh", "-c", fmt.Sprintf("(sleep 0.01; exit 111) & exit %d", want)}})
			if err != nil {
				t.Error(err)
			} else if got := child.Wait(); got != want {
				t.Errorf("got code %d, want %d", got, want)
			}
		})
	}
	all.Wait()

	pid, err := r.Run("/bin/sh", "-c", "sleep 0.05 >/dev/null 2>&1 & echo $!")
	if err != nil {
		t.Fatal(err)
	}
	// A zombie keeps its directory.
	for start := time.Now(); ; time.Sleep(10 * time.Millisecond) {
		if _, err := os.Stat("/proc/" + strings.TrimSpace(pid)); err != nil && r.Childless() {
			break
		} else if time.Since(start) > time.Minute {
			t.Fatal("an orphan was not reaped")
		}
	}
}

func TestFailures(t *testing.T) {
	r := reaper.New()
	defer r.Close()
	if _, err := r.Run("/nonexistent"); !errors.Is(err, syscall.ENOENT) {
		t.Errorf("got %v for a missing program", err)
	}
	if _, err := r.Run("/bin/sh", "-c", "echo no room >&2; exit 8"); fmt.Sprint(err) != "/bin/sh ended with code 8: no room" {
		t.Errorf("got %v", err)
	}
	child, err := r.Start(reaper.Command{Args: []string{"/bin/sleep", "600"}})
	if err != nil {
		t.Fatal(err)
	}
	if r.Childless() {
		t.Error("a running child does not count")
	}
	child.Signal(syscall.SIGKILL)
	if got := child.Wait(); got != 137 {
		t.Errorf("got code %d after SIGKILL, want 137", got)
	}
}
