package programs

import (
	"maps"
	"os"
	"path/filepath"
	"slices"
)

// Versions returns those that Find finds, and says of each whether it is Berth's own build.
func (k Kubernetes) Versions() (builtIn map[string]bool) {
	names := slices.Collect(maps.Keys(k.Paths))
	for _, dir := range []string{filepath.Join(imageDir, "kubernetes"), k.cached("")} {
		entries, _ := os.ReadDir(dir) // there may be none
		for _, entry := range entries {
			names = append(names, entry.Name())
		}
	}
	builtIn = map[string]bool{}
	for _, version := range names {
		if dir, err := k.Find(version); err == nil {
			builtIn[version] = checkPrograms(dir, oneProgram) == nil
		}
	}
	return builtIn
}
