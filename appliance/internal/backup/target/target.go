//go:build linux

// Package target is where the daemon keeps backups: a directory or an S3 bucket.
package target

import (
	"context"
	"io"
)

// parallelRequests is how many chunks are on their way to a target at once, or being removed from it.
const parallelRequests = 4

// A Target keeps files in folders. It is safe for concurrent use.
type Target interface {
	// put stores all that write writes, or nothing, and returns where.
	put(ctx context.Context, folder, name string, write func(io.Writer) error) (location string, err error)
	get(ctx context.Context, folder, name string) (io.ReadCloser, error)
	list(ctx context.Context, folder string, visit func(name string)) error
	// remove returns when a power cut can no longer bring the files back.
	remove(ctx context.Context, folder string, names []string) error
}
