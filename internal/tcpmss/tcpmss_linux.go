package tcpmss

import (
	"syscall"

	"golang.org/x/sys/unix"
)

func limitSegments(fd uintptr) {
	_ = syscall.SetsockoptInt(int(fd), syscall.IPPROTO_TCP, syscall.TCP_MAXSEG, Segment) // every TCP socket takes it
}

func sharePort(fd uintptr) {
	_ = syscall.SetsockoptInt(int(fd), syscall.SOL_SOCKET, unix.SO_REUSEPORT, 1) // every TCP socket takes it
}
