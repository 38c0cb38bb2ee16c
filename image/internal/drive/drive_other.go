//go:build !linux && !darwin && !windows

package drive

import "fmt"

const listHint = "name an image file"

func openDevice(path string) (*Drive, error) {
	return nil, fmt.Errorf("%s is not a file, and Berth writes disks on Linux, macOS and Windows only: seed the image and copy it with dd", path)
}

func (d *Drive) flush() error { return d.Sync() }
