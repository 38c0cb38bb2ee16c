//go:build linux

package agent

import (
	"encoding/json"
	"errors"
	"os"
	"path/filepath"
)

// cniResults is where containerd keeps the result of each pod's network set-up. It cannot be configured.
const cniResults = "/var/lib/cni/results"

// dropDamagedCNIResults removes the results that a power cut has left empty. containerd refuses to tear down a pod
// whose result it cannot read, so that pod would never start again. It does without a result that is missing.
func dropDamagedCNIResults() (errs error) {
	files, _ := filepath.Glob(cniResults + "/*") // the pattern is well formed
	for _, file := range files {
		if text, err := os.ReadFile(file); err == nil && !json.Valid(text) {
			errs = errors.Join(errs, os.Remove(file))
		}
	}
	return errs
}
