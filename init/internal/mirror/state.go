//go:build linux

package mirror

import (
	"fmt"
	"path/filepath"
	"slices"
	"strings"

	"github.com/berth/berth/internal/fsutil"
)

// A Member is one of a mirror's disks.
type Member struct {
	// Disk is empty if it was disconnected.
	Disk string
	// Whole means that it has all of the data. One that is neither that nor Failed is being filled.
	Whole, Failed bool
}

// State is what the kernel says of the mirror.
type State struct {
	Members []Member
	// Percent is how far a member has been filled.
	Percent int64
}

// Look reads the state.
func Look() State { return look("/sys/block/" + filepath.Base(Device) + "/md") }

func look(dir string) (s State) {
	members, _ := filepath.Glob(dir + "/dev-*")
	for _, member := range members {
		flags := strings.Split(fsutil.Attribute(member, "state"), ",")
		// The kernel calls a disconnected disk faulty only at the next write.
		found := Member{Failed: true}
		if partition, err := filepath.EvalSymlinks(member + "/block"); err == nil {
			found = Member{Disk: "/dev/" + filepath.Base(filepath.Dir(partition)), Failed: slices.Contains(flags, "faulty")}
			found.Whole = !found.Failed && slices.Contains(flags, "in_sync")
		}
		s.Members = append(s.Members, found)
	}
	var done, total int64
	if _, err := fmt.Sscanf(fsutil.Attribute(dir, "sync_completed"), "%d / %d", &done, &total); err == nil && total > 0 {
		s.Percent = 100 * done / total
	}
	return s
}

// Live returns the members that get every write.
func (s State) Live() []Member {
	return slices.DeleteFunc(slices.Clone(s.Members), func(m Member) bool { return m.Failed })
}

// Has reports whether a disk has all of the data.
func (s State) Has(disk string) bool {
	return slices.Contains(s.Members, Member{Disk: disk, Whole: true})
}

// Other returns the live member beside a disk, or "".
func (s State) Other(disk string) string {
	for _, m := range s.Live() {
		if m.Disk != disk {
			return m.Disk
		}
	}
	return ""
}

// String names the live members.
func (s State) String() string {
	var disks []string
	for _, m := range s.Live() {
		if !m.Whole {
			m.Disk += fmt.Sprintf(" (%d%%)", s.Percent/10*10)
		}
		disks = append(disks, m.Disk)
	}
	return strings.Join(disks, " and ")
}

// Problem says why the data would not outlive a disk, or is empty.
func (s State) Problem() string {
	live := s.Live()
	if i := slices.IndexFunc(live, func(m Member) bool { return !m.Whole }); i >= 0 {
		return "The data is on one disk only, until " + live[i].Disk + " has been filled."
	}
	if len(live) > 1 {
		return ""
	}
	cause := "its other disk is missing or out of date"
	if i := slices.IndexFunc(s.Members, func(m Member) bool { return m.Failed && m.Disk != "" }); i >= 0 {
		cause = s.Members[i].Disk + " has failed"
	}
	return fmt.Sprintf("The mirror has only %s, since %s. Connect a disk, and run `system mirror DISK`.", s, cause)
}
