//go:build linux

package kube

import (
	"context"
	"fmt"
	"math"
	"runtime"
)

// This file tunes the members' Go runtime, which cannot see their cgroup.

func (l Launch) runtimeSettings(member Member) []string {
	// More threads than its quota only get it throttled.
	settings := []string{fmt.Sprint("GOMAXPROCS=", min(runtime.NumCPU(), max(2, int(math.Ceil(l.Limits.CPUs))))), "GODEBUG=memprofilerate=0"}
	switch {
	case l.SaveMemory:
		// What an apiserver keeps lies scattered among the garbage of its start, so only collecting then makes it small.
		return append(settings, "GOGC=30")
	case member != APIServer:
		return append(settings, "GOGC=50")
	}
	// The apiserver trades memory for speed while it is busy, and CollectGarbage takes that back.
	return append(settings, "GOGC=200", fmt.Sprint("GOMEMLIMIT=", l.Limits.Memory*2/3))
}

// CollectGarbage has the apiserver run its collector, which a heap profile is the only way to ask for. The runtime keeps
// as much memory as was in use when a collection began, so it takes a second one to give the garbage's share back.
func (a *Access) CollectGarbage(ctx context.Context) error {
	for range 2 {
		if err := a.client.Discovery().RESTClient().Get().AbsPath("/debug/pprof/heap").Param("gc", "1").Do(ctx).Error(); err != nil {
			return fmt.Errorf("ask the apiserver to collect its garbage: %w", err)
		}
	}
	return nil
}
