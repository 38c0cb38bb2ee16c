//go:build linux

// Package schedule takes the backups that the configuration asks for. What it must remember is in each cluster's status.
package schedule

import (
	"context"
	"fmt"
	"log/slog"
	"reflect"
	"slices"
	"sync"
	"time"

	"golang.org/x/sync/semaphore"
	"k8s.io/apimachinery/pkg/types"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/appliance/config"
	"github.com/berth/berth/appliance/internal/backup"
	"github.com/berth/berth/appliance/internal/backup/target"
	"github.com/berth/berth/internal/sleep"
)

const (
	// configInterval is how often the configuration is looked at, and lookInterval the clusters at the least.
	configInterval = time.Second
	lookInterval   = 30 * time.Second
	// retryAfter is the longest wait after a failure.
	retryAfter = 5 * time.Minute
	// stallLimit ends a backup to a target that has all but stopped. It counts anew from each chunk of a volume.
	stallLimit = 2 * time.Hour
	// parallelWithVolumes is how many clusters with volumes a schedule backs up at once. The others take turns beside them.
	parallelWithVolumes = 4
)

// Scheduler runs the schedules over one appliance's clusters.
type Scheduler struct {
	Appliance string
	// State is the daemon's state directory.
	State   string
	Objects client.Client
	Config  func() *config.Config
	// Open takes one backup.
	Open  func(ctx context.Context, cluster *api.Cluster, withVolumes bool) (*backup.Contents, error)
	Whole *ApplianceSchedules
	Log   *slog.Logger
}

// Start follows the configuration until ctx ends. Each schedule runs by itself, so that one which hangs delays no other.
func (s *Scheduler) Start(ctx context.Context) error {
	for ctx.Err() == nil {
		schedules := s.Config().Backups
		current, cancel := context.WithCancel(ctx)
		var running sync.WaitGroup
		running.Go(func() { s.forgetOthers(current, schedules) })
		for _, schedule := range schedules {
			if schedule.Appliance {
				running.Go(func() { s.runAppliance(current, schedule) })
			} else {
				running.Go(func() { s.run(current, schedule) })
			}
		}
		for same := true; same; {
			same = sleep.For(ctx, configInterval) && reflect.DeepEqual(schedules, s.Config().Backups)
		}
		cancel()
		running.Wait()
	}
	return nil
}

// clusters lists those that this appliance runs and that are not being deleted.
func (s *Scheduler) clusters(ctx context.Context) ([]api.Cluster, error) {
	var list api.ClusterList
	if err := s.Objects.List(ctx, &list); err != nil {
		return nil, fmt.Errorf("list the clusters: %w", err)
	}
	return slices.DeleteFunc(list.Items, func(c api.Cluster) bool { return !s.ours(&c) }), nil
}

func (s *Scheduler) ours(c *api.Cluster) bool {
	return c.Status.Appliance == s.Appliance && c.DeletionTimestamp == nil
}

// covers gives a name the meaning that it has on the command line, so that no tenant can pick one to be backed up.
func covers(schedule config.Backup, c *api.Cluster) bool {
	return !schedule.Appliance && len(schedule.Clusters) == 0 || c.MadeByOperator() && slices.Contains(schedule.Clusters, c.Name)
}

// Alerts names the clusters that a schedule lists and that do not exist. No cluster's status can say that nothing is backed up for it.
func Alerts(schedules []config.Backup, clusters []api.Cluster) (alerts []string) {
	for _, schedule := range schedules {
		for _, name := range schedule.Clusters {
			if !slices.ContainsFunc(clusters, func(c api.Cluster) bool { return c.Name == name && covers(schedule, &c) }) {
				alerts = append(alerts, fmt.Sprintf("the backup schedule %s lists %s, and no cluster that the operator made has that name: "+
					"correct backups in the configuration", schedule.Name, name))
			}
		}
	}
	return alerts
}

// forgetOthers takes the schedules that no longer apply out of each status, or their last failure would stay for good.
func (s *Scheduler) forgetOthers(ctx context.Context, schedules []config.Backup) {
	for {
		clusters, err := s.clusters(ctx)
		for _, c := range clusters {
			for name := range c.Status.Backups.Schedules {
				if err == nil && !slices.ContainsFunc(schedules, func(b config.Backup) bool { return b.Name == name && covers(b, &c) }) {
					patch := fmt.Appendf(nil, `{"status":{"backups":{"schedules":{%q:null}}}}`, name)
					err = s.Objects.Status().Patch(ctx, c.DeepCopy(), client.RawPatch(types.MergePatchType, patch))
				}
			}
		}
		if err == nil || !sleep.For(ctx, lookInterval) {
			return
		}
	}
}

