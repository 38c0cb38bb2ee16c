//go:build linux

// Package process runs programs with least privilege, so that they outlive the daemon and can be adopted again.
//
// Each program gets a user id without capabilities, a cgroup, a network namespace, and a root directory that
// holds the host's system directories and what its Spec lists, and nothing else. Its output goes to a file.
package process

import (
	"context"
	"errors"
	"fmt"
	"os"
	"strings"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/berth/berth/netns"
)

// Spec describes a program to run.
type Spec struct {
	// Args starts with the program's path, as the program itself sees it.
	Args []string
	// Env is the whole environment.
	Env []string
	// User is both the user id and the group id.
	User     int
	Hostname string
	Group    *Group
	Network  *netns.Namespace
	Mounts   []Mount
	// Devices maps paths under /dev to the numbers of character devices that the program may open.
	Devices map[string]uint64
	// Stdin is for secrets, which may not stand in Args or Env. It must fit a pipe's buffer.
	Stdin []byte
	// Log is the file that standard output and standard error are appended to.
	Log string
	// Files, if set, are standard input, output and error in place of Stdin and Log. They stay the caller's to close.
	Files *[3]*os.File
}

// Process is a program that was started or adopted. It is held by a pidfd, so a reused id is never signalled.
type Process struct {
	PID int

	pidfd *os.File
	done  chan struct{}
	err   error
}

// Start runs a program.
func Start(spec Spec) (*Process, error) {
	if spec.Files == nil {
		return startLogged(spec)
	}
	var pid int
	// A child inherits namespaces and limits from the thread that forks it, so that thread takes them on first.
	err := spec.Network.Do(func() error {
		attributes := &syscall.SysProcAttr{
			Setsid:     true,
			Credential: &syscall.Credential{Uid: uint32(spec.User), Gid: uint32(spec.User)},
		}
		release, err := spec.Group.admit(attributes)
		if err != nil {
			return err
		}
		defer release()
		if err := confineThread(spec); err != nil {
			return err
		}
		pid, err = syscall.ForkExec(spec.Args[0], spec.Args, &syscall.ProcAttr{
			Dir: "/", Env: spec.Env, Files: []uintptr{spec.Files[0].Fd(), spec.Files[1].Fd(), spec.Files[2].Fd()}, Sys: attributes,
		})
		return err
	})
	if err != nil {
		return nil, fmt.Errorf("start %s as user %d: %w", spec.Args[0], spec.User, err)
	}
	return watch(pid)
}

func startLogged(spec Spec) (*Process, error) {
	log, err := os.OpenFile(spec.Log, os.O_WRONLY|os.O_CREATE|os.O_APPEND, 0o600)
	if err != nil {
		return nil, fmt.Errorf("open the log: %w", err)
	}
	defer log.Close()
	stdin, feed, err := os.Pipe()
	if err != nil {
		return nil, fmt.Errorf("make a pipe: %w", err)
	}
	defer stdin.Close()
	_, err = feed.Write(spec.Stdin)
	if err := errors.Join(err, feed.Close()); err != nil {
		return nil, fmt.Errorf("write standard input: %w", err)
	}
	spec.Files = &[3]*os.File{stdin, log, log}
	return Start(spec)
}

// Adopt returns the process in the group that runs as user and whose arguments match, or nil if there is none.
func Adopt(group *Group, user int, match func(args []string) bool) (*Process, error) {
	pids, err := group.Processes()
	if err != nil {
		return nil, err
	}
	fits := func(pid int) bool {
		var stat unix.Stat_t
		cmdline, err := os.ReadFile(fmt.Sprintf("/proc/%d/cmdline", pid))
		return err == nil && len(cmdline) > 0 && unix.Stat(fmt.Sprintf("/proc/%d", pid), &stat) == nil && int(stat.Uid) == user &&
			match(strings.Split(strings.TrimSuffix(string(cmdline), "\x00"), "\x00"))
	}
	for _, pid := range pids {
		if !fits(pid) {
			continue
		}
		p, err := watch(pid)
		if errors.Is(err, unix.ESRCH) {
			continue
		}
		return p, err
	}
	return nil, nil
}

func watch(pid int) (*Process, error) {
	fd, err := unix.PidfdOpen(pid, unix.PIDFD_NONBLOCK)
	if err != nil {
		return nil, fmt.Errorf("watch process %d: %w", pid, err)
	}
	p := &Process{PID: pid, pidfd: os.NewFile(uintptr(fd), "pidfd"), done: make(chan struct{})}
	raw, err := p.pidfd.SyscallConn()
	if err != nil {
		return nil, fmt.Errorf("watch process %d: %w", pid, err)
	}
	go func() {
		defer close(p.done)
		defer p.pidfd.Close()
		_ = raw.Read(func(fd uintptr) bool {
			for {
				ready, err := unix.Poll([]unix.PollFd{{Fd: int32(fd), Events: unix.POLLIN}}, 0)
				if !errors.Is(err, unix.EINTR) {
					return ready > 0
				}
			}
		})
		p.err = reap(pid)
	}()
	return p, nil
}

// reap collects the exit status of a process that has ended. Only its parent learns one.
func reap(pid int) error {
	var status unix.WaitStatus
	switch reaped, _ := unix.Wait4(pid, &status, unix.WNOHANG, nil); {
	case reaped != pid:
		return errors.New("ended")
	case status.Signaled():
		return fmt.Errorf("ended by signal: %v", status.Signal())
	case status.ExitStatus() != 0:
		return fmt.Errorf("exit status %d", status.ExitStatus())
	}
	return nil
}

// Done is closed when the process has ended.
func (p *Process) Done() <-chan struct{} { return p.done }

// Alive reports whether the process still runs.
func (p *Process) Alive() bool {
	select {
	case <-p.done:
		return false
	default:
		return true
	}
}

// Wait returns nil once the process has ended with status 0, and otherwise says how it ended.
func (p *Process) Wait(ctx context.Context) error {
	select {
	case <-p.done:
		return p.err
	case <-ctx.Done():
		return context.Cause(ctx)
	}
}

// Signal does nothing to a process that has ended.
func (p *Process) Signal(signal unix.Signal) {
	if raw, err := p.pidfd.SyscallConn(); err == nil {
		_ = raw.Control(func(fd uintptr) { _ = unix.PidfdSendSignal(int(fd), signal, nil, 0) })
	}
}

// Stop asks the process to end, kills it after the grace period, and waits a while for it to be gone.
func (p *Process) Stop(ask unix.Signal, grace time.Duration) error {
	for _, step := range []struct {
		signal unix.Signal
		wait   time.Duration
	}{{ask, grace}, {unix.SIGKILL, killTimeout}} {
		p.Signal(step.signal)
		select {
		case <-p.done:
			return nil
		case <-time.After(step.wait):
		}
	}
	return fmt.Errorf("process %d is still there %s after it was killed", p.PID, killTimeout)
}
