package image

import (
	"bytes"
	"fmt"
	"math/rand/v2"
	"strings"
	"testing"

	"github.com/berth/berth/appliance/config/configtest"
)

// The test image has a root of random bytes, and then a seed partition that starts inside a chunk.
const (
	imageSize = 40 << 20
	seedStart = 4<<20 + 4096
	seedSize  = 32 << 20
)

const userData = "#cloud-config\r\nhostname: pier-1\r\nssh_authorized_keys:\r\n" +
	"  - ssh-ed25519 AAAAC3NzaC1lZDI1NTE5AAAAIAEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEB test\r\n"

func noise(size int) []byte {
	data := make([]byte, size)
	_, _ = rand.NewChaCha8([32]byte{byte(size >> 20)}).Read(data)
	return data
}

func makeImage(t *testing.T, seedName string) string {
	t.Helper()
	path := configtest.Save(t, "berth.raw", append(noise(4<<20), make([]byte, imageSize-4<<20)...))
	table := fmt.Sprintf("label: gpt\nstart=2048,size=6144,name=root\nstart=%d,size=%d,name=%s\n", seedStart/512, seedSize/512, seedName)
	configtest.Run(t, "sh", "-c", `printf %s "$1" | sfdisk --quiet --no-tell-kernel "$2"`, "sh", table, path)
	return path
}

// attach returns a loop device for a file.
func attach(t *testing.T, file string, options ...string) string {
	t.Helper()
	device := strings.TrimSpace(configtest.Run(t, "losetup", append(options, "--find", "--show", file)...))
	t.Cleanup(func() { configtest.Run(t, "losetup", "--detach", device) })
	return device
}

// berthImage runs the command, and returns what it wrote to standard error.
func berthImage(t *testing.T, input string, args ...string) (log string, err error) {
	t.Helper()
	var out, problems bytes.Buffer
	command := Command()
	command.SilenceUsage, command.SilenceErrors = true, true
	command.SetArgs(args)
	command.SetIn(strings.NewReader(input))
	command.SetOut(&out)
	command.SetErr(&problems)
	err = command.ExecuteContext(t.Context())
	if (err == nil) != (out.Len() > 0) {
		t.Errorf("berth image %v printed %q with the error %v", args, &out, err)
	}
	return problems.String(), err
}

func mustSucceed(t *testing.T, input string, args ...string) (log string) {
	t.Helper()
	log, err := berthImage(t, input, args...)
	if err != nil {
		t.Fatalf("berth image %v: %v", args, err)
	}
	return log
}

// mustRefuse also checks that the file at untouched stays as it is.
func mustRefuse(t *testing.T, untouched, want string, args ...string) {
	t.Helper()
	before := configtest.Load(t, untouched)
	if _, err := berthImage(t, "no\n", args...); err == nil || !strings.Contains(err.Error(), want) {
		t.Errorf("berth image %v: got %v, want an error with %q", args, err, want)
	}
	if !bytes.Equal(configtest.Load(t, untouched), before) {
		t.Errorf("berth image %v changed %s", args, untouched)
	}
}

// seedFile reads a file of an image's seed with mtools.
func seedFile(t *testing.T, image, name string) string {
	t.Helper()
	return configtest.Run(t, "mtype", "-i", fmt.Sprintf("%s@@%d", image, seedStart), "::"+name)
}
