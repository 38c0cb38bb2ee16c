//go:build linux && !unit

package requester

import (
	"bufio"
	"cmp"
	"crypto/sha256"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/berth/berth/components/iroh"
	"github.com/berth/berth/components/programs"
)

// inBareGuest returns the guest's script in namespaces of its own, with no dumbpipe, no network and state as its /var/lib.
func inBareGuest(t *testing.T, state, run, archive, sum string) *exec.Cmd {
	const prepare = `ip link set lo up; mount -t tmpfs none /usr/local/bin; mount --bind "$1" /var/lib; mount --bind "$2" /run; shift 2; exec bash -c "$0" dumbpipe.sh "$@"`
	command := exec.CommandContext(t.Context(), "sh", "-ec", prepare, runDumbpipe, state, run, "file://"+archive, sum, "file://"+archive, sum)
	command.Env = []string{"PATH=/usr/sbin:/usr/bin:/sbin:/bin"}
	command.SysProcAttr = &syscall.SysProcAttr{Cloneflags: syscall.CLONE_NEWNET | syscall.CLONE_NEWPID, Unshareflags: syscall.CLONE_NEWNS}
	return command
}

func TestGuestWithoutDumbpipeFetchesIt(t *testing.T) {
	check := func(err error) {
		t.Helper()
		if err != nil {
			t.Fatal(err)
		}
	}
	program, err := programs.Cache(cmp.Or(os.Getenv("BERTH_CACHE_DIR"), "/var/cache/berth")).FindDumbpipe("")
	check(err)
	state, archive := t.TempDir(), filepath.Join(t.TempDir(), "dumbpipe.tar.gz")
	check(exec.Command("tar", "-c", "-I", "gzip -1", "-f", archive, "-C", filepath.Dir(program), "./dumbpipe").Run())
	packed, err := os.ReadFile(archive)
	check(err)

	output, err := inBareGuest(t, state, t.TempDir(), archive, strings.Repeat("0", 64)).CombinedOutput()
	if left, _ := os.ReadDir(filepath.Join(state, "berth-iroh")); err == nil || !strings.Contains(string(output), "did NOT match") || len(left) > 0 {
		t.Fatalf("another archive than the pinned one gives %v, leaves %v, and says %s", err, left, output)
	}

	boot := func() iroh.Ticket {
		run := t.TempDir()
		command := inBareGuest(t, state, run, archive, fmt.Sprintf("%x", sha256.Sum256(packed)))
		output, err := command.StdoutPipe()
		check(err)
		check(command.Start())
		defer func() { _, _ = command.Process.Kill(), command.Wait() }()
		for lines := bufio.NewScanner(output); lines.Scan() && !strings.HasPrefix(lines.Text(), "dumbpipe connect-tcp"); {
			t.Log(lines.Text())
		}
		address, err := os.ReadFile(filepath.Join(run, "guest-fqdn"))
		check(err)
		ticket, err := iroh.ParseTicket(string(address))
		check(err)
		return ticket
	}
	first := boot()
	check(os.Remove(archive))
	if second := boot(); second.Key != first.Key {
		t.Errorf("the guest's key is %x after a boot, and was %x", second.Key, first.Key)
	}
}
