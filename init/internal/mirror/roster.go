//go:build linux

package mirror

import (
	"encoding/json"
	"slices"

	"github.com/berth/berth/init/internal/disk"
	"github.com/berth/berth/init/internal/efi"
)

const (
	rosterVariable = "BerthMirror"
	rosterFormat   = 1
)

// A roster lists the disks that get every write. A disk that drops out cannot know that it has, and would boot with old
// data if the other then fails. So the firmware keeps the list.
type roster struct {
	Format int    `json:"format"`
	Mirror string `json:"mirror"`
	// Disks are their GUIDs, in order.
	Disks []string `json:"disks"`
}

// roster is nil on a board that has not run this mirror.
func (m *Mirror) roster() []string {
	var r roster
	if json.Unmarshal(efi.Recall(rosterVariable), &r) != nil || r.Mirror != m.UUID {
		return nil
	}
	return r.Disks
}

// enrol writes only after a change, since the firmware's memory wears out.
func (m *Mirror) enrol(state State) {
	var disks []string
	for _, member := range state.Live() {
		half, ok := disk.HalfOn(member.Disk, m.UUID)
		if !ok {
			return // the kernel is about to find out
		}
		disks = append(disks, half.GUID)
	}
	if slices.Sort(disks); len(disks) > 0 && !slices.Equal(disks, m.roster()) {
		if err := m.writeRoster(disks); err != nil {
			m.Log.Warn("cannot record the mirror's disks in the firmware", "error", err)
		}
	}
}

func (m *Mirror) writeRoster(disks []string) error {
	text, err := json.Marshal(roster{Format: rosterFormat, Mirror: m.UUID, Disks: disks})
	if err != nil {
		return err
	}
	return efi.Remember(rosterVariable, text)
}

// AcceptOutdated has the next boot take the disk that is there, and no longer the one that had the later writes.
func (m *Mirror) AcceptOutdated() error {
	var disks []string
	for _, half := range disk.Halves(m.UUID) {
		if !slices.Contains(m.roster(), half.GUID) {
			disks = append(disks, half.GUID)
		}
	}
	return m.writeRoster(disks)
}
