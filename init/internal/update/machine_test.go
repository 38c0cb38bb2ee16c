//go:build linux

package update

import (
	"bytes"
	"crypto/sha256"
	"fmt"
	"io"
	"log/slog"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/berth/berth/appliance/config/configtest"
	"github.com/berth/berth/init/internal/esp"
	"github.com/berth/berth/init/internal/release"
	"github.com/berth/berth/init/internal/signature/signaturetest"
	"github.com/berth/berth/init/internal/updatefile"
	"github.com/berth/berth/init/internal/verity"
	"github.com/berth/berth/internal/fsutil"
)

// A machine is a file for the disk, and directories for its boot and data partitions. No daemon answers on it.
type machine struct {
	t   *testing.T
	dir string
	key signaturetest.Key
}

// build describes a release whose one stored format has the given number.
func build(version string, format int) release.Release {
	return release.Release{Version: version, Architecture: "amd64", PostgreSQL: 17, Kubernetes: []string{"k-" + version}, Formats: map[string]int{"tables": format}}
}

func rootHash(r release.Release) verity.RootHash { return sha256.Sum256([]byte(r.Version)) }

func newMachine(t *testing.T, flashed release.Release) *machine {
	m := &machine{t: t, dir: t.TempDir(), key: signaturetest.NewKey(t, "ed25519")}
	root, tree := rootHash(flashed).Partitions()
	configtest.Run(t, "sh", "-ec", `truncate --size 7M "$0"; echo "$1" | sfdisk --quiet --no-tell-kernel "$0"`, m.path("disk"), `label: gpt
size=1M, name=berth-esp-v1
size=1M, name=berth-root-a, uuid=`+root+`
size=1M, name=berth-verity-a, uuid=`+tree+`
size=1M, name=berth-root-b
size=1M, name=berth-verity-b`)
	m.write(fmt.Sprintf("esp/EFI/Linux/berth-%x.efi", rootHash(flashed)), "a kernel")
	m.write("kubernetes/"+flashed.Kubernetes[0]+"/kube-apiserver", "a program")
	m.write("var/lib/table", "before")
	return m
}

func (m *machine) path(name string) string { return filepath.Join(m.dir, name) }
func (m *machine) write(name, text string) { configtest.SaveIn(m.t, m.dir, name, text) }

func (m *machine) want(name, text string) {
	m.t.Helper()
	if got := string(configtest.Load(m.t, m.path(name))); got != text {
		m.t.Errorf("%s holds %q, want %q", name, got, text)
	}
}

// contents sums up every file.
func (m *machine) contents() string {
	return configtest.Run(m.t, "sh", "-ec", `find "$0" -type f -exec sha256sum {} + | sort`, m.dir)
}

func (m *machine) running(r release.Release) *Updater {
	return &Updater{
		System: m.path("disk"), Root: rootHash(r), Release: r, Dir: m.path("var/update"), Stored: m.path("var/lib"),
		Kubernetes: m.path("kubernetes"), KubernetesCache: m.path("var/cache/kubernetes"), Kubeconfig: m.path("none"),
		NodesCache: m.path("var/cache/nodes/" + ownArch(m.t)),
		WithRoot: func(hash verity.RootHash, work func(string) error) error {
			return work(m.path(fmt.Sprintf("%x", hash)))
		},
		WithESP: func(work func(esp.Dir) error) error { return work(esp.Dir(m.path("esp"))) },
		Online:  func() bool { return true },
		Run: func(args ...string) (string, error) {
			output, err := exec.Command(args[0], args[1:]...).CombinedOutput()
			return string(output), err
		},
		Log: slog.New(slog.DiscardHandler),
	}
}

// runningWith is running with a daemon at a URL.
func (m *machine) runningWith(r release.Release, url string) *Updater {
	m.write("kubeconfig", "{current-context: a, contexts: [{name: a, context: {cluster: a}}], clusters: [{name: a, cluster: {server: '"+url+"'}}]}")
	u := m.running(r)
	u.Kubeconfig = m.path("kubeconfig")
	return u
}

func (m *machine) pack(r release.Release, root string) []byte {
	part := func(text string) *io.SectionReader {
		return io.NewSectionReader(strings.NewReader(text), 0, int64(len(text)))
	}
	var file bytes.Buffer
	parts := updatefile.Parts{Kernel: part("a kernel"), Root: part(root), Verity: part("a tree")}
	configtest.Must(m.t, updatefile.Write(&file, r, fmt.Sprintf("%x", rootHash(r)), parts, m.key.Signer(updatefile.Namespace)))
	return file.Bytes()
}

func quiet() Options { return Options{Progress: func(string, int) {}} }

func (m *machine) send(u *Updater, file []byte, o Options) error {
	_, err := u.Update(m.t.Context(), bytes.NewReader(file), []string{m.key.Public}, o)
	return err
}

// try starts the trial that was asked for. The loader uses up the kernel image's one try before it starts that.
func (m *machine) try(r release.Release) (*Updater, *Trial) {
	m.t.Helper()
	armed, _ := filepath.Glob(m.path(fmt.Sprintf("esp/EFI/Linux/*-%x+1.efi", rootHash(r))))
	if len(armed) != 1 {
		m.t.Fatalf("no kernel image of %s is to be tried:\n%s", r.Version, m.contents())
	}
	configtest.Must(m.t, os.Rename(armed[0], strings.Replace(armed[0], "+1.efi", "+0-1.efi", 1)))
	u := m.running(r)
	trial, err := u.Settle()
	if err != nil || trial == nil {
		m.t.Fatalf("got %v, %v; want a trial", trial, err)
	}
	configtest.Must(m.t, trial.Protect())
	return u, trial
}

// update moves from one release to the trial of another.
func (m *machine) update(from, to release.Release) (*Updater, *Trial) {
	m.t.Helper()
	configtest.Must(m.t, m.send(m.running(from), m.pack(to, "root of "+to.Version), quiet()))
	return m.try(to)
}

// boot starts a root that is not on trial, and checks what it says of the last one.
func (m *machine) boot(r release.Release, outcome string) *Updater {
	m.t.Helper()
	u := m.running(r)
	if trial, err := u.Settle(); err != nil || trial != nil || !strings.Contains(u.Outcome(), outcome) {
		m.t.Fatalf("got %v, %v and the outcome %q; want no trial and %q", trial, err, u.Outcome(), outcome)
	}
	if fsutil.Exists(u.path(beforeDir)) || fsutil.Exists(u.path(scratchDir)) {
		m.t.Error("a copy of the data was left behind")
	}
	return u
}
