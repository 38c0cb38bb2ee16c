//go:build linux && !vm

package faults

func size[T any](quick, _ T) T { return quick }
