//go:build linux

package export

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"os"
	"path/filepath"
	"strings"
	"time"

	"k8s.io/apimachinery/pkg/types"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/appliance/internal/backup"
	"github.com/berth/berth/appliance/internal/backup/target"
	"github.com/berth/berth/appliance/internal/state"
)

const upgradeDir = "before-upgrade"

// UpgradeBackups are those taken before a new minor version. They are the way back, so they outlast a restore: their
// directory is named by the cluster's label, which is the id of its first instance.
type UpgradeBackups struct {
	Exporter *Exporter
	// ClustersDir has a directory for each instance.
	ClustersDir string
	Log         *slog.Logger
}

// Dir has a directory for each label.
func (b *UpgradeBackups) Dir() string { return filepath.Join(b.Exporter.StateDir, upgradeDir) }

// Take writes a backup that is not encrypted, and returns when that is on disk. It keeps one for each minor version.
// An upgrade does not touch the volumes, so the backup leaves them out.
func (b *UpgradeBackups) Take(ctx context.Context, cluster *api.Cluster) (path string, err error) {
	began, version := time.Now(), cluster.Status.Version
	dir := filepath.Join(b.Dir(), cluster.HostLabel(), strings.TrimSuffix(version, filepath.Ext(version)))
	earlier, _ := os.ReadDir(dir) // there may be none
	series := target.Series{Target: target.Dir{Path: dir, State: b.Exporter.StateDir}, Name: cluster.Name}
	if path, err = series.Add(ctx, func(ctx context.Context) (*backup.Contents, error) { return b.Exporter.Open(ctx, cluster, false) }); err != nil {
		return "", fmt.Errorf("back the cluster up: %w", err)
	}
	if len(cluster.Status.Volumes) == 0 {
		b.record(ctx, cluster, began)
	}
	for _, entry := range earlier {
		if err == nil && entry.Name() != filepath.Base(path) {
			err = os.Remove(filepath.Join(dir, entry.Name()))
		}
	}
	return path, err
}

func (b *UpgradeBackups) record(ctx context.Context, cluster *api.Cluster, at time.Time) {
	if err := b.Exporter.Objects.Status().Patch(ctx, cluster.DeepCopy(), client.RawPatch(types.MergePatchType, cluster.BackupPatch(at))); err != nil {
		b.Log.Warn("cannot record a backup's time in the cluster's status", "cluster", client.ObjectKeyFromObject(cluster).String(), "err", err)
	}
}

// Keep returns what a cluster's status says of its last upgrade once a backup of version has replaced its instance.
// It moves the backups out of that instance's own directory, where the first release put them.
func (b *UpgradeBackups) Keep(cluster *api.Cluster, version string) (api.Upgrade, error) {
	u := cluster.Status.Upgrade
	if cluster.Status.Instance == "" {
		return u, nil
	}
	from, to := filepath.Join(b.ClustersDir, cluster.Status.Instance, upgradeDir), filepath.Join(b.Dir(), cluster.HostLabel())
	files, _ := filepath.Glob(filepath.Join(from, "*", "*")) // the pattern is well formed
	for _, file := range files {
		moved := filepath.Join(to, strings.TrimPrefix(file, from))
		if err := cmp.Or(os.MkdirAll(filepath.Dir(moved), 0o700), os.Rename(file, moved)); err != nil {
			return u, fmt.Errorf("move the cluster's pre-upgrade backups: %w", err)
		}
	}
	if inside, found := strings.CutPrefix(u.Backup, from); found {
		u.Backup = filepath.Join(to, inside)
	}
	if _, err := os.Stat(u.Backup); errors.Is(err, fs.ErrNotExist) {
		return api.Upgrade{}, nil
	}
	u.Phase, u.Message = api.UpgradeCompleted, "the cluster has since been restored from a backup of "+version
	if u.SwappedAt == nil {
		u.Phase = api.UpgradeFailed
	}
	return u, nil
}

// Remove deletes those of a label, if one is given, and its daily backups too.
func (b *UpgradeBackups) Remove(label string) error {
	if label == "" {
		return nil
	}
	if err := errors.Join(os.RemoveAll(filepath.Join(b.Dir(), label)), os.RemoveAll(filepath.Join(state.Dir(b.Exporter.StateDir).DailyBackups(), label))); err != nil {
		return fmt.Errorf("remove the cluster's backups: %w", err)
	}
	return nil
}
