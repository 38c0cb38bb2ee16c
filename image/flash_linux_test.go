package image

import (
	"bytes"
	"context"
	"io"
	"os"
	"strings"
	"testing"

	"github.com/berth/berth/appliance/config/configtest"
	"github.com/berth/berth/image/internal/drive"
)

const diskSize = 48 << 20

func TestFlashAsksWritesAndShowsProgress(t *testing.T) {
	image, backing := makeImage(t, "berth-seed"), configtest.Save(t, "disk", noise(diskSize))
	disk := attach(t, backing)
	log := mustSucceed(t, "Yes\r\n", "flash", image, disk)
	for _, want := range []string{"erases everything on " + disk + " (48 MiB)", "less than 1.0 GiB for data", "Writing  100%", "Checking 100%"} {
		if !strings.Contains(log, want) {
			t.Errorf("got %q, want %q in it", log, want)
		}
	}
	got := configtest.Load(t, backing)
	if !bytes.Equal(got[:imageSize], configtest.Load(t, image)) {
		t.Error("the disk differs from the image")
	}
	if !bytes.Equal(got[diskSize-chunkSize:], make([]byte, chunkSize)) {
		t.Error("the place of an earlier table's copy is not erased")
	}
}

func TestFlashSeedsTheDiskAndNotTheImage(t *testing.T) {
	image, disk := makeImage(t, "berth-seed"), configtest.Save(t, "disk", noise(imageSize))
	before, long := configtest.Load(t, image), userData+strings.Repeat("# across chunks\n", 200_000)
	mustSucceed(t, "", "flash", "--yes", image, disk, "--user-data", configtest.Save(t, "u", long))
	if seedFile(t, disk, "user-data") != long {
		t.Error("the disk does not have the user data")
	}
	got := configtest.Load(t, disk)
	copy(got[seedStart:][:seedSize], before[seedStart:])
	if !bytes.Equal(got, before) || !bytes.Equal(configtest.Load(t, image), before) {
		t.Error("more than the disk's seed partition changed")
	}
}

func TestFlashUnpacks(t *testing.T) {
	image := makeImage(t, "berth-seed")
	for extension, program := range map[string]string{"zst": "zstd", "GZ": "gzip", "xz": "xz"} {
		packed, disk := []byte(configtest.Run(t, program, "-1", "-c", image)), configtest.Save(t, "disk", noise(diskSize))
		mustSucceed(t, "", "flash", "--yes", configtest.Save(t, "berth.raw."+extension, packed), disk)
		if !bytes.Equal(configtest.Load(t, disk)[:imageSize], configtest.Load(t, image)) {
			t.Errorf("%s: the disk differs from the image", program)
		}
		flipped := bytes.Clone(packed)
		flipped[3<<20] ^= 1
		for _, damaged := range [][]byte{packed[:3<<20], flipped} {
			_, err := berthImage(t, "", "flash", "--yes", configtest.Save(t, "berth.raw."+extension, damaged), disk)
			if err == nil || !strings.Contains(err.Error(), "damaged or cut short") {
				t.Errorf("%s: got %v, want a damaged image", program, err)
			}
			if bytes.Contains(configtest.Load(t, disk)[:chunkSize], []byte("EFI PART")) {
				t.Errorf("%s: a half-written disk has a partition table", program)
			}
		}
	}
}

func TestFlashRefuses(t *testing.T) {
	image, disk, small := makeImage(t, "berth-seed"), configtest.Save(t, "disk", noise(diskSize)), configtest.Save(t, "small", noise(16<<20))
	mustRefuse(t, disk, "nothing was written", "flash", image, disk)
	mustRefuse(t, small, "too small: it has 16 MiB and the image needs 40 MiB", "flash", "-y", image, attach(t, small))
	mustRefuse(t, disk, "sectors of 2048 bytes", "flash", "-y", image, attach(t, disk, "--sector-size", "2048"))
	mustRefuse(t, disk, "write-protected", "flash", "-y", image, attach(t, disk, "--read-only"))
	mustRefuse(t, image, "the image itself", "flash", "-y", image, image)
	mustRefuse(t, image, "image first", "flash", "-y", attach(t, image), image)
	mustRefuse(t, image, "not a whole disk", "flash", "-y", image, t.TempDir())
	mustRefuse(t, image, "no disk or file", "flash", "-y", image, disk+".missing")
	mustRefuse(t, disk, "not a Berth image", "flash", "-y", small, disk)
	mustRefuse(t, disk, "cut short", "flash", "-y", configtest.Save(t, "short", configtest.Load(t, image)[:8<<20]), disk)
	mustRefuse(t, disk, "not valid YAML", "flash", "-y", image, disk, "--user-data", configtest.Save(t, "u", "#cloud-config\na: ["))
	mustRefuse(t, disk, "give --user-data too", "flash", "-y", image, disk, "--network-config", configtest.Save(t, "n", network))
}

func TestFlashRefusesAMountedDisk(t *testing.T) {
	image, backing, place := makeImage(t, "berth-seed"), makeImage(t, "home"), t.TempDir()
	disk := attach(t, backing, "--partscan")
	configtest.Run(t, "partx", "--update", disk) // for a kernel that does not read GPT itself
	configtest.Run(t, "mkfs.ext4", "-q", disk+"p2")
	mustRefuse(t, backing, "not a whole disk", "flash", "-y", image, disk+"p2")
	configtest.Run(t, "mount", "-o", "ro", disk+"p2", place)
	t.Cleanup(func() { configtest.Run(t, "umount", place) })
	mustRefuse(t, backing, "is mounted at "+place, "flash", "-y", image, disk)
	mustRefuse(t, backing, "is mounted at "+place, "seed", configtest.Save(t, "u", userData), "--image", disk)
}

// counterfeit is a stick that has less room than it claims, and drops what is written past that.
type counterfeit struct{ medium }

func (c counterfeit) WriteAt(p []byte, offset int64) (int, error) {
	if offset >= 3<<20 {
		return len(p), nil
	}
	return c.medium.WriteAt(p, offset)
}

func TestFailedFlashLeavesNoPartitionTable(t *testing.T) {
	interrupted, cancel := context.WithCancel(t.Context())
	cancel()
	for want, ctx := range map[string]context.Context{"at 3 MiB it returns different data": t.Context(), "interrupted": interrupted} {
		file, err := os.Open(makeImage(t, "berth-seed"))
		configtest.Must(t, err)
		t.Cleanup(func() { file.Close() })
		from, err := newSource(file)
		configtest.Must(t, err)
		disk, err := drive.Open(configtest.Save(t, "disk", noise(diskSize)))
		configtest.Must(t, err)
		t.Cleanup(func() { disk.Close() })
		c := copier{from: from, to: counterfeit{disk}, diskSize: disk.Size, log: io.Discard}
		if err := c.run(ctx); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want an error with %q", err, want)
		}
		if !bytes.Equal(configtest.Load(t, disk.Name())[:chunkSize], make([]byte, chunkSize)) {
			t.Errorf("%s: the disk's start is not blank", want)
		}
	}
}
