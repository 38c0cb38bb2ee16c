//go:build linux

// Pause is the first process of every pod. It holds the pod's namespaces, and reaps orphans where the pod's containers
// share their process ids.
package main

import (
	"os"
	"os/signal"
	"syscall"
)

func main() {
	// Two channels, so that a burst of ended children cannot crowd out the request to stop.
	stop, ended := make(chan os.Signal, 1), make(chan os.Signal, 1)
	signal.Notify(stop, syscall.SIGTERM, syscall.SIGINT)
	signal.Notify(ended, syscall.SIGCHLD)
	for {
		// One signal may stand for many children.
		if pid, _ := syscall.Wait4(-1, nil, syscall.WNOHANG, nil); pid > 0 {
			continue
		}
		select {
		case <-stop:
			return
		case <-ended:
		}
	}
}
