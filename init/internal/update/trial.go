//go:build linux

package update

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/appliance/api/client"
	"github.com/berth/berth/init/internal/esp"
	"github.com/berth/berth/internal/fsutil"
)

// A Trial is the one boot in which a root has to prove itself.
type Trial struct {
	attempt
	u *Updater
	// unseen are the lasting clusters that the daemon has yet to list.
	unseen []string
}

// Settle is called at each boot, once the data is mounted and before anything uses it. It returns the trial that this
// boot is, or nil. After a failed trial it puts the data back, and the data must not be used if that fails.
func (u *Updater) Settle() (*Trial, error) {
	r, err := u.load()
	switch {
	case err != nil && fsutil.Exists(u.path(beforeDir)):
		return nil, err
	case err != nil:
		u.Log.Warn("the last update's outcome is unknown", "error", err)
		if errors.Is(err, errDamaged) {
			u.warn(os.Remove(u.path(recordFile))) // or it would bar every later update
		}
		return nil, nil
	case r.Attempt == nil:
		u.warn(u.tidy())
		return nil, nil
	}
	if r.Attempt.Root != u.hash() {
		reason, _ := os.ReadFile(u.path(reasonFile))
		outcome := r.Attempt.Title + " was undone, because " + cmp.Or(string(reason), "its trial boot ended early: it crashed, hung, lost power or was restarted")
		restored, err := u.restore()
		if err != nil {
			return nil, fmt.Errorf("put back the data from before the update: %w", err)
		}
		if restored {
			outcome += "; the data is as it was before the trial"
		}
		u.finish(outcome)
		return nil, nil
	}
	proven := false
	err = u.withEntries(func(_ esp.Dir, own esp.Entry, _ *esp.Entry) error {
		proven = own.Proven
		return nil
	})
	if err != nil {
		return nil, err
	}
	if proven {
		u.finish(r.Attempt.Title + " was kept") // the power went in the middle of Keep
		return nil, nil
	}
	return &Trial{u: u, attempt: *r.Attempt, unseen: r.Attempt.Lasting}, nil
}

// finish may fail, on a full disk for one, without stopping the machine: the next boot comes to the same outcome.
func (u *Updater) finish(outcome string) {
	u.Log.Info("an update's trial boot has ended", "outcome", outcome)
	u.warn(errors.Join(u.tidy(), u.change(func(r *record) { r.Attempt, r.Outcome = nil, outcome+"." })))
}

func (u *Updater) warn(err error) {
	if err != nil {
		u.Log.Warn("cannot clean up after the last update", "error", err)
	}
}

// Outcome says how the last trial ended, or is empty.
func (u *Updater) Outcome() string {
	r, _ := u.load() // Settle reports a record that cannot be read
	return r.Outcome
}

// Reject keeps the running root, which is on trial, from booting again. The reason is noted if the data is mounted.
func (u *Updater) Reject(reason string, mounted bool) error {
	return u.withEntries(func(dir esp.Dir, own esp.Entry, _ *esp.Entry) (err error) {
		if mounted {
			err = u.write(reasonFile, []byte(strings.TrimSuffix(reason, ".")))
		}
		return errors.Join(err, dir.Reject(own))
	})
}

// Protect copies the data if this root may migrate it. Nothing may be using the data yet.
func (t *Trial) Protect() error {
	if !t.Migrates || fsutil.Exists(t.u.path(beforeDir)) {
		return nil
	}
	if err := t.u.copyTree(t.u.Stored, t.u.path(beforeDir), diskDirs()); err != nil {
		return fmt.Errorf("the data could not be copied before its migration: %w", err)
	}
	return nil
}

// Check returns nil if all that was there before the restart is back, and otherwise says what is not.
func (t *Trial) Check(ctx context.Context) error {
	var clusters api.ClusterList
	var status api.Status
	err := t.u.ask(ctx, func(ctx context.Context, daemon *client.Client) (err error) {
		if status, err = daemon.Daemon(ctx); err != nil {
			return err
		}
		return daemon.List(ctx, &clusters)
	})
	if err != nil {
		return errors.New("the daemon does not answer")
	}
	if lost := t.see(clusters.Items); len(lost) > 0 {
		return fmt.Errorf("these clusters are gone: %s", enumerate(lost))
	}
	if names := missing(t.Clusters, clusters.Items, status.Appliance, isAPIServer); len(names) > 0 {
		return fmt.Errorf("these clusters are not Ready: %s", enumerate(names))
	}
	if t.Online && !t.u.Online() {
		return errors.New("the machine has no network address")
	}
	return nil
}

// see notes the clusters that are listed, and returns the lasting ones that never were. The rest may be deleted.
func (t *Trial) see(clusters []api.Cluster) []string {
	for _, c := range clusters {
		t.unseen = slices.DeleteFunc(t.unseen, func(name string) bool { return name == fullName(c) })
	}
	return t.unseen
}

func enumerate(clusters []string) string {
	return fmt.Sprintf("%.200s", strings.ReplaceAll(strings.Join(clusters, ", "), api.OperatorNamespace+"/", ""))
}

// Keep makes the running root the one that boots. If it fails, the trial has failed.
func (t *Trial) Keep() error {
	if err := t.u.withEntries(func(dir esp.Dir, own esp.Entry, _ *esp.Entry) error { return dir.Keep(own) }); err != nil {
		return fmt.Errorf("the boot partition could not be changed: %w", err)
	}
	t.u.finish(t.Title + " was kept")
	return nil
}
