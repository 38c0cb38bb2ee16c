package lifecycle

import (
	"errors"
	"testing"
	"time"

	"github.com/berth/berth/appliance/api"
)

func TestDecide(t *testing.T) {
	for name, row := range map[string]struct {
		facts Facts
		want  Decision
	}{
		"deleted":              {Facts{Deleted: true, Running: true, Halted: true}, Decision{api.PhaseDraining, "Draining", Teardown}},
		"stopping":             {Facts{Ready: true}, Decision{api.PhaseUnavailable, "AwaitTenantPathShut", Drain}},
		"stopped":              {Facts{Drained: true, Halted: true, Asleep: true, Wanted: true}, Decision{api.PhaseUnavailable, "Stopped", Stop}},
		"halted":               {Facts{Running: true, Halted: true, Ready: true}, Decision{api.PhaseUnavailable, "IdentityVerificationFailed", Halt}},
		"asleep":               {Facts{Running: true, Asleep: true, Down: true}, Decision{api.PhaseSleeping, "Sleeping", Sleep}},
		"woken":                {Facts{Running: true, Asleep: true, Wanted: true, Down: true}, Decision{api.PhaseInitializing, "Initializing", Start}},
		"lost a member":        {Facts{Running: true, WasReady: true, Down: true}, Decision{api.PhaseInitializing, "MembersUnhealthy", Start}},
		"lost it for too long": {Facts{Running: true, WasReady: true, Down: true, TimedOut: true}, Decision{api.PhaseUnavailable, "InitTimeout", GiveUp}},
		"revoking":             {Facts{Running: true, Ready: true, Revoking: true}, Decision{api.PhaseInitializing, "AwaitRevocationSettled", EraseOwner}},
		"serving":              {Facts{Running: true, Ready: true}, Decision{api.PhaseReady, "ProcessGroupServing", Serve}},
		"answers again":        {Facts{Running: true, Ready: true, TimedOut: true}, Decision{api.PhaseReady, "ProcessGroupServing", Serve}},
		"timed out":            {Facts{Running: true, TimedOut: true}, Decision{api.PhaseUnavailable, "InitTimeout", GiveUp}},
		"silent":               {Facts{Running: true, WasReady: true}, Decision{api.PhaseInitializing, "MembersUnhealthy", WaitForAPIServer}},
		"not ready yet":        {Facts{Running: true}, Decision{api.PhaseInitializing, "Initializing", WaitForAPIServer}},
		"hung":                 {Facts{Running: true, WasReady: true, Hung: true}, Decision{api.PhaseInitializing, "MembersUnhealthy", KillAPIServer}},
		"out of memory":        {Facts{Running: true, Ready: true, LowMemory: true}, Decision{api.PhaseUnavailable, "OutOfMemory", AllowDeletions}},
		"read-only database":   {Facts{Running: true, Ready: true, Unwritable: true}, Decision{api.PhaseUnavailable, "DatabaseUnwritable", Serve}},
		"new":                  {Facts{Running: true, Down: true}, Decision{api.PhaseInitializing, "Initializing", Start}},
	} {
		if got := Decide(row.facts); got != row.want {
			t.Errorf("%s: got %v, want %v", name, got, row.want)
		}
	}
}

func TestNoFactsStartOrServeWhatMustStayDown(t *testing.T) {
	for bits := range 1 << 14 {
		var f Facts
		for i, fact := range []*bool{&f.Deleted, &f.Running, &f.Drained, &f.Halted, &f.Asleep, &f.Wanted, &f.WasReady, &f.Down, &f.Ready, &f.Revoking, &f.TimedOut, &f.Hung, &f.LowMemory, &f.Unwritable} {
			*fact = bits>>i&1 == 1
		}
		switch d, down := Decide(f), f.Deleted || !f.Running || f.Halted; {
		case (d.Step == Serve && !f.Unwritable) != (d.Phase == api.PhaseReady),
			(d.Step == Serve || d.Step == AllowDeletions) && (down || f.Down || f.Revoking || !f.Ready),
			d.Step == Serve && f.LowMemory,
			d.Step == Start && (down || f.TimedOut),
			d.Step == Stop && !f.Drained,
			(d.Step == Teardown) != f.Deleted:
			t.Errorf("%+v gives %v", f, d)
		}
	}
}

func TestGates(t *testing.T) {
	now := time.Unix(1000, 0)
	for name, row := range map[string]struct {
		gates   TeardownFacts
		pass    bool
		blocked string
	}{
		"no cap":               {TeardownFacts{NodeExpiry: new(int64(0)), Reachable: true, Drained: true}, true, ""},
		"cap far away":         {TeardownFacts{NodeExpiry: new(int64(1011)), Drained: true}, true, ""},
		"cap near":             {TeardownFacts{NodeExpiry: new(int64(1010)), Drained: true}, false, "SessionCapRefuses"},
		"unknown, unreachable": {TeardownFacts{Drained: true}, true, ""},
		"unknown, reachable":   {TeardownFacts{Reachable: true, Drained: true}, false, "SessionCapRefuses"},
		"path open":            {TeardownFacts{Draining: 10 * time.Second}, false, ""},
		"path stuck":           {TeardownFacts{Draining: 11 * time.Second}, false, "TeardownGateTimeout"},
		"path shut late":       {TeardownFacts{Draining: time.Hour, Drained: true}, true, ""},
	} {
		row.gates.Now = now
		if pass, blocked := row.gates.MayDestroy(); pass != row.pass || blocked != row.blocked {
			t.Errorf("%s: got %v, %q; want %v, %q", name, pass, blocked, row.pass, row.blocked)
		}
	}
}

func TestDelays(t *testing.T) {
	for failures, seconds := range map[int]time.Duration{1: 4, 6: 4, 7: 8, 8: 16, 12: 256, 13: 300, 1000: 300} {
		if got := TeardownDelay(failures); got != seconds*time.Second {
			t.Errorf("TeardownDelay(%d) = %s, want %ds", failures, got, seconds)
		}
	}
	for failures, seconds := range map[int]time.Duration{0: 0, 1: 1, 2: 2, 5: 16, 6: 30, 1000: 30} {
		if got := (&Attempts{Count: failures, Cause: errors.New("failed")}).Delay(time.Time{}); got != seconds*time.Second {
			t.Errorf("the delay after %d failed starts = %s, want %ds", failures, got, seconds)
		}
	}
}
