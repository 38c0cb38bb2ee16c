package seedfs_test

import (
	"bytes"
	"encoding/binary"
	"errors"
	"io/fs"
	"math/rand/v2"
	"path/filepath"
	"strings"
	"testing"

	"github.com/berth/berth/appliance/config/configtest"
	"github.com/berth/berth/appliance/config/seedfs"
)

const nested = "openstack/latest/meta_data.json"

func files() map[string][]byte {
	return map[string][]byte{"user-data": bytes.Repeat([]byte("0123456789"), 1234), "meta-data": {}, "network-config": make([]byte, 4096), nested: []byte("{}")}
}

// disks returns files() on each kind of file system, as the usual programs make them.
func disks(t testing.TB) map[string][]byte {
	dir := t.TempDir()
	for name, data := range files() {
		configtest.SaveIn(t, dir, name, data)
	}
	const fill = `; mcopy -s -i "$0" * ::`
	made := map[string][]byte{}
	for name, script := range map[string]string{
		"Joliet and Rock Ridge": `genisoimage -quiet -o "$0" -V cidata -J -r .`,
		"Rock Ridge":            `genisoimage -quiet -o "$0" -V CIDATA -r .`,
		"Joliet":                `genisoimage -quiet -o "$0" -V CiData -J .`,
		"ISO level 4":           `genisoimage -quiet -o "$0" -V cidata -iso-level 4 .`,
		"FAT12":                 `mkfs.vfat -C -n cidata "$0" 128` + fill,
		"FAT16":                 `mkfs.vfat -C -F 16 -n CIDATA "$0" 16384` + fill,
		"FAT32":                 `mkfs.vfat -C -F 32 -n CIDATA "$0" 65536` + fill,
		"FAT16 of 4K sectors":   `mkfs.vfat -C -F 16 -S 4096 -s 1 -n CIDATA "$0" 32768` + fill,
		"mformat":               `mformat -C -f 1440 -v cidata -i "$0" ::` + fill,
		"edited":                `mkfs.vfat -C -n OTHER "$0" 2048; mcopy -i "$0" user-data ::gone; mcopy -i "$0" user-data ::user-data.old; mdel -i "$0" ::gone; mlabel -i "$0" ::CIDATA` + fill,
	} {
		disk := filepath.Join(t.TempDir(), "disk")
		configtest.Run(t, "sh", "-ec", `cd "$1"; `+script, disk, dir)
		made[name] = configtest.Load(t, disk)
	}
	return made
}

func read(disk []byte, name string) ([]byte, error) {
	volume, err := seedfs.Open(bytes.NewReader(disk), int64(len(disk)))
	if err != nil {
		return nil, err
	}
	return volume.ReadFile(name, 1<<20)
}

func TestReadsWhatOtherProgramsMake(t *testing.T) {
	for kind, disk := range disks(t) {
		if volume, err := seedfs.Open(bytes.NewReader(disk), int64(len(disk))); err != nil || volume.Label != seedfs.Label {
			t.Errorf("%s: got %+v, %v; want the label %s", kind, volume, err, seedfs.Label)
		}
		for name, want := range files() {
			if got, err := read(disk, strings.ToUpper(name)); err != nil || !bytes.Equal(got, want) {
				t.Errorf("%s: %s: got %d bytes, %v; want %d", kind, name, len(got), err, len(want))
			}
		}
		if _, err := read(disk, "vendor-data"); !errors.Is(err, fs.ErrNotExist) {
			t.Errorf("%s: got %v for a missing file", kind, err)
		}
	}
}

func TestOtherProgramsReadWhatIsBuilt(t *testing.T) {
	for _, size := range []int64{8 << 20, 32 << 20, 64 << 20, 1 << 30} {
		disk, err := seedfs.Build(size, files())
		configtest.Must(t, err)
		path := configtest.Save(t, "disk", disk)
		configtest.Run(t, "fsck.vfat", "-n", path)
		for name, want := range files() {
			got, err := read(disk, name)
			if len(want) == 0 && errors.Is(err, fs.ErrNotExist) {
				continue
			}
			if err != nil || !bytes.Equal(got, want) || configtest.Run(t, "mtype", "-i", path, "::"+name) != string(want) {
				t.Errorf("in %d MiB, %s differs: %v", size>>20, name, err)
			}
		}
	}
}

func TestLimits(t *testing.T) {
	_, err := seedfs.Build(8<<20, map[string][]byte{"user-data": make([]byte, 8<<20)})
	configtest.WantError(t, err, "put user-data into a seed of 8 MiB")
	disk, err := seedfs.Build(8<<20, map[string][]byte{"user-data": make([]byte, 1<<20+1)})
	configtest.Must(t, err)
	_, err = read(disk, "user-data")
	configtest.WantError(t, err, "larger than 1 MiB")
	if _, err := read(make([]byte, 1<<20), "user-data"); !errors.Is(err, seedfs.ErrUnknown) {
		t.Errorf("got %v for a blank disk", err)
	}
}

func TestLoopOfClustersIsAnError(t *testing.T) {
	disk := disks(t)["FAT16"]
	table := 512 * int(binary.LittleEndian.Uint16(disk[14:]))
	binary.LittleEndian.PutUint16(disk[table+2*5:], 5)
	_, err := read(disk, "user-data")
	configtest.WantError(t, err, "has no end")
}

// A disk that is cut short gives the right file or an error. One with wrong bytes has no checksum to tell, but must end.
func TestDamagedDisks(t *testing.T) {
	want := files()["user-data"]
	for kind, disk := range disks(t) {
		start, end := 0, bytes.LastIndex(disk, want[:100])+100
		if disk[510] == 0 {
			start = 16 * 2048
		}
		for size := 0; size < end; size += 1 + end/97 {
			if got, err := read(disk[:size], "user-data"); err == nil && !bytes.Equal(got, want) || errors.Is(err, fs.ErrNotExist) {
				t.Errorf("%s, cut to %d bytes: got %d bytes, %v", kind, size, len(got), err)
			}
		}
		var used []int
		for i := start; i < end; i++ {
			if disk[i] > '9' || disk[i] != 0 && disk[i] < ' ' {
				used = append(used, i)
			}
		}
		random := rand.New(rand.NewPCG(1, 2))
		for range 500 {
			at := used[random.IntN(len(used))] + random.IntN(4)
			old := disk[at]
			disk[at] = byte(random.Uint32())
			if got, _ := read(disk, "user-data"); len(got) > 1<<20 {
				t.Errorf("%s, changed at %d: got %d bytes", kind, at, len(got))
			}
			disk[at] = old
		}
	}
}

func FuzzRead(f *testing.F) {
	all := disks(f)
	f.Add(all["FAT12"])
	f.Add(all["Joliet and Rock Ridge"][:100<<10])
	f.Fuzz(func(t *testing.T, disk []byte) {
		for name := range files() {
			if got, err := read(disk, name); err == nil && len(got) > 1<<20 {
				t.Errorf("%s: got %d bytes, which is past the limit", name, len(got))
			}
		}
	})
}
