//go:build linux

package device

import (
	"github.com/hanwen/go-fuse/v2/fuse"
	"golang.org/x/sys/unix"

	"github.com/berth/berth/components/volume"
)

const fileID = fuse.FUSE_ROOT_ID + 1

// A file is a FUSE file system whose one file is a volume. It ignores interrupts, so I/O waits for as long as the client does.
type file struct {
	fuse.RawFileSystem
	session string
	client  *volume.Client
}

func result(err error) fuse.Status {
	if err != nil {
		return fuse.EIO
	}
	return fuse.OK
}

func (f *file) attributes(id uint64) fuse.Attr {
	if id == fuse.FUSE_ROOT_ID {
		return fuse.Attr{Ino: id, Mode: unix.S_IFDIR | 0o700, Nlink: 2}
	}
	return fuse.Attr{Ino: id, Mode: unix.S_IFREG | 0o600, Nlink: 1, Size: uint64(f.client.Size())}
}

func (f *file) Lookup(_ <-chan struct{}, _ *fuse.InHeader, name string, out *fuse.EntryOut) fuse.Status {
	if name != f.session {
		return fuse.ENOENT
	}
	out.NodeId, out.Attr = fileID, f.attributes(fileID)
	return fuse.OK
}

func (f *file) GetAttr(_ <-chan struct{}, in *fuse.GetAttrIn, out *fuse.AttrOut) fuse.Status {
	out.Attr = f.attributes(in.NodeId)
	return fuse.OK
}

// StatFs gives the loop device its unit of discards. Without one it would offer none.
func (f *file) StatFs(_ <-chan struct{}, _ *fuse.InHeader, out *fuse.StatfsOut) fuse.Status {
	out.Bsize, out.Frsize = volume.BlockSize, volume.BlockSize
	return fuse.OK
}

func (f *file) Open(_ <-chan struct{}, _ *fuse.OpenIn, out *fuse.OpenOut) fuse.Status {
	out.OpenFlags = fuse.FOPEN_DIRECT_IO
	return fuse.OK
}

func (f *file) Read(_ <-chan struct{}, in *fuse.ReadIn, buffer []byte) (fuse.ReadResult, fuse.Status) {
	data := buffer[:in.Size]
	return fuse.ReadResultData(data), result(f.client.Read(data, int64(in.Offset)))
}

func (f *file) Write(_ <-chan struct{}, in *fuse.WriteIn, data []byte) (uint32, fuse.Status) {
	return uint32(len(data)), result(f.client.Write(data, int64(in.Offset)))
}

func (f *file) Fsync(<-chan struct{}, *fuse.FsyncIn) fuse.Status { return result(f.client.Flush()) }

// Fallocate takes a loop device's discards and its writes of zeros, which both leave a hole.
func (f *file) Fallocate(_ <-chan struct{}, in *fuse.FallocateIn) fuse.Status {
	if in.Mode&(unix.FALLOC_FL_PUNCH_HOLE|unix.FALLOC_FL_ZERO_RANGE) == 0 {
		return fuse.ENOTSUP
	}
	return result(f.client.Discard(int64(in.Offset), int64(in.Length)))
}
