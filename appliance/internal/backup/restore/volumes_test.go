//go:build linux

package restore

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/appliance/internal/backup"
	"github.com/berth/berth/components/volume/store"
)

func TestVolumesThatNoClusterMayHaveAreRefused(t *testing.T) {
	const limit = 1 << 30
	large := []backup.Volume{{Name: "a", Size: limit}, {Name: "b", Size: store.MinSize}}
	for _, row := range []struct {
		change volumeChange
		want   string
	}{
		{volumeChange{saved: large[:1]}, "<nil>"},
		{volumeChange{saved: large}, "volumes.limit allows a cluster 1.0 GiB"},
		{volumeChange{saved: large, present: []store.Info{{Spec: store.Spec{Name: "a", Size: 2 * limit}}}}, "<nil>"},
		{volumeChange{saved: []backup.Volume{{Name: "../a", Size: limit}}}, "not the name of a volume"},
		{volumeChange{saved: []backup.Volume{{Name: "a", Size: 1 << 62}}}, "whole number of MiB"},
		{volumeChange{saved: slices.Repeat(large[1:], 101)}, "101 volumes"},
	} {
		if err := row.change.check(limit); !strings.Contains(fmt.Sprint(err), row.want) {
			t.Errorf("got %v, want %s", err, row.want)
		}
	}
}

func TestOnlyVolumesThatLoseDataNeedConsent(t *testing.T) {
	change := volumeChange{
		present:   []store.Info{{Spec: store.Spec{Name: "here", Claim: "default/data"}}, {Spec: store.Spec{Name: "newer"}}},
		elsewhere: []api.ClusterVolume{{Name: "there"}, {Name: "unsaved"}},
		saved:     []backup.Volume{{Name: "deleted"}, {Name: "here"}, {Name: "there"}},
	}
	if replaced, destroyed := change.losses(); !slices.Equal(replaced, []string{"default/data (here)", "there"}) || !slices.Equal(destroyed, []string{"unsaved"}) {
		t.Errorf("%q are replaced, and %q destroyed", replaced, destroyed)
	}
	if err := volumesAtRisk(volumeChange{present: change.present}.losses()); err != nil {
		t.Errorf("a backup without volumes gives %v", err)
	}
}
