//go:build linux

// Package reaper collects every child of the process, and hands each exit code to whoever started that child.
//
// A process has one Reaper, and starts all its children through it: os/exec would lose the race for their status.
package reaper

import (
	"errors"
	"fmt"
	"io"
	"os"
	"os/signal"
	"runtime"
	"strings"
	"sync"
	"syscall"
)

// A Reaper is the only caller of wait. Its methods may be called from any goroutine.
type Reaper struct {
	ended chan os.Signal

	// mu is held from a fork until the child is listed, and while reaping. So no child is taken for an orphan,
	// and no signal goes to an id that was used again.
	mu       sync.Mutex
	children map[int]*Child
}

// Command describes a child. It leads a session of its own.
type Command struct {
	// Args starts with the program's path.
	Args, Env []string
	// Files are its standard input, output and error. Nil is /dev/null.
	Files [3]*os.File
	// Terminal makes standard input its controlling terminal.
	Terminal bool
}

// Child is a process that a Reaper started.
type Child struct {
	PID    int
	reaper *Reaper
	done   chan struct{}
	status syscall.WaitStatus
}

// New starts to reap.
func New() *Reaper {
	r := &Reaper{ended: make(chan os.Signal, 1), children: map[int]*Child{}}
	signal.Notify(r.ended, syscall.SIGCHLD)
	go func() {
		for open := true; open; _, open = <-r.ended {
			_ = r.reap() // it fails only if there is no child
		}
	}()
	return r
}

// Close stops reaping.
func (r *Reaper) Close() {
	signal.Stop(r.ended)
	close(r.ended)
}

// Childless reports whether the process has no child left, of its own or adopted.
func (r *Reaper) Childless() bool { return errors.Is(r.reap(), syscall.ECHILD) }

func (r *Reaper) reap() error {
	r.mu.Lock()
	defer r.mu.Unlock()
	for {
		var status syscall.WaitStatus
		pid, err := syscall.Wait4(-1, &status, syscall.WNOHANG, nil)
		if pid <= 0 {
			return err
		}
		if child := r.children[pid]; child != nil {
			delete(r.children, pid)
			child.status = status
			close(child.done)
		}
	}
}

// Start starts a child. The caller still owns the files.
func (r *Reaper) Start(command Command) (*Child, error) {
	null, err := os.OpenFile(os.DevNull, os.O_RDWR, 0)
	if err != nil {
		return nil, err
	}
	defer null.Close()
	attributes := &syscall.ProcAttr{Env: command.Env, Sys: &syscall.SysProcAttr{Setsid: true, Setctty: command.Terminal}}
	for _, file := range command.Files {
		if file == nil {
			file = null
		}
		attributes.Files = append(attributes.Files, file.Fd())
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	pid, err := syscall.ForkExec(command.Args[0], command.Args, attributes)
	runtime.KeepAlive(command.Files)
	if err != nil {
		return nil, fmt.Errorf("start %s: %w", command.Args[0], err)
	}
	r.children[pid] = &Child{PID: pid, reaper: r, done: make(chan struct{})}
	return r.children[pid], nil
}

// ExitError is a program's failure.
type ExitError struct {
	Program string
	Code    int
	Output  string
}

func (e *ExitError) Error() string {
	return fmt.Sprintf("%s ended with code %d: %.300s", e.Program, e.Code, strings.Join(strings.Fields(e.Output), " "))
}

// Run runs a program and returns its output. A code other than zero gives an *ExitError.
func (r *Reaper) Run(args ...string) (string, error) {
	reader, writer, err := os.Pipe()
	if err != nil {
		return "", err
	}
	defer reader.Close()
	child, err := r.Start(Command{Args: args, Files: [3]*os.File{nil, writer, writer}})
	writer.Close()
	if err != nil {
		return "", err
	}
	output, err := io.ReadAll(reader)
	if code := child.Wait(); code != 0 {
		return string(output), &ExitError{Program: args[0], Code: code, Output: string(output)}
	}
	return string(output), err
}

// Done is closed when the child has ended.
func (c *Child) Done() <-chan struct{} { return c.done }

// Wait returns the child's exit code. As in a shell, that is 128 and the signal's number if a signal ended it.
func (c *Child) Wait() int {
	<-c.done
	if c.status.Signaled() {
		return 128 + int(c.status.Signal())
	}
	return c.status.ExitStatus()
}

// Signal signals the child, unless it has ended.
func (c *Child) Signal(number syscall.Signal) {
	c.reaper.mu.Lock()
	defer c.reaper.mu.Unlock()
	if c.reaper.children[c.PID] == c {
		_ = syscall.Kill(c.PID, number) // a child that is not reaped yet always takes it
	}
}
