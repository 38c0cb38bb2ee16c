//go:build linux

package gateway

import (
	"errors"
	"fmt"
	"slices"
	"testing"

	"github.com/bluesky-social/indigo/atproto/identity"

	"github.com/berth/berth/components/atproto"
)

func TestOnlyAKeyThatStaysGoneRevokes(t *testing.T) {
	absent, outage := fmt.Errorf("resolve: %w", atproto.ErrNotFound), errors.New("the directory does not answer")
	var missed map[string]int
	var gone []string
	for sweep := 1; sweep <= goneSweeps; sweep++ {
		if len(gone) > 0 {
			t.Fatalf("%v went after %d sweeps", gone, sweep-1)
		}
		found := map[string]error{"deleted": absent, "keyless": identity.ErrKeyNotDeclared, "away": outage, "well": nil, "lapsing": absent}
		if sweep == 2 {
			found["lapsing"] = outage
		}
		missed, gone = tally(missed, found)
	}
	if slices.Sort(gone); !slices.Equal(gone, []string{"deleted", "keyless"}) {
		t.Errorf("these went: %v", gone)
	}
}
