//go:build linux

package daemon

import (
	"context"
	"errors"
	"log/slog"
	"slices"
	"testing"
)

func TestAServiceThatStopsEndsTheDaemon(t *testing.T) {
	running, fail := context.WithCancelCause(t.Context())
	d := &daemon{services: services{fail: fail, log: slog.New(slog.DiscardHandler)}}
	d.services.essential("the first", func(ctx context.Context) error {
		<-ctx.Done()
		return nil
	})
	if err := d.services.stop(); err != nil || running.Err() != nil {
		t.Fatalf("an orderly stop gives %v and %v", err, context.Cause(running))
	}

	d.services.started.Store(true)
	cause := errors.New("a cache did not fill")
	d.services.essential("the controllers", func(context.Context) error { return cause })
	<-running.Done()
	if got := context.Cause(running); !errors.Is(got, cause) || d.ready(t.Context()) == nil {
		t.Errorf("the daemon ends with %v, or is still ready", got)
	}
}

func TestServicesStopInReverseOrderEvenAfterAFailure(t *testing.T) {
	var s services
	var stopped []string
	cause := errors.New("the socket is gone")
	s.closeOnStop(func() { stopped = append(stopped, "database") })
	s.background(func(ctx context.Context) {
		<-ctx.Done()
		stopped = append(stopped, "loop")
	})
	s.onStop(func() error {
		stopped = append(stopped, "server")
		return cause
	})
	if err := s.stop(); !errors.Is(err, cause) || !slices.Equal(stopped, []string{"server", "loop", "database"}) {
		t.Errorf("stop gives %v after stopping %v", err, stopped)
	}
}
