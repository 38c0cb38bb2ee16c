package tcpmss

import "syscall"

func limitSegments(fd uintptr) {
	_ = syscall.SetsockoptInt(int(fd), syscall.IPPROTO_TCP, syscall.TCP_MAXSEG, Segment) // every TCP socket takes it
}
