//go:build linux

package agent

import (
	"context"
	"errors"
	"io/fs"
	"os"
	"slices"

	"github.com/berth/berth/appliance/internal/nodes/wire"
	"github.com/berth/berth/components/kube"
)

// keepFiles keeps the volumes and the registry mirrors as the state has them.
func (a *agent) keepFiles(ctx context.Context) {
	var erased []string
	a.follow(ctx, "update volumes and registry mirrors", func(state wire.State) error {
		if err := errors.Join(keepVolumes(state), keepRegistries(a.worker.Path(kube.WorkerMirrorsDir), state)); err != nil {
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
