//go:build linux

package pool

import (
	"log/slog"
	"slices"
	"testing"
	"testing/synctest"
	"time"

	"github.com/berth/berth/appliance/config"
	"github.com/berth/berth/appliance/internal/controlplane/controlplanetest"
)

func TestDecide(t *testing.T) {
	for name, row := range map[string]struct {
		facts
		want  step
		again time.Duration
	}{
		"enough":                  {facts{wanted: 1, ready: 1, memoryLeft: headroom}, nothing, checkInterval},
		"too few":                 {facts{wanted: 2, ready: 1, memoryLeft: headroom}, add, checkInterval},
		"one at a time":           {facts{wanted: 3, starting: 1, stopped: 1, memoryLeft: headroom}, nothing, checkInterval},
		"little memory":           {facts{wanted: 1, memoryLeft: headroom - 1}, nothing, checkInterval},
		"the previous daemon's":   {facts{wanted: 2, stopped: 1}, startStopped, checkInterval},
		"a cluster is starting":   {facts{wanted: 1, memoryLeft: headroom, hostBusy: true}, nothing, time.Second},
		"a spare was just taken":  {facts{wanted: 1, memoryLeft: headroom, delay: startDelay}, nothing, startDelay},
		"a spare has just failed": {facts{wanted: 1, stopped: 1, delay: retryDelay}, nothing, checkInterval},
	} {
		if got, again := decide(row.facts); got != row.want || again != row.again {
			t.Errorf("%s: got %v and again in %s, want %v and %s", name, got, again, row.want, row.again)
		}
	}
}

func TestSparesGiveWayToAClusterAndToANewVersion(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		fake := controlplanetest.New(t, nil)
		host := fake.Host()
		p := New(Options{Host: host, Records: fake.Records, Wanted: func() int { return 2 }, Clusters: func() int { return 0 }, Log: slog.New(slog.DiscardHandler)})
		go func() { _ = p.Start(t.Context()) }()
		expect := func(after time.Duration, want int) []string {
			t.Helper()
			time.Sleep(after)
			if _, ready := host.Meter.Spares(); ready != want || len(fake.Machine.IDs()) != want {
				t.Fatalf("%d spares are ready, of %v, want %d", ready, fake.Machine.IDs(), want)
			}
			return fake.Machine.IDs()
		}
		expect(time.Minute, 2)
		host.Meter.EvictSpares()
		expect(retryDelay-time.Second, 0)
		before := expect(time.Minute, 2)

		fake.Configure(func(cfg *config.Config) { cfg.Kubernetes.Version = "1.33.0" })
		fake.Machine.With(before[0], (*controlplanetest.Instance).Kill)
		if after := expect(2*time.Minute, 2); slices.Contains(after, before[0]) || slices.Contains(after, before[1]) {
			t.Errorf("of %v, %v are left", before, after)
		}
		if taken, err := p.Take(t.Context(), "1.34.0"); taken != nil || err != nil {
			t.Errorf("a spare of another version was taken: %v", err)
		}

		fake.FreeMemory.Store(headroom / 2)
		expect(time.Hour, 0)
	})
}
