package running_test

import (
	"slices"
	"testing"

	"github.com/berth/berth/appliance/internal/running"
)

type closer func()

func (c closer) Close() { c() }

func TestAnItemIsRemovedAndThenClosedOnce(t *testing.T) {
	var set running.Set[string, closer]
	var closed []string
	for _, key := range []string{"a", "b"} {
		set.Add(key, func() {
			if set.Get(key) == nil {
				closed = append(closed, key)
			}
		})
	}
	set.Stop("a")
	set.Stop("a")
	if len(set.List()) != 1 || set.Get("b") == nil {
		t.Errorf("%d items are left", len(set.List()))
	}
	if set.Close(); !slices.Equal(closed, []string{"a", "b"}) {
		t.Errorf("closed after their removal: %v", closed)
	}
}
