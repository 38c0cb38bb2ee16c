//go:build linux

package device

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"log/slog"
	"net"
	"os"
	"os/signal"
	"syscall"
	"time"

	"github.com/hanwen/go-fuse/v2/fuse"
	"golang.org/x/sys/unix"

	"github.com/berth/berth/components/volume"
	"github.com/berth/berth/internal/accept"
)

const (
	helperArgument = "--volume-helper"
	// attachTimeout is how long a refusal is waited out before the kubelet hears of it and backs off.
	attachTimeout = 15 * time.Second
	// maxInFlight is how many requests the kernel may have with the helper.
	maxInFlight = 64
)

// RunHelper serves a volume and exits, if that is what args ask for. Otherwise it returns.
func RunHelper(args []string) {
	if len(args) != 5 || args[1] != helperArgument {
		return
	}
	h := &helper{file: file{session: args[4]}, volume: args[3], log: slog.New(slog.NewTextHandler(os.Stderr, nil)).With("volume", args[3])}
	// An agent that has gone must not take the helper with it before that has detached.
	signal.Ignore(unix.SIGPIPE)
	if err := h.start(args[2]); err != nil {
		_ = json.NewEncoder(os.Stdout).Encode(Status{Failure: err.Error()}) // the agent may have gone
		os.Exit(1)
	}
	_ = json.NewEncoder(os.Stdout).Encode(h.status()) // the same
	h.server.Serve()
	if err := h.client.Detach(); err != nil {
		h.log.Warn("writes that were not synced are lost", "err", err)
	}
	_ = h.control.Close()
	os.Exit(0)
}

type helper struct {
	file
	volume  string
	log     *slog.Logger
	server  *fuse.Server
	control net.Listener
}

func (h *helper) start(dir string) (err error) {
	protectFromReclaim()
	if err := confine(dir); err != nil {
		return fmt.Errorf("give the volume's process a root directory: %w", err)
	}
	ctx, cancel := context.WithTimeout(context.Background(), attachTimeout)
	defer cancel()
	h.client, err = volume.Attach(ctx, volume.Options{
		Volume: h.volume, Session: h.session, Log: h.log, Dial: func() (net.Conn, error) { return net.Dial("unix", LinkSocket) },
	})
	if err != nil {
		return err
	}
	h.RawFileSystem = fuse.NewDefaultRawFileSystem()
	h.server, err = fuse.NewServer(&h.file, "/dev/fd/3", &fuse.MountOptions{
		MaxWrite: volume.MaxData, MaxBackground: maxInFlight, ExtraCapabilities: fuse.CAP_ASYNC_DIO, DisableSplice: true,
	})
	if err != nil {
		return fmt.Errorf("serve the FUSE file system: %w", err)
	}
	if h.control, err = net.Listen("unix", h.session+controlSuffix); err != nil {
		return err
	}
	go accept.Each(h.control, func(conn net.Conn) { go h.answer(conn) })
	return nil
}

// protectFromReclaim matters when the node is short of memory, since writing dirty pages out needs this process.
// A node in a container may lack the right to either.
func protectFromReclaim() {
	_ = os.WriteFile("/proc/self/oom_score_adj", []byte("-1000"), 0)
	_, _, _ = syscall.AllThreadsSyscall6(unix.SYS_PRCTL, unix.PR_SET_IO_FLUSHER, 1, 0, 0, 0, 0)
}

// confine drops every mount but dir from the helper's own mount namespace. A helper that held the last reference to a volume's
// mount would unmount it while it exits, and wait for itself for good.
func confine(dir string) error {
	if err := cmp.Or(unix.Mount(dir, dir, "", unix.MS_BIND, ""), unix.Chdir(dir)); err != nil {
		return err
	}
	if err := unix.PivotRoot(".", "."); err != nil {
		return err
	}
	return cmp.Or(unix.Unmount(".", unix.MNT_DETACH), unix.Chdir("/"))
}

func (h *helper) status() Status {
	status := Status{Volume: h.volume, Session: h.session, Size: h.client.Size(), Block: h.client.Block}
	if err := h.client.Err(); err != nil {
		status.Failure = err.Error()
	}
	return status
}

func (h *helper) answer(conn net.Conn) {
	defer conn.Close()
	var what command
	if json.NewDecoder(conn).Decode(&what) != nil {
		return
	}
	switch what {
	case commandExit:
		h.log.Warn("exiting, so the volume's I/O fails from now on")
		os.Exit(1)
	case commandRefresh:
		// Older kernels do not ask for the file's size when a loop device is resized. Storing the last byte in the page cache
		// tells them, and direct I/O never reads that byte.
		if size, err := h.client.Refresh(); err == nil {
			h.server.InodeNotifyStoreCache(fileID, size-1, []byte{0})
		}
	}
	_ = json.NewEncoder(conn).Encode(h.status()) // the agent may have gone
}
