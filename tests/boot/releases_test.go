//go:build vm

package boot_test

import (
	"bytes"
	"encoding/json"
	"fmt"
	"net"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"
	"time"

	"github.com/google/uuid"

	"github.com/berth/berth/tests/internal/rig"
)

// imageWork has the trees and tools that `make image` leaves.
const imageWork = "../../.tools/image"

// The partitions that updates touch.
const (
	rootA, verityA = 2, 3
	rootB          = 4
	dataPartition  = 7
)

// A release is another build of the image. It leaves out what the tests do not run, to be quick to make and to send.
type release struct {
	version string
	// change is a shell script that runs in the root's tree.
	change string
	// describe changes its release.json.
	describe func(r *description)
	// option replaces console=tty0, which is as long, on the kernel's command line.
	option string
	// unsigned leaves it without a signature for Secure Boot.
	unsigned bool
}

type description struct {
	Version      string         `json:"version"`
	Architecture string         `json:"architecture"`
	PostgreSQL   int            `json:"postgresql"`
	Kubernetes   []string       `json:"kubernetes"`
	Formats      map[string]int `json:"formats"`
}

// emptyRoot is the change for a release that is refused, or never reaches Berth.
const emptyRoot = "rm -r usr/lib/modules usr/lib/x86_64-linux-gnu usr/lib/postgresql usr/bin/*"

func shell(t testing.TB, script string, args ...string) string {
	t.Helper()
	return run("", append([]string{"bash", "-euo", "pipefail", "-c", script, "bash"}, args...)...).must(t)
}

// offset returns where a partition starts, in bytes.
func offset(t testing.TB, disk string, partition int) int64 {
	var listing struct {
		PartitionTable struct{ Partitions []struct{ Start int64 } }
	}
	rig.Check(t, json.Unmarshal([]byte(run("", "sfdisk", "--json", disk).must(t)), &listing))
	return listing.PartitionTable.Partitions[partition-1].Start * 512
}

func kernelImages(t testing.TB, disk string) []string {
	return strings.Fields(run("", "mdir", "-i", disk+"@@1M", "-b", "::/EFI/Linux").must(t))
}

// editKernel changes a disk's only kernel image.
func editKernel(t testing.TB, disk string, edit func(name string, image []byte) (string, []byte)) {
	name, file := kernelImages(t, disk)[0], disk+".efi"
	run("", "mcopy", "-i", disk+"@@1M", "-n", name, file).must(t)
	run("", "mdel", "-i", disk+"@@1M", name).must(t)
	image, err := os.ReadFile(file)
	rig.Check(t, err)
	name, image = edit(name, image)
	rig.Check(t, os.WriteFile(file, image, 0o600))
	run("", "mcopy", "-i", disk+"@@1M", file, name).must(t)
}

// build makes a release's disk and packs that as `make update` does. It returns the file.
func (m *machine) build(t testing.TB, r release) string {
	disk, described := m.buildDisk(t, r)
	return m.pack(t, disk, described, "key", r.version)
}

// buildDisk also returns the file of the release's description.
func (m *machine) buildDisk(t testing.TB, r release) (string, string) {
	dir := t.TempDir()
	tree, disk := filepath.Join(dir, "tree"), filepath.Join(dir, "disk")
	shell(t, `mkdir "$2"; cp -a "$1"/picked/root/. ../../image/root/. "$2"; cd "$1"/programs
		cp --parents usr/bin/berth usr/lib/berth/{build-time,release.json} "$2"; cd "$2"
		rm -r var/* usr/bin/qemu-* usr/lib/firmware usr/lib/modules/*/{vmlinuz,kernel/drivers/{scsi,net/ethernet}}
		`+r.change, imageWork, tree)
	var d description
	file := filepath.Join(tree, "usr/lib/berth/release.json")
	rig.Check(t, json.Unmarshal([]byte(run("", "cat", file).must(t)), &d))
	if d.Version, d.Kubernetes = r.version, nil; r.describe != nil {
		r.describe(&d)
	}
	text, err := json.Marshal(d)
	rig.Check(t, err)
	rig.Check(t, os.WriteFile(file, text, 0o644))

	hash := regexp.MustCompile(`Root hash:\s+(\w+)`).FindStringSubmatch(
		shell(t, `cd "$1"; mkfs.erofs --quiet -zlz4 -C65536 root tree; veritysetup format root verity`, dir))[1]
	shell(t, `dd if="$2" of="$1"/disk bs=1M count=64 conv=sparse status=none; cd "$1"; truncate --size 5G disk
		dd if=root of=disk bs=1M seek="$3" oflag=seek_bytes conv=notrunc status=none
		dd if=verity of=disk bs=1M seek="$4" oflag=seek_bytes conv=notrunc status=none
		sfdisk --quiet --no-tell-kernel disk <<<"$5"`,
		dir, imageFile, fmt.Sprint(offset(t, imageFile, rootA)), fmt.Sprint(offset(t, imageFile, verityA)), run("", "sfdisk", "--dump", imageFile).must(t))
	for partition, half := range map[int]string{rootA: hash[:32], verityA: hash[32:]} {
		run("", "sfdisk", "--no-tell-kernel", "--part-uuid", disk, fmt.Sprint(partition), uuid.MustParse(half).String()).must(t)
	}
	editKernel(t, disk, func(name string, image []byte) (string, []byte) {
		old := regexp.MustCompile(`[0-9a-f]{64}`).FindString(name)
		if r.option != "" {
			image = bytes.Replace(image, []byte("console=tty0"), []byte(r.option), 1)
		}
		return strings.Replace(name, old, hash, 1), bytes.ReplaceAll(image, []byte(old), []byte(hash))
	})
	if m.secure && !r.unsigned {
		m.sign(t, disk)
	}
	return disk, file
}

