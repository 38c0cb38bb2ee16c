//go:build linux

package cluster

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"

	"github.com/berth/berth/appliance/api"
)

// This file has the backups that are taken before a new minor version. They are the way back, so they outlast a restore.

const upgradeBackupsDir = "before-upgrade"

// upgradeBackups returns their directory. label is the id of the cluster's first instance, which no restore changes.
func (r *Reconciler) upgradeBackups(label string) string {
	return filepath.Join(r.stateDir(), upgradeBackupsDir, label)
}

// backUpForRoll keeps one backup for each minor version that the cluster has left.
func (s *start) backUpForRoll(ctx context.Context) (string, error) {
	from := s.cluster.Status.Version
	dir := filepath.Join(s.upgradeBackups(s.in.label), strings.TrimSuffix(from, filepath.Ext(from)))
	earlier, _ := os.ReadDir(dir) // there may be none
	path, err := s.BackUpInto(ctx, s.cluster, dir)
	for _, entry := range earlier {
		if err == nil && entry.Name() != filepath.Base(path) {
			err = os.Remove(filepath.Join(dir, entry.Name()))
		}
	}
	return path, err
}

// keepUpgradeBackups returns what a cluster's status says of its last upgrade once a restore has replaced its instance.
// Backups in that instance's own directory, where the first release put them, are moved out of it.
func (r *Reconciler) keepUpgradeBackups(cluster *api.Cluster, version string) (api.Upgrade, error) {
	u := cluster.Status.Upgrade
	if cluster.Status.Instance == "" {
		return u, nil
	}
	from, to := filepath.Join(r.Dir, cluster.Status.Instance, upgradeBackupsDir), r.upgradeBackups(cluster.HostLabel())
	files, _ := filepath.Glob(filepath.Join(from, "*", "*")) // the pattern is well formed
	for _, file := range files {
		moved := filepath.Join(to, strings.TrimPrefix(file, from))
		if err := cmp.Or(os.MkdirAll(filepath.Dir(moved), 0o700), os.Rename(file, moved)); err != nil {
			return u, fmt.Errorf("keep the backups from before its upgrades: %w", err)
		}
	}
	if rest, inside := strings.CutPrefix(u.Backup, from); inside {
		u.Backup = filepath.Join(to, rest)
	}
	if _, err := os.Stat(u.Backup); errors.Is(err, fs.ErrNotExist) {
		return api.Upgrade{}, nil
	}
	if u.Phase = api.UpgradeCompleted; u.SwappedAt == nil {
		u.Phase = api.UpgradeFailed
	}
	u.Message = "the cluster has since been restored from a backup of " + version
	return u, nil
}
