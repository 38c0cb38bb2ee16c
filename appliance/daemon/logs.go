//go:build linux

package daemon

import (
	"context"
	"io"
	"log/slog"

	"github.com/go-logr/logr"
	"google.golang.org/grpc/grpclog"
	"k8s.io/klog/v2"
	controllerlog "sigs.k8s.io/controller-runtime/pkg/log"

	"github.com/berth/berth/components/kine"
)

// routeLibraryLogs takes over the global loggers of the embedded libraries.
func routeLibraryLogs(log *slog.Logger) {
	handler := libraryHandler{log.Handler()}
	slog.SetDefault(slog.New(handler))
	klog.SetSlogLogger(slog.New(handler))
	controllerlog.SetLogger(logr.FromSlogHandler(handler))
	grpclog.SetLoggerV2(grpclog.NewLoggerV2(io.Discard, io.Discard, io.Discard))
	kine.RouteLogs(log)
}

// libraryHandler shows what libraries log only at level debug. They call a client that hung up an error, and
// Berth reports the faults that matter in its own words.
type libraryHandler struct{ slog.Handler }

func (h libraryHandler) Enabled(ctx context.Context, level slog.Level) bool {
	return level >= slog.LevelInfo && h.Handler.Enabled(ctx, slog.LevelDebug)
}

// Handle checks again, since errors are passed on unasked.
func (h libraryHandler) Handle(ctx context.Context, record slog.Record) error {
	if !h.Enabled(ctx, record.Level) {
		return nil
	}
	return h.Handler.Handle(ctx, record)
}

func (h libraryHandler) WithAttrs(attrs []slog.Attr) slog.Handler {
	return libraryHandler{h.Handler.WithAttrs(attrs)}
}

func (h libraryHandler) WithGroup(name string) slog.Handler {
	return libraryHandler{h.Handler.WithGroup(name)}
}
