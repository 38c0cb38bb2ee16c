//go:build !linux

package userdata

// limitMemory leaves the limit to the renderer's own check.
func limitMemory(uint64) error { return nil }
