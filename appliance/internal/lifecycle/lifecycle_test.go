package lifecycle

import (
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
		"stopping":             {Facts{Answers: true}, Decision{api.PhaseUnavailable, "AwaitTenantPathShut", Shut}},
		"stopped":              {Facts{PathShut: true, Halted: true, Asleep: true, Wanted: true}, Decision{api.PhaseUnavailable, "Stopped", Stop}},
		"halted":               {Facts{Running: true, Halted: true, Answers: true}, Decision{api.PhaseUnavailable, "IdentityVerificationFailed", Halt}},
		"asleep":               {Facts{Running: true, Asleep: true, Down: true}, Decision{api.PhaseSleeping, "Sleeping", Rest}},
		"woken":                {Facts{Running: true, Asleep: true, Wanted: true, Down: true}, Decision{api.PhaseInitializing, "Initializing", Start}},
		"lost a member":        {Facts{Running: true, WasReady: true, Down: true}, Decision{api.PhaseInitializing, "MembersUnhealthy", Start}},
		"lost it for too long": {Facts{Running: true, WasReady: true, Down: true, TimedOut: true}, Decision{api.PhaseUnavailable, "InitTimeout", Park}},
		"revoking":             {Facts{Running: true, Answers: true, Revoking: true}, Decision{api.PhaseInitializing, "AwaitRevocationSettled", Settle}},
		"serving":              {Facts{Running: true, Answers: true}, Decision{api.PhaseReady, "ProcessGroupServing", Serve}},
		"answers again":        {Facts{Running: true, Answers: true, TimedOut: true}, Decision{api.PhaseReady, "ProcessGroupServing", Serve}},
		"timed out":            {Facts{Running: true, TimedOut: true}, Decision{api.PhaseUnavailable, "InitTimeout", Park}},
		"silent":               {Facts{Running: true, WasReady: true}, Decision{api.PhaseInitializing, "MembersUnhealthy", Probe}},
		"not ready yet":        {Facts{Running: true}, Decision{api.PhaseInitializing, "Initializing", Probe}},
		"hung":                 {Facts{Running: true, WasReady: true, Hung: true}, Decision{api.PhaseInitializing, "MembersUnhealthy", KillAPIServer}},
		"out of memory":        {Facts{Running: true, Answers: true, LowMemory: true}, Decision{api.PhaseUnavailable, "OutOfMemory", AllowDeletions}},
		"new":                  {Facts{Running: true, Down: true}, Decision{api.PhaseInitializing, "Initializing", Start}},
	} {
		if got := Decide(row.facts); got != row.want {
			t.Errorf("%s: got %v, want %v", name, got, row.want)
		}
	}
}

func TestNoFactsStartOrServeWhatMustStayDown(t *testing.T) {
	for bits := range 1 << 13 {
		var f Facts
		for i, fact := range []*bool{&f.Deleted, &f.Running, &f.PathShut, &f.Halted, &f.Asleep, &f.Wanted, &f.WasReady, &f.Down, &f.Answers, &f.Revoking, &f.TimedOut, &f.Hung, &f.LowMemory} {
			*fact = bits>>i&1 == 1
		}
		switch d, down := Decide(f), f.Deleted || !f.Running || f.Halted; {
		case (d.Step == Serve) != (d.Phase == api.PhaseReady),
			(d.Step == Serve || d.Step == AllowDeletions) && (down || f.Down || f.Revoking || !f.Answers),
			d.Step == Serve && f.LowMemory,
			d.Step == Start && (down || f.TimedOut),
			d.Step == Stop && !f.PathShut,
			(d.Step == Teardown) != f.Deleted:
			t.Errorf("%+v gives %v", f, d)
		}
	}
}

func TestGates(t *testing.T) {
	now := time.Unix(1000, 0)
	for name, row := range map[string]struct {
		gates   Gates
		pass    bool
		blocked string
	}{
		"no cap":               {Gates{NodeExpiry: new(int64(0)), Reachable: true, PathShut: true}, true, ""},
		"cap far away":         {Gates{NodeExpiry: new(int64(1011)), PathShut: true}, true, ""},
		"cap near":             {Gates{NodeExpiry: new(int64(1010)), PathShut: true}, false, "SessionCapRefuses"},
		"unknown, unreachable": {Gates{PathShut: true}, true, ""},
		"unknown, reachable":   {Gates{Reachable: true, PathShut: true}, false, "SessionCapRefuses"},
		"path open":            {Gates{Draining: 10 * time.Second}, false, ""},
		"path stuck":           {Gates{Draining: 11 * time.Second}, false, "TeardownGateTimeout"},
		"path shut late":       {Gates{Draining: time.Hour, PathShut: true}, true, ""},
	} {
		row.gates.Now = now
		if pass, blocked := row.gates.Pass(); pass != row.pass || blocked != row.blocked {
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
		if got := StartDelay(failures); got != seconds*time.Second {
			t.Errorf("StartDelay(%d) = %s, want %ds", failures, got, seconds)
		}
	}
}
