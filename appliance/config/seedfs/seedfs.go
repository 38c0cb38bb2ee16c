// Package seedfs reads and makes the small FAT and ISO 9660 file systems that hold a seed, without mounting them.
//
// PID 1 points it at whatever disk is attached, so a damaged file system is an error, never a crash.
package seedfs

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"path"
	"slices"
	"strings"
)

const (
	// Label marks a NoCloud disk, in any letter case.
	Label = "CIDATA"
	// Partition is the GPT name of the image's own seed partition.
	Partition = "berth-seed"
)

// The files of a NoCloud seed.
const (
	UserData      = "user-data"
	MetaData      = "meta-data"
	NetworkConfig = "network-config"
)

// The files that make a seed signed, and the namespace of the signature.
const (
	// Sums is the output of sha256sum for the seed's other files, and for whatever they include.
	Sums = "SHA256SUMS"
	// Signature is what `ssh-keygen -Y sign` makes of Sums.
	Signature = Sums + ".sig"
	Namespace = "berth-seed"
)

// ErrUnknown means that a disk holds neither FAT nor ISO 9660.
var ErrUnknown = errors.New("it holds no FAT or ISO 9660 file system")

// Volume is a file system on a disk.
type Volume struct {
	// Label is in upper case.
	Label string

	disk *disk
	tree tree
	err  error // why tree is nil
}

// A tree is one kind of file system. It takes paths as the disk spells them.
type tree interface {
	list(dir string) ([]string, error)
	open(name string) (content io.Reader, size int64, err error)
}

// Open tells a disk's file system and label. If that is damaged, the Volume's methods say how.
func Open(from io.ReaderAt, size int64) (*Volume, error) {
	v := &Volume{disk: &disk{SectionReader: io.NewSectionReader(from, 0, size)}}
	descriptor := make([]byte, 72)
	if _, err := from.ReadAt(descriptor, isoDescriptors); err == nil && string(descriptor[:6]) == "\x01CD001" {
		v.Label = cleanLabel(string(descriptor[40:]))
		v.err = v.guard(func() (err error) {
			v.tree, err = openISO(v.disk)
			return err
		})
		return v, nil
	}
	header, ok := readFATHeader(from)
	if !ok {
		return nil, ErrUnknown
	}
	v.Label = cleanLabel(header.label)
	v.err = v.guard(func() error { return v.openFAT(header) })
	return v, nil
}

func cleanLabel(label string) string { return strings.ToUpper(strings.Trim(label, " \x00")) }

// guard runs a call into a tree. The FAT library trusts what it reads and drops some read errors.
func (v *Volume) guard(call func() error) (err error) {
	defer func() {
		if cause := recover(); cause != nil {
			err = fmt.Errorf("%v", cause)
		}
		if v.disk.err != nil {
			err = v.disk.err
		}
		if err != nil {
			err = fmt.Errorf("the file system is damaged, so make the seed again: %w", err)
		}
	}()
	if v.err != nil {
		return errors.Unwrap(v.err)
	}
	return call()
}

// List returns the names in a directory, where "." is the root.
func (v *Volume) List(dir string) ([]string, error) {
	var names []string
	err := v.guard(func() (err error) {
		names, err = v.tree.list(dir)
		return err
	})
	return names, err
}

// find returns a path as the disk spells it.
func (v *Volume) find(name string) (string, error) {
	found := "."
	for element := range strings.SplitSeq(name, "/") {
		names, err := v.List(found)
		if err != nil {
			return "", err
		}
		i := slices.IndexFunc(names, func(name string) bool { return strings.EqualFold(name, element) })
		if i < 0 {
			return "", fs.ErrNotExist
		}
		found = path.Join(found, names[i])
	}
	return found, nil
}

// ReadFile returns a file of up to limit bytes, whose name may be in any letter case. If there is none, the error
// is fs.ErrNotExist.
func (v *Volume) ReadFile(name string, limit int64) ([]byte, error) {
	name, err := v.find(name)
	if err != nil {
		return nil, err
	}
	data, size := []byte{}, int64(0)
	err = v.guard(func() (err error) {
		var content io.Reader
		if content, size, err = v.tree.open(name); err != nil || size == 0 || size > limit {
			return err
		}
		// In one read: on FAT, a later one that starts inside a cluster runs past the file's end.
		data = make([]byte, size)
		_, err = io.ReadFull(content, data)
		return err
	})
	if err == nil && size > limit {
		return nil, fmt.Errorf("it is larger than %d MiB", limit>>20)
	}
	return data, err
}

// maxReads ends a loop of references. The largest seed in the smallest clusters takes a tenth of it.
const maxReads = 1 << 20

// disk is a read-only file for the library, and remembers the first read that failed.
type disk struct {
	*io.SectionReader
	reads int
	err   error
}

func (d *disk) ReadAt(p []byte, offset int64) (n int, err error) {
	if d.reads++; d.reads > maxReads {
		err = errors.New("its records refer to each other in a loop")
	} else if n, err = d.SectionReader.ReadAt(p, offset); n == len(p) {
		return n, nil
	} else if errors.Is(err, io.EOF) {
		err = errors.New("it is cut short")
	}
	d.err = cmp.Or(d.err, err)
	return n, err
}

func (*disk) Stat() (fs.FileInfo, error) { return nil, errors.ErrUnsupported }
func (*disk) Close() error               { return nil }
