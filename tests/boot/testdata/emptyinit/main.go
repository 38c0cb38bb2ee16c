// Emptyinit prints how long the kernel took to reach it. It is the boot benchmark's baseline.
package main

import (
	"fmt"
	"time"

	"golang.org/x/sys/unix"
)

func main() {
	var now unix.Timespec
	_ = unix.ClockGettime(unix.CLOCK_BOOTTIME, &now)
	fmt.Printf("empty init uptime=%v\n", time.Duration(now.Nano()))
	time.Sleep(time.Hour)
}
