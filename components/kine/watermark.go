//go:build linux

package kine

import (
	"context"
	"fmt"
	"os"
	"strconv"
	"time"

	"github.com/berth/berth/internal/fsutil"
	"github.com/berth/berth/internal/sleep"
)

// watermarkInterval is how far the file may lag behind a busy store.
const watermarkInterval = 50 * time.Millisecond

// A watermark is the path of a file with a store's newest revision, which shows a loss that happened while the store was closed.
// The file is never ahead of what was committed, so one that is old or missing only hides such a loss, and it needs no fsync.
type watermark string

// read returns zero if the file is missing or damaged.
func (w watermark) read() int64 {
	revision, err := strconv.ParseInt(fsutil.Attribute(string(w)), 10, 64)
	if err != nil || revision > 1<<62 {
		return 0
	}
	return revision
}

// follow keeps the file current until ctx has ended and the writer has stopped.
func (w watermark) follow(ctx context.Context, h *history, stopped <-chan struct{}) error {
	file, err := os.OpenFile(string(w), os.O_WRONLY|os.O_CREATE, 0o600)
	if err != nil {
		return err
	}
	defer file.Close()
	for last := false; ; {
		revision, more := h.await()
		// With a fixed width, each write replaces the one before.
		if _, err = file.WriteAt(fmt.Appendf(nil, "%019d\n", revision), 0); last {
			return err
		}
		sleep.For(ctx, watermarkInterval)
		select {
		case <-more:
		case <-stopped:
			last = true
		}
	}
}
