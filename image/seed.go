package image

import (
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"

	"github.com/google/renameio/v2/maybe"

	"github.com/berth/berth/appliance/config/seedfs"
	"github.com/berth/berth/image/internal/drive"
)

// seedImage replaces the seed of an image, or of a disk that holds one.
func seedImage(path string, files map[string][]byte, out io.Writer) error {
	disk, err := drive.Open(path)
	if err != nil {
		return err
	}
	defer disk.Close()
	head := make([]byte, min(chunkSize, disk.Size))
	if _, err := disk.ReadAt(head, 0); err != nil {
		return fmt.Errorf("read the partition table: %w", err)
	}
	l, err := readLayout(path, head)
	if err != nil {
		return err
	}
	if disk.Size < l.size {
		return l.cutShort(path, disk.Size)
	}
	if err := seedfs.Write(disk, l.seedStart, l.seedSize, files); err != nil {
		return err
	}
	if err := disk.Flush(); err != nil {
		return err
	}
	_, err = fmt.Fprintf(out, "Seeded %s. The machine reads the seed at its next boot.\n", path)
	return err
}

// makeSeedDisk writes a file that a virtual machine can have as a second disk.
func makeSeedDisk(path string, files map[string][]byte, out io.Writer) error {
	if err := checkReplaceable(path); err != nil {
		return err
	}
	size := int64(8 << 20) // FAT16 needs about half of this
	for _, data := range files {
		size += int64(len(data)) / chunkSize * chunkSize
	}
	disk, err := seedfs.Build(size, files)
	if err != nil {
		return err
	}
	if err := maybe.WriteFile(path, disk, 0o600); err != nil {
		return fmt.Errorf("write the seed disk %s: %w", path, err)
	}
	_, err = fmt.Fprintf(out, "Made the seed disk %s. Attach it to the machine before it boots.\n", path)
	return err
}

// checkReplaceable guards the image and the user data against a slip between --output and --image.
func checkReplaceable(path string) error {
	info, err := os.Stat(path)
	if errors.Is(err, fs.ErrNotExist) || err == nil && info.Mode().IsRegular() && info.Size() == 0 {
		return nil
	} else if err != nil {
		return err
	}
	if info.Mode().IsRegular() {
		file, err := os.Open(path)
		if err != nil {
			return err
		}
		defer file.Close()
		if volume, err := seedfs.Open(file, info.Size()); err == nil && volume.Label == seedfs.Label {
			return nil
		}
	}
	return fmt.Errorf("%s exists and is not a seed disk: name a new file, or use --image to seed an image", path)
}
