//go:build linux

package schedule

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"time"

	"github.com/dustin/go-humanize"
	"golang.org/x/sys/unix"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/types"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/appliance/config"
	"github.com/berth/berth/appliance/internal/backup"
	"github.com/berth/berth/appliance/internal/backup/target"
	"github.com/berth/berth/appliance/internal/state"
	"github.com/berth/berth/internal/fsutil"
	"github.com/berth/berth/internal/sleep"
)

const (
	dailyName = "daily"
	// A round costs a list of the clusters and a small file for each, so they are far apart.
	dailyLookInterval = 10 * time.Minute
	// firstDailyAfter spares the clusters that live only for a test.
	firstDailyAfter = time.Hour
)

// Daily keeps a few backups of each cluster in the state directory, without its volumes.
type Daily struct {
	*Scheduler
	// Cache is where the clusters are listed from.
	Cache client.Reader
}

// Start takes one at a time, until ctx ends.
func (d Daily) Start(ctx context.Context) error {
	for last := time.Now(); sleep.For(ctx, configInterval); {
		settings := d.Config().DailyBackups
		if settings.Keep == 0 || time.Since(last) < min(time.Duration(settings.Every), dailyLookInterval) {
			continue
		}
		var list api.ClusterList
		if err := d.Cache.List(ctx, &list, client.UnsafeDisableDeepCopy); err != nil {
			continue
		}
		for i := range list.Items {
			if c := &list.Items[i]; ctx.Err() == nil && d.ours(c) && dailyDue(settings, c, time.Now()) {
				d.attempt(ctx, settings, c.DeepCopy())
			}
		}
		last = time.Now()
	}
	return nil
}

func dailyDue(settings config.DailyBackups, c *api.Cluster, now time.Time) bool {
	last, every := c.Status.Backups.Daily, time.Duration(settings.Every)
	switch {
	case c.Spec.DeleteAfter != nil || c.Phase() == api.PhaseInitializing:
		return false
	case last.LastAt == nil:
		return now.Sub(c.CreationTimestamp.Time) >= min(every, firstDailyAfter)
	}
	age := now.Sub(last.LastAt.Time)
	return age >= every || age < 0
}

// mark is the same for as long as a cluster is unchanged. It asks no database. It is empty where that cannot be told, as of a vault that runs.
func (d Daily) mark(c *api.Cluster) string {
	revision := fsutil.Attribute(state.Dir(d.State).Revision(c.Status.Instance))
	if revision == "" || c.Spec.Vault && c.Phase() == api.PhaseReady {
		return ""
	}
	return fmt.Sprint(c.Status.Instance, "/", c.Generation, "/", revision)
}

func (d Daily) attempt(ctx context.Context, settings config.DailyBackups, c *api.Cluster) {
	began, mark, last := time.Now(), d.mark(c), c.Status.Backups.Daily
	if mark != "" && mark == last.Mark && fsutil.Exists(last.Location) {
		return
	}
	dir := state.Dir(d.State).DailyBackups()
	series := target.Series{Target: target.Dir{Path: dir, State: d.State}, Folder: c.HostLabel(), Name: dailyName, Keep: settings.Keep + 1}
	location, err := series.Add(ctx, func(ctx context.Context) (*backup.Contents, error) { return d.Open(ctx, c, false) })
	if location != "" {
		if errFit := fit(dir, location, settings); errFit != nil {
			location, err = "", errFit
		}
	}
	if ctx.Err() != nil {
		return
	} else if err != nil {
		d.Log.Warn("a daily backup failed", "cluster", client.ObjectKeyFromObject(c).String(), "err", err)
	}
	err = d.Objects.Status().Patch(ctx, c, client.RawPatch(types.MergePatchType, c.DailyPatch(began, location, mark, err)))
	// A deletion that came meanwhile may have passed the folder already.
	if apierrors.IsNotFound(err) || err == nil && c.DeletionTimestamp != nil {
		_ = os.RemoveAll(filepath.Join(dir, series.Folder)) // nothing else could be done about it
	}
}

type dailyFile struct {
	path string
	size int64
}

// fit removes the backups that the newest pushes out, and then the oldest of any cluster until all have their share of the disk.
// It leaves each cluster its last. If that cannot be enough, the newest goes and nothing else does.
func fit(dir, newest string, settings config.DailyBackups) error {
	var disk unix.Statfs_t
	if err := unix.Statfs(dir, &disk); err != nil {
		return fmt.Errorf("measure the disk: %w", err)
	}
	share := int64(float64(disk.Blocks) * float64(disk.Bsize) * settings.DiskPercent / 100)
	paths, _ := filepath.Glob(filepath.Join(dir, "*", dailyName+"-*")) // the pattern is well formed
	var files []dailyFile
	for _, path := range paths {
		if info, err := os.Stat(path); err == nil {
			files = append(files, dailyFile{path, info.Size()})
		}
	}
	doomed, fits := surplus(files, newest, settings.Keep, share)
	var err error
	if !fits {
		doomed, err = []string{newest}, fmt.Errorf("the daily backups have used up their %s of the disk: raise dailyBackups.diskPercent", humanize.IBytes(uint64(share)))
	}
	for _, path := range doomed {
		err = errors.Join(err, os.Remove(path))
	}
	return err
}

func surplus(files []dailyFile, newest string, keep int, share int64) (doomed []string, fits bool) {
	count, total := map[string]int{}, int64(0)
	for _, file := range files {
		count[filepath.Dir(file.path)]++
		total += file.size
	}
	files = slices.DeleteFunc(slices.Clone(files), func(file dailyFile) bool { return file.path == newest })
	slices.SortFunc(files, func(a, b dailyFile) int { return cmp.Compare(filepath.Base(a.path), filepath.Base(b.path)) })
	for _, mustGo := range []func(folder string) bool{
		func(folder string) bool { return count[folder] > keep },
		func(folder string) bool { return count[folder] > 1 && total > share },
	} {
		files = slices.DeleteFunc(files, func(file dailyFile) bool {
			if !mustGo(filepath.Dir(file.path)) {
				return false
			}
			count[filepath.Dir(file.path)]--
			doomed, total = append(doomed, file.path), total-file.size
			return true
		})
	}
	return doomed, total <= share
}
