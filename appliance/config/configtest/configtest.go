// Package configtest has what the tests of configuration, seeds and the host network share.
package configtest

import (
	"bytes"
	"compress/gzip"
	"encoding/base64"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"
)

const isolatedVariable = "BERTH_TEST_ISOLATED"

// Isolated runs a top-level test again, in network, mount and PID namespaces of its own that have only loopback, and
// without the right to set the clock. It reports whether this is that run; otherwise the test must return at once.
// All that the test starts or mounts ends with it. It needs Linux and root.
func Isolated(t *testing.T) bool {
	t.Helper()
	if os.Getenv(isolatedVariable) == t.Name() {
		return true
	}
	t.Parallel()
	command := exec.CommandContext(t.Context(), "setpriv", "--bounding-set=-sys_time", "--inh-caps=-sys_time", "--pdeathsig=KILL",
		"unshare", "--net", "--pid", "--mount-proc", "--kill-child",
		"sh", "-ec", `mount -t sysfs sysfs /sys; mount -t tmpfs tmpfs /run; ip link set lo up; exec "$@"`, "sh",
		os.Args[0], "-test.v", "-test.timeout=5m", "-test.run=^"+regexp.QuoteMeta(t.Name())+"$")
	command.Env = append(os.Environ(), isolatedVariable+"="+t.Name())
	command.Stderr = t.Output()
	out, err := command.Output()
	if t.Logf("in its own namespaces:\n%s", out); err != nil || !bytes.Contains(out, []byte("--- PASS: "+t.Name())) {
		t.Errorf("it did not pass: %v", err)
	}
	return false
}

// Run returns what a program prints. The program must succeed.
func Run(t testing.TB, name string, args ...string) string {
	t.Helper()
	var problems bytes.Buffer
	command := exec.Command(name, args...)
	command.Stderr = &problems
	out, err := command.Output()
	if err != nil {
		t.Fatalf("%s %q: %v\n%s%s", name, args, err, out, &problems)
	}
	return string(out)
}

// Save writes a file in a new directory, and returns its path.
func Save[T string | []byte](t testing.TB, name string, data T) string {
	t.Helper()
	return SaveIn(t, t.TempDir(), name, data)
}

// SaveIn writes a file below dir, with the directories that it needs, and returns its path.
func SaveIn[T string | []byte](t testing.TB, dir, name string, data T) string {
	t.Helper()
	path := filepath.Join(dir, name)
	Must(t, os.MkdirAll(filepath.Dir(path), 0o700))
	Must(t, os.WriteFile(path, []byte(data), 0o600))
	return path
}

// Load returns a file's content.
func Load(t testing.TB, path string) []byte {
	t.Helper()
	data, err := os.ReadFile(path)
	Must(t, err)
	return data
}

// Must ends the test if there is an error.
func Must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// WantError fails the test unless err has want in its message.
func WantError(t testing.TB, err error, want string) {
	t.Helper()
	if err == nil || !strings.Contains(err.Error(), want) {
		t.Errorf("got %.400v, want an error with %q", err, want)
	}
}

// WantMessages fails the test unless there is one message for each of want, in order, that holds it.
func WantMessages(t testing.TB, messages []string, want ...string) {
	t.Helper()
	ok := len(messages) == len(want)
	for i := 0; ok && i < len(want); i++ {
		ok = strings.Contains(messages[i], want[i])
	}
	if !ok {
		t.Errorf("got the messages %q, want ones with %q", messages, want)
	}
}

// Key returns an SSH public key without a comment. Keys sort as their numbers do, up to 25.
func Key(number byte) string {
	wire := append([]byte("\x00\x00\x00\x0bssh-ed25519\x00\x00\x00\x20\x00"), bytes.Repeat([]byte{number}, 31)...)
	return "ssh-ed25519 " + base64.StdEncoding.EncodeToString(wire)
}

// Gzip packs text.
func Gzip(text string) string {
	var packed strings.Builder
	writer := gzip.NewWriter(&packed)
	// A Builder does not fail.
	_, _ = writer.Write([]byte(text))
	_ = writer.Close()
	return packed.String()
}
