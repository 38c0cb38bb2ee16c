package lifecycle

import (
	"strings"
	"testing"
	"time"
)

func TestCrashes(t *testing.T) {
	began := time.Unix(1000, 0)
	for name, row := range map[string]struct {
		causes   []CrashCause // one a minute
		quiet    time.Duration
		alerts   []string
		restrict bool
	}{
		"two exits":           {causes: []CrashCause{Exited, Exited}},
		"a crash loop":        {causes: []CrashCause{Exited, Exited, Exited}, alerts: []string{"ended 3 times in the last 15 minutes: `berth cluster logs web kube-apiserver`"}},
		"a hang":              {causes: []CrashCause{Hung}, alerts: []string{"kube-apiserver did not answer"}},
		"one kill":            {causes: []CrashCause{OutOfMemory, Exited}, alerts: []string{"out of memory once"}},
		"kills":               {causes: []CrashCause{OutOfMemory, Exited, OutOfMemory, Exited, Exited}, alerts: []string{"2 times in the last 15 minutes: delete some of its objects, or raise limits.memory from 2.0 GiB"}, restrict: true},
		"the first is passed": {causes: []CrashCause{OutOfMemory, OutOfMemory}, quiet: 14 * time.Minute, alerts: []string{"out of memory once"}},
		"all are passed":      {causes: []CrashCause{OutOfMemory, OutOfMemory, Hung}, quiet: 15 * time.Minute},
	} {
		var crashes Crashes
		now := began
		for _, cause := range row.causes {
			now = now.Add(time.Minute)
			crashes.Add(Crash{At: now, Member: "kube-apiserver", Cause: cause})
		}
		now = now.Add(row.quiet)
		got := crashes.Alerts(now, "web", "2.0 GiB")
		if len(got) != len(row.alerts) || len(got) > 0 && !strings.Contains(got[0], row.alerts[0]) || crashes.KeepsRunningOutOfMemory(now) != row.restrict {
			t.Errorf("%s: got %q and %t, want %q and %t", name, got, crashes.KeepsRunningOutOfMemory(now), row.alerts, row.restrict)
		}
	}
}

func TestCrashesAreBounded(t *testing.T) {
	var crashes Crashes
	for range 2 * maxCrashes {
		crashes.Add(Crash{At: time.Unix(1000, 0)})
	}
	if len(crashes) != maxCrashes {
		t.Errorf("%d crashes are remembered, want %d", len(crashes), maxCrashes)
	}
}

func TestLowMemoryEndsWhenEnoughIsDeleted(t *testing.T) {
	type look struct {
		second time.Duration
		mib    int64
		retry  bool
	}
	for name, looks := range map[string][]look{
		"a clean-up":     {{0, 100, false}, {30, 100, false}, {35, 80, false}, {44, 60, false}, {50, 60, false}, {54, 60, true}},
		"too little":     {{0, 100, false}, {5, 95, false}, {599, 95, false}, {600, 95, true}},
		"still deleting": {{0, 100, false}, {600, 99, false}, {610, 99, true}},
	} {
		var l LowMemory
		for _, at := range looks {
			if got := l.Observe(time.Unix(1000, 0).Add(at.second*time.Second), at.mib<<20); got != at.retry {
				t.Errorf("%s: with %d MiB after %d s, the retry is %t", name, at.mib, at.second, got)
			}
		}
	}
}
