//go:build linux

package limits

import (
	"archive/tar"
	"bytes"
	"compress/gzip"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/klauspost/compress/zstd"

	"github.com/berth/berth/tests/internal/rig"
)

// packed returns a head and twice the cap of one letter, compressed.
func packed(t *testing.T, pack func(io.Writer) io.WriteCloser, head string) string {
	var file bytes.Buffer
	packer := pack(&file)
	_, err := io.WriteString(packer, head)
	for i, block := 0, bytes.Repeat([]byte("a"), 1<<20); i < 2*memoryCap>>20 && err == nil; i++ {
		_, err = packer.Write(block)
	}
	rig.Check(t, err)
	rig.Check(t, packer.Close())
	return file.String()
}

func withGzip(w io.Writer) io.WriteCloser {
	packer, _ := gzip.NewWriterLevel(w, gzip.BestSpeed) // the level exists
	return packer
}

func withZstd(w io.Writer) io.WriteCloser {
	packer, _ := zstd.NewWriter(w, zstd.WithWindowSize(1<<20)) // so does the size
	return packer
}

const endlessTemplate = `{% set s = "x" * 5000 %}{% for a in s %}{% for b in s %}{% for c in s %}{% endfor %}{% endfor %}{% endfor %}`

func TestFirstSignalEndsTheReadingOfAConfiguration(t *testing.T) {
	t.Parallel()
	h := rig.NewHost(t)
	for _, verb := range []string{"check", "apply"} {
		pipe := filepath.Join(t.TempDir(), "pipe")
		rig.Check(t, syscall.Mkfifo(pipe, 0o600))
		var said strings.Builder
		cmd := exec.Command(rig.Binary(), "config", verb, pipe)
		cmd.Stderr = &said
		rig.Check(t, h.Do(cmd.Start))
		// This returns once the command has opened the pipe, and so has its signal handler.
		writer, err := os.OpenFile(pipe, os.O_WRONLY, 0)
		rig.Check(t, err)
		defer writer.Close()
		defer time.AfterFunc(rig.Patience, func() { _ = cmd.Process.Kill() }).Stop()
		rig.Check(t, cmd.Process.Signal(syscall.SIGTERM))
		if err := cmd.Wait(); cmd.ProcessState.ExitCode() != 1 || !strings.Contains(said.String(), "interrupted") {
			t.Errorf("config %s ends with %v and %q", verb, err, &said)
		}
	}
}

func TestFiles(t *testing.T) {
	t.Parallel()
	h := rig.NewHost(t).WithBlankImage()
	d := h.Launch(capped(h, h.ServeCommand("")))
	d.AwaitReady()
	h.Berth("market", "up", "--wait")
	h.Berth("cluster", "create", "web")
	h.Berth("cluster", "stop", "web", "--wait")

	const header, jinja = "#cloud-config\n", "## template: jinja\n#cloud-config\n"
	aliases := header + "a0: &a0 [x, x, x, x, x, x, x, x]\n"
	for i := range 12 {
		aliases += fmt.Sprintf("a%d: &a%[1]d [%s]\n", i+1, strings.Repeat(fmt.Sprintf("*a%d, ", i), 8))
	}
	var index bytes.Buffer
	rig.Check(t, tar.NewWriter(&index).WriteHeader(&tar.Header{Name: "index.json", Size: 2 * memoryCap}))
	files := strings.NewReplacer(
		"GOOD", h.File(header), "NEW", t.TempDir()+"/new",
		"GZIP", h.File(packed(t, withGzip, header)),
		"ALIASES", h.File(aliases),
		"ITEMS", h.File(header+"a: ["+strings.Repeat("a,", 8_000_000)+"]"),
		"NESTED", h.File(strings.Repeat(`{"a":`, 400_000)),
		"PARTS", h.File("#cloud-config-archive\n"+strings.Repeat("- '{}'\n", 10_000)),
		"RANGE", h.File(jinja+"{% for i in range(1000000000) %}{% endfor %}"),
		"LOOPS", h.File(jinja+"{% for i in range(9000) %}"+strings.Repeat("#", 200_000)+"{% endfor %}"),
		"ENDLESS", h.File(jinja+endlessTemplate),
		"REPEAT", h.File(jinja+`{{ ("x" * 4000000000) | length }}`),
		"DOUBLING", h.File(jinja+`{% set s = "xx" %}`+strings.Repeat("{% set s = s ~ s %}", 40)),
		"INCLUDE", h.File("#include\nfile:///dev/zero\n"),
		"MANIFEST", h.File("berth-backup 1\n"+packed(t, withZstd, "M\x3f\xff\xff\xff")),
		"INDEX", h.File(packed(t, withGzip, index.String())),
	)
	for line, limit := range map[string]string{
		"config check /dev/zero": "16 MiB",
		"config apply /dev/zero": "16 MiB",
		"config check GZIP":      "16 MiB",
		"config check ALIASES":   "100000 values",
		"config check ITEMS":     "1000000 lines",
		"config check NESTED":    "depth",
		"config check PARTS":     "256 parts",
		"config check RANGE":     "10000",
		"config check LOOPS":     "16 MiB",
		"config check ENDLESS":   "more than 3s",
		"config check REPEAT":    "128 MiB",
		"config check DOUBLING":  "128 MiB",
		"config check INCLUDE":   "not a file",

		"image seed /dev/zero --output NEW":                       "MiB",
		"image seed GOOD --network-config /dev/zero --output NEW": "MiB",
		"image seed GOOD --meta-data /dev/zero --output NEW":      "MiB",

		"status --kubeconfig /dev/zero":                                  "MiB",
		"login ann.test --gateway https://localhost --ca-file /dev/zero": "1 MiB",
		"cluster backup web --to NEW --recipients-file /dev/zero":        "1 MiB",
		"cluster restore new --from MANIFEST --identity /dev/zero":       "1 MiB",
		"cluster restore new --from /dev/zero":                           "not a Berth backup",
		"cluster restore new --from MANIFEST":                            "cannot be used",
		"cluster load-image web INDEX":                                   "MiB",
		"node join":                                                      "token",
		"vm rent --user-data /dev/zero":                                  "64 KiB",
		"vm rent --secret /etc/a=/dev/zero":                              "256 KiB",
		"vm rent --ssh-key /dev/zero":                                    "KiB",
		"market verify-record /dev/zero --repo did:web:a.example":        "MiB",
		"market verify-record NESTED --repo did:web:a.example":           "depth",
	} {
		cmd := capped(h, h.Command(rig.Binary(), strings.Fields(files.Replace(line))...))
		cmd.Stdin = &endless{text: "a"}
		if result := h.Fails(cmd, limit); result.Code != 1 {
			t.Errorf("%s ends with the code %d", line, result.Code)
		}
	}
	rig.Contains(t, h.Berth("cluster", "list"), "web")
}
