//go:build !linux

package tcpmss

func limitSegments(uintptr) {}

func sharePort(uintptr) {}
