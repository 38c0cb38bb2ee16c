// Package release describes one build of the image, and decides whether a machine's data can follow it to another.
package release

import (
	"encoding/json"
	"fmt"
	"maps"
	"os"
	"slices"
)

// Release is what a root holds. It is stored in that root and in update files, so fields are only ever added.
type Release struct {
	Version      string `json:"version"`
	Architecture string `json:"architecture"`
	// PostgreSQL is the major version.
	PostgreSQL int      `json:"postgresql"`
	Kubernetes []string `json:"kubernetes"`
	// Formats has the number of each stored format that the release writes.
	Formats map[string]int `json:"formats"`
}

// Load reads a release's file.
func Load(path string) (Release, error) {
	var r Release
	text, err := os.ReadFile(path)
	if err == nil {
		err = json.Unmarshal(text, &r)
	}
	if err != nil {
		return r, fmt.Errorf("read the description of a release: %w", err)
	}
	return r, nil
}

// ChangesFormats reports whether to may write data in formats that r does not know.
func (r Release) ChangesFormats(to Release) bool { return !maps.Equal(r.Formats, to.Formats) }

// Migrates reports whether to may leave data on the machine that r cannot open.
func (r Release) Migrates(to Release) bool {
	return r.ChangesFormats(to) || to.PostgreSQL > r.PostgreSQL
}

// Mirrors reports whether the release knows a mirror's disks. One that does not refuses to boot from them.
func (r Release) Mirrors() bool { return r.Formats["init/internal/disk.mirroredFormat"] != 0 }

// CheckMove returns why a machine that has run r cannot run to. With externalDatabase, the image's PostgreSQL is unused.
func (r Release) CheckMove(to Release, externalDatabase bool) error {
	if to.Architecture != r.Architecture {
		return fmt.Errorf("it is for %.20s, and this machine is %s: get the build for that", to.Architecture, r.Architecture)
	}
	if to.PostgreSQL < r.PostgreSQL && !externalDatabase {
		return fmt.Errorf("it has PostgreSQL %d, which cannot open this machine's data of PostgreSQL %d: "+
			"back the clusters up, flash the other image, and restore them", to.PostgreSQL, r.PostgreSQL)
	}
	for _, name := range slices.Sorted(maps.Keys(r.Formats)) {
		if known, ok := to.Formats[name]; ok && known < r.Formats[name] {
			return fmt.Errorf("the data was migrated (%s has format %d, and Berth %.80s knows %d): "+
				"update to a newer release, or flash the older image and restore a backup that it made", name, r.Formats[name], to.Version, known)
		}
	}
	return nil
}
