//go:build linux

package update

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/foxboron/go-uefi/efi/signature"
	"github.com/foxboron/go-uefi/efi/util"

	"github.com/berth/berth/appliance/config/configtest"
	"github.com/berth/berth/components/programs"
	"github.com/berth/berth/init/internal/esp"
	"github.com/berth/berth/init/internal/release"
	"github.com/berth/berth/internal/fsutil"
)

// withHole is a program with blocks of zeros, which a guest's file system does not store.
func withHole(name string) string { return name + strings.Repeat("\x00", 20_000) + name }

// flashFirstRelease returns a machine whose root has Kubernetes 1.34.3, and a guest image with some of the nodes' programs.
func flashFirstRelease(t *testing.T, inGuest ...string) (*machine, release.Release) {
	first := withKubernetes("first", "1.34.3")
	m := newMachine(t, first)
	configtest.Run(t, "sh", "-ec", `cd "$0"; touch kube-controller-manager kube-scheduler; chmod 755 *`, m.path("kubernetes/1.34.3"))
	for _, name := range inGuest {
		m.write("guest/usr/lib/berth/node/kubernetes-1.34.3/"+name, withHole(name))
	}
	configtest.Run(t, "sh", "-ec", `cd "$0"; mkdir -p "$1"; truncate --size 40M raw
		mke2fs -q -F -t ext4 -b 4096 -d guest -E offset=$((32 << 20)) raw 8M
		qemu-img convert -c -f raw -O qcow2 -o compression_type=zstd raw "$1/guest.qcow2"; rm -r raw guest`,
		m.dir, fmt.Sprintf("%x/usr/lib/berth/guest", rootHash(first)))
	return m, first
}

func withKubernetes(version, kubernetes string) release.Release {
	r := build(version, 1)
	r.Kubernetes = []string{kubernetes}
	return r
}

// keep ends a trial as PID 1 does, and leaves the machine with the one program of the new root.
func (m *machine) keep(u *Updater, trial *Trial) {
	m.t.Helper()
	u.KeepNodePrograms()
	configtest.Must(m.t, trial.Keep())
	configtest.Run(m.t, "sh", "-ec", `rm -r "$0"; mkdir -p "$0/$1"; cd "$0/$1"; printf %s "$1" >kubernetes; chmod 755 kubernetes
		for name in kube-apiserver kube-controller-manager kube-scheduler kubelet kube-proxy; do ln -s kubernetes $name; done`,
		m.path("kubernetes"), u.Release.Kubernetes[0])
}

// wantKept checks that a daemon with no network finds a version on the data partition, for control planes and for nodes.
func (m *machine) wantKept(version string, content func(name string) string) {
	m.t.Helper()
	source := programs.Nodes{Kubernetes: programs.Kubernetes{Cache: programs.Cache(m.path("var/cache"))}}
	_, err := source.Kubernetes.Find(version)
	configtest.Must(m.t, err)
	files, err := source.Install(m.t.Context(), version, ownArch(m.t), nil)
	configtest.Must(m.t, err)
	for _, file := range files {
		if string(configtest.Load(m.t, file.Path)) != content(file.Name) {
			m.t.Errorf("%s is not the %s of %s", file.Path, file.Name, version)
		}
	}
}

func ownArch(t *testing.T) string { return strings.TrimSpace(configtest.Run(t, "uname", "-m")) }

func TestKubernetesOutlastsItsRoot(t *testing.T) {
	t.Setenv("PATH", "/usr/bin:/usr/sbin:/bin:/sbin")
	m, first := flashFirstRelease(t, "kubelet", "kube-proxy")
	second, third := withKubernetes("second", "1.37.2"), withKubernetes("third", "1.37.3")
	oneProgram := func(version string) func(string) string { return func(string) string { return version } }

	m.keep(m.update(first, second))
	m.wantKept("1.34.3", withHole)

	configtest.Must(t, os.RemoveAll(m.path(fmt.Sprintf("%x", rootHash(first)))))
	m.keep(m.update(second, third))
	m.wantKept("1.34.3", withHole)
	m.wantKept("1.37.2", oneProgram("1.37.2"))

	_, err := m.running(third).Rollback(t.Context(), quiet())
	configtest.Must(t, err)
	m.keep(m.try(second))
	m.wantKept("1.34.3", withHole)
	m.wantKept("1.37.3", oneProgram("1.37.3"))
}

func TestHalfOfTheNodeProgramsIsNotKept(t *testing.T) {
	m, first := flashFirstRelease(t, "kubelet")
	u, _ := m.update(first, withKubernetes("second", "1.37.2"))
	configtest.WantError(t, u.keepNodePrograms(), "read kube-proxy from the guest image")
	if fsutil.Exists(filepath.Join(u.NodesCache, "1.34.3")) || fsutil.Exists(u.path(scratchDir)) {
		t.Errorf("files are left:\n%s", m.contents())
	}
}

func TestUnsignedRootGivesNoPrograms(t *testing.T) {
	m, first := flashFirstRelease(t, "kubelet", "kube-proxy")
	u, _ := m.update(first, withKubernetes("second", "1.37.2"))
	u.SecureBoot = true
	configtest.WantError(t, u.keepNodePrograms(), "Secure Boot would not start")
}

func TestSignedKernelImageNamesItsRoot(t *testing.T) {
	m, hash := &machine{t: t, dir: t.TempDir()}, rootHash(build("one", 1))
	configtest.Run(t, "sh", "-ec", `cd "$0"; echo "quiet roothash=$1" >cmdline; echo code >code
		objcopy -I binary -O elf64-x86-64 --add-section .cmdline=cmdline --set-section-flags .cmdline=alloc,load,data code code.o
		ld -m i386pep --subsystem 10 -o kernel.efi code.o 2>/dev/null
		openssl req -x509 -newkey rsa:2048 -noenc -subj /CN=test -keyout key -out crt 2>/dev/null
		openssl x509 -in crt -outform der -out der; sbsign --key key --cert crt --output kernel.efi kernel.efi 2>/dev/null`, m.dir, fmt.Sprintf("%x", hash))
	database := signature.NewSignatureDatabase()
	configtest.Must(t, database.Append(signature.CERT_X509_GUID, util.EFIGUID{}, configtest.Load(t, m.path("der"))))
	u, entry := &Updater{SecureBoot: true}, esp.Entry{Hash: fmt.Sprintf("%x", hash), Path: m.path("kernel.efi")}
	_, err := u.checkedRoot(entry)
	configtest.WantError(t, err, "Secure Boot would not start")

	u.Signers = database.Bytes()
	if got, err := u.checkedRoot(entry); got != hash || err != nil {
		t.Errorf("got %x, %v", got, err)
	}
	entry.Hash = fmt.Sprintf("%x", rootHash(build("two", 1)))
	_, err = u.checkedRoot(entry)
	configtest.WantError(t, err, "is for another root")
}
