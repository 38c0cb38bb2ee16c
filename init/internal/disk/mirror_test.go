//go:build linux

package disk

import (
	"errors"
	"io"
	"strings"
	"testing"

	"github.com/google/uuid"
)

func TestCopyingTheSystemSurvivesPowerCuts(t *testing.T) {
	names := []string{espName, "berth-root-a", "berth-verity-a", "berth-root-b", "berth-verity-b", seedName}
	from := reopen(t, flashed(t, names...))
	// An EROFS superblock that counts one block of 4 KiB. The other root is idle, and holds none.
	super := make([]byte, 40)
	super[12], super[36] = 12, 1
	check(t, from.write(super, from.named("berth-root-a").GetStart()+1024))
	cutEverywhere(t, func() string {
		d := reopen(t, flashed(t, names...))
		for _, p := range d.partitions() {
			p.GUID = uuid.NewString()
			check(t, d.write([]byte("an earlier system"), p.GetStart()))
		}
		check(t, d.save(d.partitions()))
		return d.Path
	}, func(d *Disk) error { return d.CopySystem(t.Context(), from) }, func(d *Disk) {
		for _, name := range []string{espName, "berth-root-a", "berth-verity-a", seedName} {
			got, err := io.ReadAll(io.NewSectionReader(d.file, d.named(name).GetStart(), int64(len(name))))
			sameUUID := strings.EqualFold(d.named(name).GUID, from.named(name).GUID)
			if string(got) != name || sameUUID != strings.HasSuffix(name, "-a") {
				t.Fatalf("%s starts with %q (%v), and has the other's UUID: %v", name, got, err, sameUUID)
			}
		}
	})
}

func TestAMirrorNeedsRoomAndLeave(t *testing.T) {
	from := reopen(t, flashed(t))
	check(t, errors.Join(from.AddData(), from.FinishData()))
	check(t, reopen(t, blankDisk(t, diskSize)).CheckMirror(from, false))
	if err := reopen(t, blankDisk(t, diskSize-512)).CheckMirror(from, true); err == nil || !strings.Contains(err.Error(), "too small") {
		t.Errorf("got %v for a smaller disk", err)
	}
	if err := reopen(t, flashed(t, "windows")).CheckMirror(from, false); !errors.Is(err, ErrNotEmpty) {
		t.Errorf("got %v for a disk in use", err)
	}
}