func (s *Scheduler) run(ctx context.Context, schedule config.Backup) {
	var attempts sync.WaitGroup
	defer attempts.Wait()
	small, large := semaphore.NewWeighted(1), semaphore.NewWeighted(parallelWithVolumes)
	// busy has a cluster during its attempt and the pause behind it. That spaces the attempts, whatever the clock does
	// and whether or not a status could be written.
	var busy sync.Map
	for ok := true; ok; ok = sleep.For(ctx, min(time.Duration(schedule.Every), lookInterval)) {
		clusters, err := s.clusters(ctx)
		if err != nil && ctx.Err() == nil {
			s.Log.Warn("cannot run a backup schedule", "schedule", schedule.Name, "err", err)
		}
		for _, c := range clusters {
			uid, turns := c.UID, small
			if _, is := busy.Load(uid); is || !covers(schedule, &c) || !due(schedule, &c, time.Now()) {
				continue
			} else if len(c.Status.Volumes) > 0 {
				turns = large
			}
			busy.Store(uid, true)
			attempts.Go(func() {
				defer busy.Delete(uid)
				if turns.Acquire(ctx, 1) == nil {
					pause := s.attempt(ctx, schedule, &c)
					turns.Release(1)
					sleep.For(ctx, pause)
				}
			})
		}
	}
}

// due lets a new cluster finish its first start. A last backup in the future means that the clock was wrong.
func due(schedule config.Backup, c *api.Cluster, now time.Time) bool {
	last := c.Status.Backups.Schedules[schedule.Name]
	if last.LastAt == nil {
		return c.Phase() != api.PhaseInitializing
	}
	age := now.Sub(last.LastAt.Time)
	return age >= time.Duration(schedule.Every) || age < 0 || last.Problem != ""
}

// attempt returns how long the next one must wait.
func (s *Scheduler) attempt(ctx context.Context, schedule config.Backup, c *api.Cluster) (pause time.Duration) {
	// The backups before this one may have taken long.
	if s.Objects.Get(ctx, client.ObjectKeyFromObject(c), c) != nil || !s.ours(c) || !due(schedule, c, time.Now()) {
		return 0
	}
	log, began := s.Log.With("cluster", client.ObjectKeyFromObject(c).String(), "schedule", schedule.Name), time.Now()
	location, err := s.store(ctx, schedule, c)
	if ctx.Err() != nil {
		return 0
	}
	if err != nil {
		log.Error("a scheduled backup failed", "err", err)
	} else {
		log.Info("backed the cluster up", "to", location)
	}
	patch := client.RawPatch(types.MergePatchType, c.SchedulePatch(schedule.Name, began, location, err))
	if err := s.Objects.Status().Patch(ctx, c, patch); client.IgnoreNotFound(err) != nil && ctx.Err() == nil {
		log.Warn("cannot record a backup's result in the cluster's status", "err", err)
	}
	if err != nil && location != "" {
		// Only the removal failed. Each retry would store another backup, and push out one of the earlier days.
		return time.Duration(schedule.Every)
	}
	return min(time.Duration(schedule.Every), retryAfter)
}

func (s *Scheduler) store(ctx context.Context, schedule config.Backup, c *api.Cluster) (location string, err error) {
	// A new cluster of the same name gets another folder, and so never pushes out the backups of one that was lost.
	return s.withSeries(ctx, schedule, c.Name+"-"+c.HostLabel(), func(ctx context.Context, series target.Series) (string, error) {
		return series.Add(ctx, func(ctx context.Context) (*backup.Contents, error) { return s.Open(ctx, c, true) })
	})
}

// withSeries opens a folder of a schedule's target, and ends work if that stalls.
func (s *Scheduler) withSeries(ctx context.Context, schedule config.Backup, folder string, work func(context.Context, target.Series) (string, error)) (location string, err error) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	stalled := time.AfterFunc(stallLimit, cancel)
	defer func() {
		if !stalled.Stop() && err != nil {
			err = fmt.Errorf("the backup made no progress for %s: %w", stallLimit, err)
		}
	}()
	series := target.Series{
		Target: target.Dir{Path: schedule.Directory, State: s.State}, Folder: folder, Name: schedule.Name, Keep: schedule.Keep,
		Progress: func() { stalled.Reset(stallLimit) },
	}
	if series.Recipients, err = backup.Recipients(schedule.Recipients); err != nil {
		return "", err
	}
	if schedule.Directory == "" {
		var done func()
		if series.Target, done, err = target.OpenS3(schedule.S3); err != nil {
			return "", err
		}
		defer done()
	}
	return work(ctx, series)
}
