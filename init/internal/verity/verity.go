//go:build linux

// Package verity opens a partition through dm-verity, which checks each block that is read against a root hash.
package verity

import (
	"encoding/binary"
	"encoding/hex"
	"errors"
	"fmt"
	"io"
	"os"
	"unsafe"

	"github.com/google/uuid"
	"golang.org/x/sys/unix"
)

// RootHash is the sha256 at the top of a hash tree.
type RootHash [32]byte

// ParseRootHash reads the hexadecimal form.
func ParseRootHash(text string) (RootHash, error) {
	raw, err := hex.DecodeString(text)
	if err != nil || len(raw) != len(RootHash{}) {
		return RootHash{}, fmt.Errorf("the root hash %q is not 64 hexadecimal digits", text)
	}
	return RootHash(raw), nil
}

// Partitions returns the UUIDs of the data and hash partitions. By the Discoverable Partitions Specification they
// are the two halves of the hash.
func (h RootHash) Partitions() (data, tree string) {
	return uuid.UUID(h[:16]).String(), uuid.UUID(h[16:]).String()
}

// superblock starts a hash partition. It is not trusted: with a wrong one, no block matches the root hash.
type superblock struct {
	Signature     [8]byte
	Version       uint32
	HashType      uint32
	UUID          [16]byte
	Algorithm     [32]byte
	DataBlockSize uint32
	HashBlockSize uint32
	DataBlocks    uint64
	SaltSize      uint16
	_             [6]byte
	Salt          [256]byte
}

// table returns the length in sectors and the parameters of the device-mapper target.
func table(header io.Reader, data, tree string, hash RootHash) (sectors uint64, parameters string, err error) {
	var s superblock
	if err := binary.Read(header, binary.LittleEndian, &s); err != nil {
		return 0, "", fmt.Errorf("read %s: %w", tree, err)
	}
	if string(s.Signature[:]) != "verity\x00\x00" || s.Version != 1 || s.SaltSize == 0 || int(s.SaltSize) > len(s.Salt) {
		return 0, "", fmt.Errorf("%s holds no hash tree", tree)
	}
	// The algorithm is fixed, so that nothing on the disk can choose a weaker one.
	parameters = fmt.Sprintf("1 %s %s %d %d %d 1 sha256 %x %x", data, tree, s.DataBlockSize, s.HashBlockSize, s.DataBlocks, hash, s.Salt[:s.SaltSize])
	return s.DataBlocks * uint64(s.DataBlockSize) / 512, parameters, nil
}

// Open makes a read-only device of the given name from a data and a hash partition, and returns its path.
func Open(name, data, tree string, hash RootHash) (string, error) {
	header, err := os.Open(tree)
	if err != nil {
		return "", err
	}
	defer header.Close()
	sectors, parameters, err := table(header, data, tree, hash)
	if err != nil {
		return "", err
	}
	control, err := os.OpenFile("/dev/mapper/control", os.O_RDWR, 0)
	if err != nil {
		return "", err
	}
	defer control.Close()

	create, load, resume := newRequest(name), newRequest(name), newRequest(name)
	load.header.Target_count = 1
	load.target.Length = sectors
	copy(load.target.Target_type[:], "verity")
	if copy(load.parameters[:], parameters) == len(load.parameters) {
		return "", errors.New("the dm-verity table is too long")
	}
	if err := create.send(control, unix.DM_DEV_CREATE); err != nil {
		return "", fmt.Errorf("create the dm-verity device: %w", err)
	}
	if err := load.send(control, unix.DM_TABLE_LOAD); err != nil {
		return "", errors.Join(fmt.Errorf("load the dm-verity table: %w", err), Close(name))
	}
	// Without DM_SUSPEND_FLAG this call resumes.
	if err := resume.send(control, unix.DM_DEV_SUSPEND); err != nil {
		return "", errors.Join(fmt.Errorf("start the dm-verity device: %w", err), Close(name))
	}
	return fmt.Sprintf("/dev/dm-%d", unix.Minor(create.header.Dev)), nil
}

// Close removes a device that Open made, as soon as nothing uses it.
func Close(name string) error {
	control, err := os.OpenFile("/dev/mapper/control", os.O_RDWR, 0)
	if err != nil {
		return err
	}
	defer control.Close()
	remove := newRequest(name)
	remove.header.Flags = unix.DM_DEFERRED_REMOVE
	if err := remove.send(control, unix.DM_DEV_REMOVE); err != nil {
		return fmt.Errorf("remove the dm-verity device: %w", err)
	}
	return nil
}

// request is the argument of a device-mapper ioctl, with room for one target.
type request struct {
	header     unix.DmIoctl
	target     unix.DmTargetSpec
	parameters [1024]byte
}

func newRequest(name string) *request {
	r := &request{header: unix.DmIoctl{
		Version:    [3]uint32{unix.DM_VERSION_MAJOR},
		Data_size:  uint32(unsafe.Sizeof(request{})),
		Data_start: unix.SizeofDmIoctl,
		Flags:      unix.DM_READONLY_FLAG,
	}}
	copy(r.header.Name[:], name)
	return r
}

func (r *request) send(control *os.File, command uintptr) error {
	if _, _, errno := unix.Syscall(unix.SYS_IOCTL, control.Fd(), command, uintptr(unsafe.Pointer(r))); errno != 0 {
		return errno
	}
	return nil
}
