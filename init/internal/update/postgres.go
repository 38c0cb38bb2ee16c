//go:build linux

package update

import (
	"errors"
	"fmt"
	"path/filepath"

	"github.com/berth/berth/components/postgres"
	"github.com/berth/berth/init/internal/esp"
	"github.com/berth/berth/init/internal/paths"
	"github.com/berth/berth/init/internal/verity"
)

const (
	// postgresDir is below Stored.
	postgresDir = "berth/postgres"
	// These are below a root.
	postgresPrograms = "/usr/lib/postgresql/%d/bin"
	libraries        = "/usr/lib/x86_64-linux-gnu"
)

// UpgradePostgres converts the databases if this root has a later major version than the one before, whose programs it needs
// for that. It comes after Protect, and before the daemon.
func (t *Trial) UpgradePostgres() error {
	u, dir := t.u, filepath.Join(t.u.Stored, postgresDir)
	// The daemon says what is wrong with data that names no version.
	wrote, _ := postgres.DataMajor(dir)
	if !t.Migrates || wrote == 0 || wrote >= u.Release.PostgreSQL {
		return nil
	}
	var hash *verity.RootHash
	err := u.withEntries(func(dir esp.Dir, _ esp.Entry, other *esp.Entry) error {
		if other == nil {
			return errors.New("the root from before is gone")
		}
		// Data of a still earlier version is left over on a machine that has since used an external database.
		if before, err := dir.Release(other.Hash); err != nil || before.PostgreSQL != wrote {
			return err
		}
		checked, err := u.checkedRoot(*other)
		hash = &checked
		return err
	})
	if err == nil && hash != nil {
		err = u.WithRoot(*hash, func(root string) error {
			upgrade := postgres.Upgrade{
				Dir: dir, Major: u.Release.PostgreSQL, Programs: fmt.Sprintf(postgresPrograms, u.Release.PostgreSQL),
				OldTree: root, OldPrograms: root + fmt.Sprintf(postgresPrograms, wrote),
				// The old programs run on this root's C library, and take only what that lacks from their own.
				Libraries: libraries + ":" + root + libraries,
			}
			u.Log.Info("converting the databases", "from", wrote, "to", upgrade.Major)
			_, err := u.Run(append([]string{paths.Berth}, upgrade.Args()...)...)
			return err
		})
	}
	if err != nil {
		return fmt.Errorf("the data could not be converted from PostgreSQL %d to %d: %w", wrote, u.Release.PostgreSQL, err)
	}
	return nil
}
