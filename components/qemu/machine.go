//go:build linux

package qemu

import (
	"cmp"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strconv"

	"golang.org/x/sys/unix"

	"github.com/berth/berth/components/programs"
	"github.com/berth/berth/components/qemu/internal/seed"
	"github.com/berth/berth/netns"
)

// Where QEMU sees its files. They are constants, so that nothing of a stranger's stands in its arguments.
const (
	insideDir     = "/guest"
	insideImage   = insideDir + "/image.qcow2"
	insideProgram = insideDir + "/" + seedDir + "/" + seed.Program
	// monitorSocket is an abstract one, so only what is in the guest's network namespace reaches it: QEMU and the daemon.
	monitorSocket = "berth-qmp"
)

const (
	emulator = "qemu-system-x86_64"
	diskTool = "qemu-img"
	kvmPath  = "/dev/kvm"
	// poweroffEvent is logged when a guest turns itself off. Unlike an exit status, a later daemon can read it.
	poweroffEvent = "qemu_system_shutdown_request"
)

// A machine is what a QEMU is started with, apart from the guest's own files and size.
type machine struct {
	// bin is the directory of QEMU's programs.
	bin            string
	image, program string
	accelerator    Accelerator
	// savedModel is set if QEMU is to wait for saved memory, and is the machine type that saved it.
	savedModel string
}

func findQEMU() (bin string, err error) {
	if runtime.GOARCH != "amd64" {
		return "", errors.New("guests need an x86-64 host")
	}
	// The sandbox shows QEMU nothing outside /usr, so the PATH is no guide.
	for _, dir := range []string{"/usr/local/bin", "/usr/bin"} {
		if unix.Access(filepath.Join(dir, emulator), unix.X_OK) == nil && unix.Access(filepath.Join(dir, diskTool), unix.X_OK) == nil {
			return dir, nil
		}
	}
	return "", fmt.Errorf("%s and %s are not in /usr/bin or /usr/local/bin: install the packages qemu-system-x86 and qemu-utils", emulator, diskTool)
}

func findMachine(ctx context.Context, image programs.GuestImage, program string) (m machine, err error) {
	if m.bin, err = findQEMU(); err != nil {
		return m, err
	}
	if m.image, err = image.Install(ctx); err != nil {
		return m, err
	}
	m.program = program
	_, err = virtualSize(m.image)
	return m, err
}

// virtualSize returns the size of the disk in a qcow2 file.
func virtualSize(path string) (int64, error) {
	file, err := os.Open(path)
	if err != nil {
		return 0, fmt.Errorf("read the guest image: %w", err)
	}
	defer file.Close()
	var header struct {
		Magic [4]byte
		_     [20]byte
		Size  int64
	}
	if binary.Read(file, binary.BigEndian, &header) != nil || string(header.Magic[:]) != "QFI\xfb" {
		return 0, fmt.Errorf("the guest image %s is not a qcow2 file: convert it with `qemu-img convert -O qcow2`", path)
	}
	return header.Size, nil
}

// makeOverlay makes a sparse disk on top of the image, and returns its size.
func (m machine) makeOverlay(ctx context.Context, path string, size int64) (int64, error) {
	least, err := virtualSize(m.image)
	if err != nil {
		return 0, err
	}
	size = max(size&^(1<<20-1), least)
	// With -u the image is not opened here, outside the sandbox.
	create := exec.CommandContext(ctx, filepath.Join(m.bin, diskTool),
		"create", "-q", "-f", "qcow2", "-u", "-F", "qcow2", "-b", insideImage, path, strconv.FormatInt(size, 10))
	if output, err := create.CombinedOutput(); err != nil {
		return 0, fmt.Errorf("make the disk: %w: %.300s", err, output)
	}
	return size, nil
}

// cacheMode returns how QEMU writes to a disk file. Both modes pass a guest's flushes on, and neither leaves dirty pages
// on the host, which would count against the guest's cgroup. Some file systems refuse the direct I/O of the faster one.
func cacheMode(disk string) string {
	file, err := os.OpenFile(disk, os.O_RDONLY|unix.O_DIRECT, 0)
	if err != nil {
		return "writethrough"
	}
	file.Close()
	return "none"
}

func (m machine) args(cpus int, memory int64, cache string) []string {
	// The emulated processor is x86-64-v2. One with more features is slower.
	// With a thread for each processor, QEMU can run code that the guest's kernel has just patched away, which panics it.
	accelerator, cpu := "tcg,thread=single,tb-size=256", "qemu64,+ssse3,+sse4.1,+sse4.2,+popcnt,+rdrand,-svm"
	if m.accelerator == KVM {
		// Nested virtualisation is not sold.
		accelerator, cpu = "kvm", "host,-vmx,-svm"
	}
	args := []string{
		filepath.Join(m.bin, emulator), "-nodefaults", "-no-user-config", "-display", "none",
		"-sandbox", "on,obsolete=deny,elevateprivileges=deny,spawn=deny,resourcecontrol=deny",
		"-machine", cmp.Or(m.savedModel, "q35") + ",sata=off,smbus=off,smm=off,vmport=off,dump-guest-core=off", "-accel", accelerator, "-cpu", cpu,
		"-smp", strconv.Itoa(cpus), "-m", fmt.Sprintf("%dM", memory>>20),
		"-trace", poweroffEvent,
		"-chardev", "socket,id=monitor,server=on,wait=off,abstract=on,path=" + monitorSocket, "-mon", "chardev=monitor,mode=control",
		"-chardev", "file,id=console,append=on,path=" + filepath.Join(insideDir, consoleFile), "-serial", "chardev:console",
		// A write that finds the host's disk full pauses the guest, and is repeated when it is resumed. Guests share the image's cached pages.
		"-drive", "if=none,id=disk,format=qcow2,cache=" + cache + ",backing.cache.direct=off,werror=enospc,discard=unmap,detect-zeroes=unmap,file=" +
			filepath.Join(insideDir, diskFile),
		"-device", "virtio-blk-pci,drive=disk,bootindex=0",
		// QEMU shows the seed's directory as a FAT disk, so Berth's binary in it is never copied.
		"-blockdev", "driver=vvfat,node-name=seed,read-only=on,label=CIDATA,dir=" + filepath.Join(insideDir, seedDir),
		"-device", "virtio-blk-pci,drive=seed",
		"-netdev", "tap,id=net,script=no,downscript=no,ifname=" + netns.GuestLink,
		"-device", "virtio-net-pci,netdev=net,romfile=",
		"-device", "virtio-rng-pci",
	}
	if m.savedModel != "" {
		args = append(args, "-S", "-incoming", "defer")
	}
	return args
}

// devices returns those that QEMU opens, with the numbers that Linux fixes for them.
func (m machine) devices() map[string]uint64 {
	devices := map[string]uint64{"/dev/net/tun": unix.Mkdev(10, 200)}
	if m.accelerator == KVM {
		devices[kvmPath] = unix.Mkdev(10, 232)
	}
	return devices
}
