//go:build linux

package agent

import (
	"errors"
	"log/slog"
	"slices"
	"testing"
	"testing/synctest"
	"time"

	"github.com/berth/berth/appliance/internal/nodes/wire"
)

func TestFollowAppliesEachStateAndRepeatsAFailure(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		a := &agent{report: newReport(slog.New(slog.DiscardHandler))}
		a.state.Store(&received{State: wire.State{Digest: "first"}, replaced: make(chan struct{})})
		applied := make(chan string, 8)
		go a.follow(t.Context(), "apply", func(state wire.State) error {
			applied <- state.Digest
			if len(applied) == 1 {
				return errors.New("the disk is full")
			}
			return nil
		})
		synctest.Wait()
		if step := a.report.snapshot().Step; step != "apply: the disk is full" {
			t.Errorf("after a failure the step is %q", step)
		}
		time.Sleep(time.Minute)
		close(a.state.Swap(&received{State: wire.State{Digest: "second"}, replaced: make(chan struct{})}).replaced)
		time.Sleep(time.Minute)
		var got []string
		for len(applied) > 0 {
			got = append(got, <-applied)
		}
		if step := a.report.snapshot().Step; step != "" || !slices.Equal(got, []string{"first", "first", "second"}) {
			t.Errorf("it applied %q, and the step is %q", got, step)
		}
	})
}

func TestProxyIsReadyOnlyWithItsIPv4Rules(t *testing.T) {
	const metric = "# TYPE\nkubeproxy_sync_proxy_rules_last_"
	for text, want := range map[string]bool{
		`timestamp_seconds{ip_family="IPv4"} 1.79e+09`:        true,
		`timestamp_seconds{ip_family="IPv4"} 0`:               false,
		`timestamp_seconds{ip_family="IPv6"} 1.79e+09`:        false,
		`queued_timestamp_seconds{ip_family="IPv4"} 1.79e+09`: false,
	} {
		if got := rulesWritten([]byte(metric + text)); got != want {
			t.Errorf("%s gives %t", text, got)
		}
	}
}
