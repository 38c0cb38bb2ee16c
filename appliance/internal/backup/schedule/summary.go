//go:build linux

package schedule

import (
	"fmt"
	"os"
	"time"

	"k8s.io/apimachinery/pkg/util/duration"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/appliance/config"
	"github.com/berth/berth/appliance/internal/backup/target"
	"github.com/berth/berth/appliance/internal/state"
)

// Summary says what would be left if the state directory's disk died.
func (s *Scheduler) Summary(clusters []api.Cluster) string {
	var wholeAt time.Time
	if info, err := os.Stat(state.Dir(s.State).LastBackup()); err == nil {
		wholeAt = info.ModTime()
	}
	outcomes, elsewhere := s.Whole.read(), map[string]config.Backup{}
	for _, schedule := range s.Config().Backups {
		if schedule.Directory != "" && target.SameDisk(schedule.Directory, s.State) {
			continue
		}
		if elsewhere[schedule.Name] = schedule; outcomes[schedule.Name].lastAt.After(wholeAt) {
			wholeAt = outcomes[schedule.Name].lastAt
		}
	}
	if !wholeAt.IsZero() {
		return "the whole appliance was last backed up " + duration.HumanDuration(time.Since(wholeAt)) + " ago"
	}
	copied := 0
	for i := range clusters {
		for name, outcome := range clusters[i].Status.Backups.Schedules {
			if _, is := elsewhere[name]; is && outcome.LastAt != nil {
				copied++
				break
			}
		}
	}
	const wayOut = ": run `berth appliance backup`, or schedule it"
	if copied == 0 {
		return "no copy of the appliance is anywhere else" + wayOut
	}
	return fmt.Sprintf("%d of %d clusters have a copy elsewhere, and the appliance's own keys and names have none%s", copied, len(clusters), wayOut)
}
