//go:build linux

package store

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"os/exec"

	"github.com/berth/berth/components/volume"
)

// features are named one by one, since a node's kernel may be older than the appliance's mke2fs and its defaults.
const features = "none,has_journal,ext_attr,resize_inode,dir_index,filetype,extent,64bit,flex_bg,sparse_super,large_file,huge_file,dir_nlink,extra_isize,metadata_csum"

// FindMke2fs also looks where a PATH may not lead.
func FindMke2fs() (string, error) {
	for _, name := range []string{"mke2fs", "/usr/sbin/mke2fs", "/sbin/mke2fs"} {
		if path, err := exec.LookPath(name); err == nil {
			return path, nil
		}
	}
	return "", errors.New("the appliance has no mke2fs: its operator must install the package e2fsprogs")
}

// makeExt4 reads nothing that a tenant wrote: the disk is a new hole.
func makeExt4(ctx context.Context, disk string) error {
	program, err := FindMke2fs()
	if err != nil {
		return err
	}
	output, err := exec.CommandContext(ctx, program, "-q", "-F", "-t", "ext4", "-O", features, "-b", "4096", "-I", "256", "-i", "16384", "-m", "0", disk).CombinedOutput()
	if err != nil {
		return fmt.Errorf("mke2fs: %w: %.300s", err, bytes.TrimSpace(output))
	}
	return nil
}

func checkExt4(disk io.ReaderAt) error {
	switch super, err := volume.ReadSuperblock(disk); {
	case err != nil:
		return fmt.Errorf("%w: restore a backup", err)
	case super.HasErrors:
		return errors.New("its file system has errors: repair it with e2fsck, or restore a backup")
	}
	return nil
}
