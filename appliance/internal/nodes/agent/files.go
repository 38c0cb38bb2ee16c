//go:build linux

package agent

import (
	"context"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"slices"

	"github.com/berth/berth/appliance/internal/nodes/wire"
	"github.com/berth/berth/components/kube"
)

// keepFiles keeps the volumes and the registry mirrors as the state has them.
func (a *agent) keepFiles(ctx context.Context) {
	var erased []string
	a.follow(ctx, "update volumes and registry mirrors", func(state wire.State) error {
		if err := errors.Join(keepVolumes(state), keepMirrors(a.worker.Path(kube.WorkerMirrorsDir), state.Mirrors)); err != nil {
			return err
		}
		if !slices.Equal(erased, state.Erase) {
			erased = state.Erase
			a.report.edit(func(r *wire.Report) { r.Erased = state.Erase })
		}
		return nil
	})
}

func keepVolumes(state wire.State) error {
	if err := os.MkdirAll(wire.VolumesDir, 0o700); err != nil {
		return err
	}
	root, err := os.OpenRoot(wire.VolumesDir)
	if err != nil {
		return err
	}
	defer root.Close()
	for _, name := range state.Volumes {
		// A pod of any user can write to a new volume. What it then makes of the mode stays.
		if made := root.Mkdir(name, 0o777); made == nil {
			err = errors.Join(err, root.Chmod(name, 0o777))
		} else if !errors.Is(made, fs.ErrExist) {
			err = errors.Join(err, made)
		}
	}
	for _, name := range state.Erase {
		err = errors.Join(err, root.RemoveAll(name))
	}
	return err
}

// keepMirrors needs no restart of containerd, which reads these files at each pull.
func keepMirrors(dir string, mirrors map[string][]string) (err error) {
	stale, _ := filepath.Glob(filepath.Join(dir, "*")) // the pattern is good
	for registry, urls := range mirrors {
		name, content := kube.MirrorFile(registry, urls)
		path := filepath.Join(dir, name)
		stale = slices.DeleteFunc(stale, func(other string) bool { return other == filepath.Dir(path) })
		err = errors.Join(err, writeFile(path, content))
	}
	for _, path := range stale {
		err = errors.Join(err, os.RemoveAll(path))
	}
	return err
}
