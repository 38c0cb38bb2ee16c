//go:build !linux

package narrow

func limitSegments(uintptr) {}
