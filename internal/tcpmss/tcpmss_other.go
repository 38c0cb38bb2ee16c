//go:build !linux

package tcpmss

func limitSegments(uintptr) {}
