//go:build linux

package schedule

import (
	"context"
	"fmt"
	"io"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/berth/berth/appliance/config"
	"github.com/berth/berth/appliance/internal/backup"
	"github.com/berth/berth/appliance/internal/backup/target"
	"github.com/berth/berth/internal/sleep"
)

// ApplianceSchedules runs those that take the whole appliance. No object has their status, so it asks the target for the last backup.
// It is safe for concurrent use.
type ApplianceSchedules struct {
	// BackUp writes one.
	BackUp func(context.Context, io.Writer) error

	mu       sync.Mutex
	outcomes map[string]outcome
}

type outcome struct {
	lastAt  time.Time
	problem error
}

func (a *ApplianceSchedules) note(schedule string, o *outcome) {
	a.mu.Lock()
	defer a.mu.Unlock()
	if a.outcomes == nil {
		a.outcomes = map[string]outcome{}
	}
	if delete(a.outcomes, schedule); o != nil {
		a.outcomes[schedule] = *o
	}
}

func (a *ApplianceSchedules) read() map[string]outcome {
	a.mu.Lock()
	defer a.mu.Unlock()
	return maps.Clone(a.outcomes)
}

// Alerts names the schedules whose last attempt has failed.
func (a *ApplianceSchedules) Alerts() (alerts []string) {
	for name, o := range a.read() {
		if o.problem != nil {
			alerts = append(alerts, fmt.Sprintf("the backup schedule %s fails: %.1000s", name, o.problem.Error()))
		}
	}
	slices.Sort(alerts)
	return alerts
}

func (s *Scheduler) runAppliance(ctx context.Context, schedule config.Backup) {
	defer s.Whole.note(schedule.Name, nil)
	var o outcome
	for every, pause := time.Duration(schedule.Every), time.Duration(0); sleep.For(ctx, pause); {
		var location string
		location, o.problem = s.withSeries(ctx, schedule, "appliance-"+s.Appliance, func(ctx context.Context, series target.Series) (_ string, err error) {
			if o.lastAt.IsZero() {
				if o.lastAt, err = series.Newest(ctx); err != nil {
					return "", err
				}
			}
			// A last backup in the future means that the clock was wrong.
			if age := time.Since(o.lastAt); age >= 0 && age < every {
				return "", nil
			}
			return series.Add(ctx, func(ctx context.Context) (*backup.Contents, error) { return s.Whole.open(ctx, series.Progress), nil })
		})
		if location != "" {
			o.lastAt = time.Now()
			s.Log.Info("backed the appliance up", "schedule", schedule.Name, "to", location)
		}
		if pause = every - time.Since(o.lastAt); o.problem != nil && ctx.Err() == nil {
			s.Log.Error("a scheduled backup failed", "schedule", schedule.Name, "err", o.problem)
			pause = max(pause, min(every, retryAfter))
		}
		s.Whole.note(schedule.Name, &o)
	}
}

func (a *ApplianceSchedules) open(ctx context.Context, progress func()) *backup.Contents {
	from, to := io.Pipe()
	ctx, cancel := context.WithCancel(ctx)
	var writing sync.WaitGroup
	writing.Go(func() { to.CloseWithError(a.BackUp(ctx, io.MultiWriter(to, progressWriter(progress)))) })
	return &backup.Contents{Cluster: from, Close: func() {
		cancel()
		from.Close()
		writing.Wait()
	}}
}

type progressWriter func()

func (p progressWriter) Write(data []byte) (int, error) {
	p()
	return len(data), nil
}
