package userdata

import (
	"fmt"
	"os"
	"syscall"
)

// limitMemory has the kernel refuse what is past a further amount. One large value could otherwise be filled for as
// long as a busy machine keeps the renderer's own check waiting.
func limitMemory(further uint64) error {
	text, err := os.ReadFile("/proc/self/statm")
	if err != nil {
		return err
	}
	var skipped, dataPages uint64
	if _, err := fmt.Sscan(string(text), &skipped, &skipped, &skipped, &skipped, &skipped, &dataPages); err != nil {
		return err
	}
	var limit syscall.Rlimit
	if err := syscall.Getrlimit(syscall.RLIMIT_DATA, &limit); err != nil {
		return err
	}
	limit.Cur = min(limit.Cur, dataPages*uint64(os.Getpagesize())+further)
	return syscall.Setrlimit(syscall.RLIMIT_DATA, &limit)
}
