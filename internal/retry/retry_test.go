package retry

import (
	"errors"
	"math"
	"testing"
	"testing/synctest"
	"time"
)

func TestDelayDoublesUpToMax(t *testing.T) {
	policy := Policy{First: time.Second, Max: 30 * time.Second}
	for failures, want := range map[int]time.Duration{-1: 1, 0: 1, 1: 1, 2: 2, 5: 16, 6: 30, math.MaxInt: 30} {
		if got := policy.Delay(failures); got != want*time.Second {
			t.Errorf("Delay(%d) = %v, want %v", failures, got, want*time.Second)
		}
	}
}

func TestDoStopsAtAPermanentErrorOrTheTimeout(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		policy, failure := Policy{First: time.Second, Max: 4 * time.Second}, errors.New("failure")
		tries := 0
		try := func() error {
			tries++
			return failure
		}
		if err := policy.Do(t.Context(), 0, func(error) bool { return tries == 3 }, try); !errors.Is(err, failure) || tries != 3 {
			t.Errorf("Do returned %v after %d tries, want the failure after 3", err, tries)
		}
		tries = 0
		// The tries are at 0, 1, 3 and 7 seconds.
		if err := policy.Do(t.Context(), 10*time.Second, nil, try); !errors.Is(err, failure) || tries != 4 {
			t.Errorf("Do returned %v after %d tries, want the failure after 4", err, tries)
		}
	})
}
