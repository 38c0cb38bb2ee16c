//go:build linux

package boot

import (
	"errors"
	"time"

	"github.com/berth/berth/init/internal/mounts"
	"github.com/berth/berth/init/internal/paths"
	"github.com/berth/berth/init/internal/restart"
)

func witness() restart.Witness { return restart.Witness{Dir: paths.Logs, Sys: "/sys"} }

// recallRestart needs the data partition, and the clock's floor from there.
func (m *machine) recallRestart() {
	errMount := mounts.Make(mounts.Mount{Path: "/sys/fs/pstore", Type: "pstore", Flags: mounts.Inert})
	last, err := witness().Begin(time.Now())
	if err := errors.Join(errMount, err); err != nil {
		m.log.Warn("the cause of a restart may not be known", "error", err)
	}
	m.board.update(func(f *facts) { f.restart = last.String() })
}
