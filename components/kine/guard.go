//go:build linux

package kine

import (
	"context"
	"io"
	"log/slog"
	"runtime"

	"github.com/sirupsen/logrus"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/berth/berth/internal/channel"
)

// RouteLogs sends the kine library's one fatal check to log, and makes it end the watch that tripped it
// instead of the process. Call it once, before any store is opened.
func RouteLogs(log *slog.Logger) {
	logrus.SetOutput(io.Discard)
	// Below fatal, the library spells out each write that fails. That would tell a tenant's values, and a flood of
	// large writes to a full store would take every processor.
	logrus.SetLevel(logrus.FatalLevel)
	logrus.AddHook(logHook{log})
	// The watch's feeder then finds nobody reading, and aborts the stream.
	logrus.StandardLogger().ExitFunc = func(int) { runtime.Goexit() }
}

type logHook struct{ log *slog.Logger }

func (logHook) Levels() []logrus.Level { return logrus.AllLevels }

func (h logHook) Fire(entry *logrus.Entry) error {
	h.log.Error("kine logged a fatal error", "message", entry.Message)
	return nil
}

// A guard keeps a fault in one request with that request.
type guard struct{ log *slog.Logger }

// abortKey finds, in a stream's context, the function that ends the stream.
type abortKey struct{}

func (g guard) unary(ctx context.Context, request any, _ *grpc.UnaryServerInfo, handle grpc.UnaryHandler) (_ any, err error) {
	defer g.catch(func(fault error) { err = fault })
	return handle(ctx, request)
}

// stream runs the handler aside, since only returning from here can interrupt its wait for a message.
func (g guard) stream(service any, stream grpc.ServerStream, _ *grpc.StreamServerInfo, handle grpc.StreamHandler) error {
	result := make(chan error, 1)
	finish := func(err error) { channel.TrySend(result, err) }
	go func() {
		defer g.catch(finish)
		finish(handle(service, streamWithContext{stream, context.WithValue(stream.Context(), abortKey{}, finish)}))
	}()
	return <-result
}

func (g guard) catch(report func(error)) {
	if fault := recover(); fault != nil {
		g.log.Error("a store request panicked", "panic", fault)
		report(status.Error(codes.Internal, "the store failed on this request"))
	}
}

type streamWithContext struct {
	grpc.ServerStream
	ctx context.Context
}

func (s streamWithContext) Context() context.Context { return s.ctx }

// abortStream ends the gRPC stream that ctx belongs to, if any. The client opens its watches again where they were.
func abortStream(ctx context.Context) {
	if abort, ok := ctx.Value(abortKey{}).(func(error)); ok {
		abort(status.Error(codes.Unavailable, "a watch on this stream stalled"))
	}
}
