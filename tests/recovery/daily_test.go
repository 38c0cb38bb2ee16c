//go:build linux

package recovery

import (
	"fmt"
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/tests/internal/rig"
)

func TestDailyBackups(t *testing.T) {
	t.Parallel()
	d := rig.NewHost(t).Serve("dailyBackups: {every: 1s, keep: 2}")
	web, other := d.Create("web"), d.Create("other")
	d.Create("brief", "--delete-after", "24h")
	// The clusters are looked at in each round, so two backups of one show that a whole round has passed the others.
	passRound := func() {
		for range 2 {
			since := d.Object("other").Status.Backups.Daily.Location
			rig.Eventually(t, func() error {
				other.Kubectl("annotate", "namespace", "default", "--overwrite", fmt.Sprint("at=", time.Now().UnixNano()))
				if d.Object("other").Status.Backups.Daily.Location == since {
					return fmt.Errorf("the last backup is still %s", since)
				}
				return nil
			})
		}
	}
	web.Kubectl("create", "configmap", "kept")
	d.Berth("cluster", "sleep", "web")
	passRound()
	last := d.Object("web").Status.Backups
	passRound()

	t.Log("one that is unchanged, or will be deleted, is passed over, and none is woken")
	if now := d.Object("web"); now.Status.Backups.Daily.Location != last.Daily.Location || now.Phase() != api.PhaseSleeping || last.LastAt != nil {
		t.Errorf("the backups were %+v, and the cluster is %+v", last, now.Status)
	}
	if daily := d.Object("brief").Status.Backups.Daily; daily.LastAt != nil {
		t.Errorf("the cluster with deleteAfter has %+v", daily)
	}
	rig.Contains(t, d.Berth("cluster", "get", "web"), "without volumes")
	d.Berth("cluster", "restore", "copy", "--from", last.Daily.Location, "--wait")
	d.Reach("copy").Kubectl("get", "configmap", "kept")

	t.Log("they keep to their number and their share, and go with their cluster")
	d.Berth("cluster", "stop", "other", "--wait")
	folder := filepath.Dir(d.Object("other").Status.Backups.Daily.Location)
	rig.Eventually(t, func() error {
		if files, _ := os.ReadDir(folder); len(files) != 2 {
			return fmt.Errorf("the backups are %v", files)
		}
		return nil
	})
	d.Berth("config", "apply", d.File("dailyBackups: {every: 1s, keep: 2, diskPercent: 0.0000000001}"))
	web.Kubectl("create", "configmap", "more")
	rig.Eventually(t, func() error {
		if problem := d.Object("web").Status.Backups.Daily.Problem; problem == "" {
			return fmt.Errorf("the status is %+v", d.Object("web").Status.Backups)
		}
		return nil
	})
	rig.Contains(t, d.Berth("status"), "web: its daily backup fails", "dailyBackups.diskPercent")
	d.Berth("cluster", "delete", "other", "--wait")
	if _, err := os.Stat(folder); err == nil {
		t.Errorf("%s is left", folder)
	}
}
