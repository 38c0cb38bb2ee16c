//go:build linux

package qemu

import (
	"crypto/sha256"
	"fmt"
	"os"
	"path/filepath"
	"testing"
)

func TestSumFollowsAReplacedBinary(t *testing.T) {
	var sum fileSum
	path := filepath.Join(t.TempDir(), "berth")
	for _, content := range []string{"old", "new"} {
		must(t, os.WriteFile(path+".new", []byte(content), 0o755))
		must(t, os.Rename(path+".new", path))
		for range 2 {
			if got, err := sum.of(path); err != nil || got != fmt.Sprintf("%x", sha256.Sum256([]byte(content))) {
				t.Errorf("the sum of %q is %s (%v)", content, got, err)
			}
		}
	}
}
