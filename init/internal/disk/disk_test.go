//go:build linux

package disk

import (
	"bytes"
	"errors"
	"io"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/diskfs/go-diskfs/partition/gpt"
)

const diskSize = 2 << 30

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func reopen(t *testing.T, path string) *Disk {
	t.Helper()
	d, err := Open(path)
	check(t, err)
	t.Cleanup(func() { d.Close() })
	return d
}

func blankDisk(t *testing.T, size int64) string {
	path := filepath.Join(t.TempDir(), "disk")
	check(t, errors.Join(os.WriteFile(path, nil, 0o600), os.Truncate(path, size)))
	return path
}

// flashed returns a larger disk that a small image was copied to. Each partition starts with its own name.
func flashed(t *testing.T, names ...string) string {
	if names == nil {
		names = []string{espName, "root", "tree", seedName}
	}
	d := reopen(t, blankDisk(t, int64(len(names)+2)*mib))
	var partitions []*gpt.Partition
	for _, name := range names {
		p := d.next(partitions, gpt.LinuxFilesystem, name)
		p.End = p.Start + mib/512 - 1
		check(t, d.write([]byte(name), int64(p.Start)*512))
		partitions = append(partitions, p)
	}
	check(t, errors.Join(d.save(partitions), os.Truncate(d.Path, diskSize)))
	return d.Path
}

var errCut = errors.New("the power is off")

// failing loses power at a write, of which the first few sectors may still land.
type failing struct {
	file
	writes, torn int
}

func (f *failing) WriteAt(data []byte, offset int64) (int, error) {
	if f.writes--; f.writes >= 0 {
		return f.file.WriteAt(data, offset)
	}
	if f.writes == -1 {
		_, _ = f.file.WriteAt(data[:min(f.torn, len(data))], offset)
	}
	return 0, errCut
}

// cutEverywhere cuts the power at each write of work, and at the same write of the next try. A third try must finish.
func cutEverywhere(t *testing.T, fresh func() string, work func(*Disk) error, verify func(*Disk)) {
	for writes, finished := 0, false; !finished; writes++ {
		for _, torn := range []int{0, 512} {
			path := fresh()
			for try := range 2 {
				d := reopen(t, path)
				power := &failing{file: d.file, writes: writes, torn: torn}
				d.file = power
				if err := work(d); power.writes >= 0 {
					check(t, err)
					finished = finished || try == 0
				}
			}
			check(t, work(reopen(t, path)))
			verify(reopen(t, path))
		}
	}
}

func wantData(t *testing.T, partitions int) func(*Disk) {
	return func(d *Disk) {
		data := d.Data()
		if data == nil || !data.Formatted || data.Size < diskSize-8*mib || len(d.partitions()) != partitions || d.table.RecoveredFromBackup {
			t.Fatalf("got the data partition %+v among %d", data, len(d.partitions()))
		}
	}
}

func TestFirstBootSurvivesPowerCuts(t *testing.T) {
	cutEverywhere(t, func() string { return flashed(t) }, func(d *Disk) error {
		if !d.holdsSystem() {
			t.Fatal("the disk no longer boots")
		}
		if err := d.AddData(); err != nil {
			return err
		}
		return d.FinishData()
	}, wantData(t, 5))
}

func TestDedicatingSurvivesPowerCuts(t *testing.T) {
	cutEverywhere(t, func() string { return blankDisk(t, diskSize) }, func(d *Disk) error {
		if err := d.Dedicate(false); err != nil {
			return err
		}
		return d.FinishData()
	}, wantData(t, 1))
}

func TestGrowingSurvivesPowerCuts(t *testing.T) {
	cutEverywhere(t, func() string {
		d := reopen(t, blankDisk(t, minData+8*mib))
		check(t, errors.Join(d.Dedicate(false), d.FinishData(), os.Truncate(d.Path, diskSize)))
		return d.Path
	}, (*Disk).GrowData, wantData(t, 1))
}

func TestInstallSurvivesPowerCuts(t *testing.T) {
	from := reopen(t, flashed(t))
	check(t, from.AddData())
	// An EROFS superblock that counts one block of 4 KiB.
	root := append([]byte("verified"), make([]byte, 4088)...)
	root[1024+12], root[1024+36] = 12, 1
	cutEverywhere(t, func() string { return blankDisk(t, diskSize) }, func(d *Disk) error {
		if d.WasInstalled() {
			return nil
		}
		return d.Install(t.Context(), Installation{
			From: from, Root: from.named("root").GUID, Tree: from.named("tree").GUID,
			Verified: bytes.NewReader(root), Progress: func(_, _ int64) {},
		})
	}, func(d *Disk) {
		for name, want := range map[string]string{espName: espName, "root": "verified", "tree": "tree", seedName: seedName} {
			got, err := io.ReadAll(io.NewSectionReader(d.file, int64(d.named(name).Start)*512, int64(len(want))))
			if string(got) != want {
				t.Fatalf("%s starts with %q (%v)", name, got, err)
			}
		}
		if d.Data() != nil || d.named(espName).GUID == from.named(espName).GUID {
			t.Fatal("the copy has the stick's data partition, or its ESP's UUID")
		}
	})
}

func TestDiskInUseIsSpared(t *testing.T) {
	marked := func(offset int64) string {
		d := reopen(t, blankDisk(t, diskSize))
		check(t, d.write([]byte{0x55}, offset))
		return d.Path
	}
	for what, path := range map[string]string{
		"MBR": marked(510), "ext4": marked(1080), "Btrfs": marked(65600), "RAID": marked(diskSize - 8192),
		"GPT": flashed(t, "windows"), "another Berth": flashed(t),
	} {
		d := reopen(t, path)
		power := &failing{file: d.file}
		d.file = power
		if err := d.Dedicate(false); !errors.Is(err, ErrNotEmpty) || power.writes != 0 {
			t.Errorf("%s: got %v after %d writes", what, err, -power.writes)
		}
		d = reopen(t, path)
		check(t, errors.Join(d.Dedicate(true), d.FinishData()))
		before := d.Data().UUID
		if check(t, d.Dedicate(true)); d.Data().UUID != before || !d.Data().Formatted {
			t.Errorf("%s: wipe erased Berth's own data", what)
		}
	}
}

func TestRefusals(t *testing.T) {
	for _, name := range []string{"berth-esp-v2", "berth-data-v10"} {
		if _, err := Open(flashed(t, name)); err == nil || !strings.Contains(err.Error(), "boot the newer image") {
			t.Errorf("%s: got %v", name, err)
		}
	}
	if err := reopen(t, blankDisk(t, 100*mib)).Dedicate(true); err == nil || !strings.Contains(err.Error(), "too small") {
		t.Errorf("got %v for a small disk", err)
	}
}
