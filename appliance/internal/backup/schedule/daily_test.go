//go:build linux

package schedule

import (
	"strings"
	"testing"
)

func TestSurplusLeavesEachClusterItsLast(t *testing.T) {
	files := []dailyFile{{"a/1", 10}, {"a/4", 10}, {"a/6", 10}, {"b/2", 10}, {"c/3", 10}, {"c/5", 10}}
	for _, c := range []struct {
		keep   int
		share  int64
		doomed string
		fits   bool
	}{
		{3, 60, "", true},
		{2, 60, "a/1", true},
		{3, 40, "a/1 c/3", true},
		{3, 30, "a/1 c/3 a/4", true},
		{3, 29, "a/1 c/3 a/4", false},
	} {
		if doomed, fits := surplus(files, "a/6", c.keep, c.share); strings.Join(doomed, " ") != c.doomed || fits != c.fits {
			t.Errorf("%+v: got %q and %t", c, doomed, fits)
		}
	}
}
