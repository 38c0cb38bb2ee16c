//go:build linux && vm

package faults

func size[T any](_, full T) T { return full }
