//go:build linux

package device

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"

	"golang.org/x/sys/unix"
)

const (
	loopControl = "/dev/loop-control"
	// readAhead keeps a sequential reader busy across a slow round trip. It is in sectors.
	readAhead  = 4 << 20 / sectorSize
	sectorSize = 512
)

// ErrNoLoop reports that a session has no loop device, or none any more.
var ErrNoLoop = errors.New("the volume has no device on this node")

// Loop is an open loop device. Its name is its path.
type Loop struct{ *os.File }

// newLoop binds a free device to a file. With autoclear it is free again once nothing has it open or mounted.
func newLoop(file int, session string, autoclear bool) (*Loop, error) {
	control, err := os.OpenFile(loopControl, os.O_RDWR, 0)
	if err != nil {
		return nil, err
	}
	defer control.Close()
	// Direct I/O lets several reads be under way at once.
	config := unix.LoopConfig{Fd: uint32(file), Size: sectorSize, Info: unix.LoopInfo64{Flags: unix.LO_FLAGS_DIRECT_IO}}
	if copy(config.Info.File_name[:], session); autoclear {
		config.Info.Flags |= unix.LO_FLAGS_AUTOCLEAR
	}
	for {
		number, err := unix.IoctlRetInt(int(control.Fd()), unix.LOOP_CTL_GET_FREE)
		if err != nil {
			return nil, fmt.Errorf("find a free loop device: %w", err)
		}
		device, err := os.OpenFile(fmt.Sprint("/dev/loop", number), os.O_RDWR, 0)
		if err != nil {
			return nil, err
		}
		if err = unix.IoctlLoopConfigure(int(device.Fd()), &config); err == nil {
			_ = unix.IoctlSetInt(int(device.Fd()), unix.BLKRASET, readAhead) // without it, reading is only slower
			return &Loop{device}, nil
		}
		device.Close()
		// Another program may have taken it first.
		if !errors.Is(err, unix.EBUSY) {
			return nil, fmt.Errorf("set up %s: %w", device.Name(), err)
		}
	}
}

// FindLoop opens the device of a session.
func FindLoop(session string) (*Loop, error) {
	files, _ := filepath.Glob("/sys/block/loop*/loop/backing_file") // the pattern is well formed
	for _, file := range files {
		if !backedBy(file, session) {
			continue
		}
		device, err := os.OpenFile("/dev/"+filepath.Base(filepath.Dir(filepath.Dir(file))), os.O_RDWR, 0)
		if errors.Is(err, unix.ENXIO) {
			break
		} else if err != nil {
			return nil, err
		}
		// Until it was open, it could be freed and taken for another file.
		if backedBy(file, session) {
			return &Loop{device}, nil
		}
		device.Close()
	}
	return nil, ErrNoLoop
}

func backedBy(file, session string) bool {
	path, _ := os.ReadFile(file) // a free device has none
	return strings.HasPrefix(string(path), "/"+session)
}

// Release frees the device once nothing has it open or mounted any more.
func (l *Loop) Release() error {
	if err := unix.IoctlSetInt(int(l.Fd()), unix.LOOP_CLR_FD, 0); err != nil {
		return fmt.Errorf("free %s: %w", l.Name(), err)
	}
	return nil
}
