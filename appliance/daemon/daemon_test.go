//go:build linux

package daemon

import (
	"context"
	"errors"
	"log/slog"
	"testing"
)

func TestAServiceThatStopsEndsTheDaemon(t *testing.T) {
	running, fail := context.WithCancelCause(t.Context())
	d := &daemon{Options: Options{Log: slog.New(slog.DiscardHandler)}, fail: fail}
	d.started.Store(true)

	d.essential("the first", func(ctx context.Context) error {
		<-ctx.Done()
		return nil
	})
	if err := d.undo[0](); err != nil || running.Err() != nil {
		t.Fatalf("an orderly stop gives %v and %v", err, context.Cause(running))
	}

	cause := errors.New("a cache did not fill")
	d.essential("the controllers", func(context.Context) error { return cause })
	<-running.Done()
	if got := context.Cause(running); !errors.Is(got, cause) || d.ready(t.Context()) == nil {
		t.Errorf("the daemon ends with %v, or is still ready", got)
	}
}
