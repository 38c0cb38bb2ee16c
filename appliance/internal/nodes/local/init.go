//go:build linux

package local

import (
	"context"
	"encoding/json"
	"fmt"
	"log/slog"
	"os"
	"os/signal"
	"runtime"
	"runtime/debug"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/berth/berth/appliance/internal/nodes/agent"
)

const (
	initName  = "berth-local-node"
	agentPath = "/opt/berth/berth"
)

// RunInit returns unless this process was started as the first of a local node.
func RunInit(args []string) {
	if len(args) != 2 || args[0] != initName {
		return
	}
	// The cgroup namespace is this thread's, and its children's.
	runtime.LockOSThread()
	signals := make(chan os.Signal, 16)
	signal.Notify(signals, unix.SIGTERM, unix.SIGHUP)
	var l layout
	err := json.Unmarshal([]byte(args[1]), &l)
	if err == nil {
		err = l.enter()
	}
	if err == nil {
		debug.FreeOSMemory()
		err = supervise(signals)
	}
	if err != nil {
		slog.Error("the node cannot run", "err", err)
		os.Exit(1)
	}
	os.Exit(0)
}

// supervise keeps the agent running until SIGTERM, and starts it again on SIGHUP. It also reaps what the pods leave.
func supervise(signals chan os.Signal) error {
	ended := make(chan os.Signal, 1)
	signal.Notify(ended, unix.SIGCHLD)
	running, stopping := 0, false
	for start := time.After(0); running != 0 || !stopping; {
		select {
		case <-start:
			var err error
			running, err = syscall.ForkExec(agentPath, []string{"berth", "node", "run"}, &syscall.ProcAttr{
				Dir: "/", Env: []string{"PATH=/usr/sbin:/usr/bin:/sbin:/bin"}, Files: []uintptr{0, 1, 2},
			})
			if err != nil {
				return fmt.Errorf("start the agent: %w", err)
			}
		case received := <-signals:
			if stopping = stopping || received == unix.SIGTERM; running != 0 {
				_ = unix.Kill(running, unix.SIGTERM) // it may have ended
			}
		case <-ended:
			for pid := reap(); pid > 0; pid = reap() {
				if pid == running {
					running, start = 0, time.After(time.Second)
				}
			}
		}
	}
	// A loop device belongs to no namespace, and would outlive the node.
	agent.StopVolumes(context.Background())
	return nil
}

func reap() int {
	pid, _ := unix.Wait4(-1, nil, unix.WNOHANG, nil) // without children there is nothing to reap
	return pid
}
