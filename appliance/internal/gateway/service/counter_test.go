//go:build linux

package service

import (
	"context"
	"testing"
	"testing/synctest"
)

func TestOpenCounterLimitsEachKeyUntilAContextEnds(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var open OpenCounter
		first, end := context.WithCancel(t.Context())
		defer end()
		if !open.Take(first, "a", 2) || !open.Take(t.Context(), "a", 2) || !open.Take(t.Context(), "b", 2) {
			t.Fatal("a key under its limit was refused")
		}
		if open.Take(t.Context(), "a", 2) {
			t.Fatal("a key went over its limit")
		}
		end()
		synctest.Wait()
		if !open.Take(t.Context(), "a", 2) {
			t.Error("what has ended, or was refused, still counts")
		}
	})
}
