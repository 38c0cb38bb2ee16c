//go:build linux

package store

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"syscall"

	"k8s.io/apimachinery/pkg/util/validation"

	"github.com/berth/berth/internal/durable"
)

const format = 1

// A volume's size is a multiple of SizeUnit from MinSize to MaxSize. ext4 takes no file of 16 TiB.
const (
	SizeUnit = 1 << 20
	MinSize  = 16 << 20
	MaxSize  = 15 << 40
)

var (
	// ErrMissing reports a volume of which this appliance has no file at all.
	ErrMissing = errors.New("its files are not on this appliance")
	errNewer   = errors.New("run the newer Berth that wrote it")
)

// Spec is what a volume is made from.
type Spec struct {
	Name string `json:"name"`
	Size int64  `json:"size"`
	// Block is true of a volume that gets no file system.
	Block bool `json:"block,omitempty"`
	// Claim is the namespace/name of the PersistentVolumeClaim that it was made for.
	Claim string `json:"claim,omitempty"`
}

// CheckName refuses a name that no volume can have, and so any that is a path.
func CheckName(name string) error {
	if len(validation.IsDNS1123Label(name)) > 0 {
		return fmt.Errorf("%.80q is not the name of a volume: expected up to 63 lowercase letters, digits and dashes", name)
	}
	return nil
}

// Check refuses a spec that no volume can have.
func (s Spec) Check() error {
	if s.Size < MinSize || s.Size > MaxSize || s.Size%SizeUnit != 0 {
		return fmt.Errorf("a volume has a whole number of MiB from %d MiB to %d TiB, not %d bytes", MinSize>>20, MaxSize>>40, s.Size)
	}
	return CheckName(s.Name)
}

type record struct {
	Format int `json:"format"`
	Spec
	// Node and Session are those of the one attachment that may use the volume, or empty.
	Node    string `json:"node,omitempty"`
	Session string `json:"session,omitempty"`
	// Used is true once it may hold anyone's data.
	Used bool `json:"used,omitempty"`
}

// Info is a volume as it is on disk. Of one whose record is damaged, only the name is known.
type Info struct {
	Spec
	// Allocated is how many bytes it takes of the disk.
	Allocated int64
	// Node has it attached, unless that is empty.
	Node string
	// Used is false until a node has attached it.
	Used   bool
	Damage error
}

// A volumeDir is the directory of one volume.
type volumeDir string

func (d volumeDir) disk() string   { return filepath.Join(string(d), "disk.img") }
func (d volumeDir) record() string { return filepath.Join(string(d), "volume.json") }

func (d volumeDir) read() (record, error) {
	if _, err := os.Stat(string(d)); errors.Is(err, fs.ErrNotExist) {
		return record{}, ErrMissing
	}
	text, err := os.ReadFile(d.record())
	if err != nil {
		return record{}, fmt.Errorf("its record cannot be read (%w): restore a backup", errors.Unwrap(err))
	}
	var r record
	err = json.Unmarshal(text, &r)
	if r.Format > format {
		return record{}, fmt.Errorf("it has format %d, and this Berth knows formats up to %d: %w", r.Format, format, errNewer)
	}
	if err != nil || r.Format < 1 || r.Check() != nil || r.Name != filepath.Base(string(d)) {
		return record{}, errors.New("its record is damaged: restore a backup")
	}
	return r, nil
}

func (d volumeDir) write(r record) error {
	r.Format = format
	text, _ := json.MarshalIndent(r, "", "  ") // nothing in it can fail
	if err := durable.WriteFile(d.record(), append(text, '\n')); err != nil {
		return fmt.Errorf("write the volume's record: %w", err)
	}
	return nil
}

// open refuses a disk that is missing or was cut, whose lost part would read as zeros.
func (d volumeDir) open(r record, flags int) (*os.File, error) {
	disk, err := os.OpenFile(d.disk(), flags, 0)
	if err != nil {
		return nil, fmt.Errorf("its disk cannot be opened (%w): restore a backup", errors.Unwrap(err))
	}
	info, err := disk.Stat()
	if err == nil && info.Size() < r.Size {
		err = fmt.Errorf("its disk is damaged, with %d of its %d bytes left: restore a backup", info.Size(), r.Size)
	}
	if err != nil {
		disk.Close()
		return nil, err
	}
	return disk, nil
}

func (d volumeDir) create(r record, fill func(disk *os.File) error) error {
	if err := os.Mkdir(string(d), 0o700); err != nil {
		return err
	}
	disk, err := os.OpenFile(d.disk(), os.O_RDWR|os.O_CREATE|os.O_EXCL, 0o600)
	if err != nil {
		return err
	}
	defer disk.Close()
	if err := disk.Truncate(r.Size); err != nil {
		return err
	}
	if err := fill(disk); err != nil {
		return err
	}
	return cmp.Or(disk.Sync(), d.write(r))
}

func (d volumeDir) inspect() Info {
	r, err := d.read()
	info := Info{Spec: r.Spec, Node: r.Node, Used: r.Used || err != nil, Damage: err}
	if info.Name = filepath.Base(string(d)); err != nil {
		return info
	}
	disk, err := d.open(r, os.O_RDONLY)
	if info.Damage = err; err != nil {
		return info
	}
	defer disk.Close()
	if stat, err := disk.Stat(); err == nil {
		info.Allocated = stat.Sys().(*syscall.Stat_t).Blocks * 512
	}
	if !r.Block {
		info.Damage = checkExt4(disk)
	}
	return info
}