func (m *machine) pack(t testing.TB, disk, description, key, name string) string {
	run("", imageWork+"/pack", "update", disk, description, m.path(key), m.path(name+".update")).must(t)
	return m.path(name + ".update")
}

// serve returns the URL of a file in the machine's directory.
func (m *machine) serve(t testing.TB, file string) string {
	listener, err := net.Listen("tcp", m.address(1)+":0")
	rig.Check(t, err)
	t.Cleanup(func() { listener.Close() })
	go http.Serve(listener, http.FileServer(http.Dir(m.dir))) //nolint:errcheck // it ends with the listener
	return "http://" + listener.Addr().String() + "/" + filepath.Base(file)
}

// update sends a release, and waits for the machine to restart into it.
func (m *machine) update(t testing.TB, file, flags string) {
	t.Helper()
	rig.Contains(t, m.ssh("system update "+flags+" "+m.serve(t, file)).must(t), "The machine restarts into Berth")
	m.awaitRestart(t)
}

// awaitUndone waits for the root from before, and returns the cause that it names.
func (m *machine) awaitUndone(t testing.TB, version string) string {
	t.Helper()
	cause := m.expect(t, "Update +The update to "+version+" was undone, because (.*)")
	m.awaitSSH(t)
	if status := m.ssh("system status").must(t); strings.Contains(status, "- Berth "+version) {
		t.Fatalf("the machine still runs %s:\n%s", version, status)
	}
	return cause
}

// secureMachine has a signed disk, firmware with no keys yet, and a seed that asks for encryption.
func secureMachine(t testing.TB, number int) (m *machine, hardware []string) {
	m = newMachine(t, number)
	m.secure = true
	m.serveDHCP(t)
	m.flash(t, "disk")
	run("", "openssl", "req", "-x509", "-newkey", "rsa:2048", "-noenc", "-subj", "/CN=Berth test", "-keyout", m.path("db.key"), "-out", m.path("db.crt")).must(t)
	m.sign(t, m.path("disk"))
	m.seed(t, "vault")
	return m, []string{m.drive("disk", "virtio-blk-pci,bootindex=0"), m.drive("seed", "virtio-blk-pci")}
}

func (m *machine) sign(t testing.TB, disk string) {
	run("", "../../image/sign.sh", disk, m.path("db.key"), m.path("db.crt")).must(t)
}

// seed writes the seed disk in place, since a machine that is on has it open.
func (m *machine) seed(t testing.TB, hostname string, flags ...string) {
	m.seedWith(t, hostname, "", flags...)
}

func (m *machine) seedWith(t testing.TB, hostname, settings string, flags ...string) {
	userData := m.write(t, "user-data", m.userData(t, hostname, "ntp: {enabled: false}\nberth:\n  encryptData: true\n"+settings))
	run("", append([]string{berth, "image", "seed", userData, "--output", m.path("new-seed")}, flags...)...).must(t)
	run("", "dd", "conv=notrunc", "bs=1M", "if="+m.path("new-seed"), "of="+m.path("seed")).must(t)
}

// startTPM starts a TPM that lasts until the power is cut, and returns the arguments for it.
func (m *machine) startTPM(t testing.TB) string {
	state, socket := m.path("tpm"), m.path(fmt.Sprint("tpm", m.boots))
	rig.Check(t, os.MkdirAll(state, 0o700))
	tpm := exec.Command("swtpm", "socket", "--tpm2", "--terminate", "--tpmstate", "dir="+state, "--ctrl", "type=unixio,path="+socket)
	rig.Check(t, tpm.Start())
	m.stopTPM = func() {
		_ = tpm.Process.Kill()
		_ = tpm.Wait()
	}
	for start := time.Now(); time.Since(start) < patience; time.Sleep(20 * time.Millisecond) {
		if _, err := os.Stat(socket); err == nil {
			break
		}
	}
	return "-chardev socket,id=tpm,path=" + socket + " -tpmdev emulator,id=tpm,chardev=tpm -device tpm-tis,tpmdev=tpm"
}
