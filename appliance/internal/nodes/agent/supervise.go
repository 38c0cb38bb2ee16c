//go:build linux

package agent

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"syscall"
	"time"

	"github.com/berth/berth/components/kube"
	"github.com/berth/berth/components/process"
	"github.com/berth/berth/internal/retry"
	"github.com/berth/berth/internal/sleep"
)

// steadyAfter is how long a program must run for its last end to be forgotten.
const steadyAfter = 15 * time.Second

// A program is one of the node's. It finds the runtime's other programs before the machine's own.
type program struct {
	path string
	args []string
	// env is added to the agent's own.
	env []string
	// tools are directories that it searches before all others.
	tools []string
}

func (p program) command(ctx context.Context) *exec.Cmd {
	cmd := exec.CommandContext(ctx, p.path, p.args...)
	search := append(slices.Clone(p.tools), runtimeDir+"/bin:/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin")
	cmd.Env = slices.Concat(os.Environ(), p.env, []string{"PATH=" + strings.Join(search, ":")})
	// These programs start with small heaps, which they would otherwise collect again and again as they grow.
	cmd.Env = append(cmd.Env, "GOGC=200")
	cmd.Cancel, cmd.WaitDelay = func() error { return cmd.Process.Signal(syscall.SIGTERM) }, 10*time.Second
	return cmd
}

// supervise keeps a program running until ctx ends.
func (a *agent) supervise(ctx context.Context, p program) {
	name := filepath.Base(p.path)
	log := filepath.Join(logDir, name+".log")
	delays := retry.Policy{First: time.Second, Max: 30 * time.Second}.Backoff()
	for {
		ended := make(chan error, 1)
		go func() { ended <- p.runLogged(ctx, log) }()
		var err error
		for tick := time.Tick(steadyAfter); err == nil; {
			select {
			case <-tick:
				delays.Reset()
				a.report.doing(name, "")
				if err := process.RotateLog(log); err != nil {
					a.log.Warn("a log was not rotated", "err", err)
				}
			case err = <-ended:
			}
		}
		if ctx.Err() != nil {
			return
		}
		a.report.failing(name, fmt.Errorf("%s ended (%w); its log ends: %s", name, err, process.LastLine(log)))
		sleep.For(ctx, delays.NextBackOff())
	}
}

// runLogged never returns nil, since none of these programs should end.
func (p program) runLogged(ctx context.Context, path string) error {
	log, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE|os.O_APPEND, 0o600)
	if err != nil {
		return err
	}
	defer log.Close()
	cmd := p.command(ctx)
	// The program ends with the thread that started it, so an agent that is killed leaves none behind.
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	cmd.Stdout, cmd.Stderr, cmd.SysProcAttr = log, log, &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL, Setpgid: true}
	return cmp.Or(cmd.Run(), errors.New("exit status 0"))
}

// maxOpenFiles is the most that Linux allows by default. With far more, programs that go through every possible descriptor stall.
const maxOpenFiles = 1 << 20

// raiseFileLimit sets the limit of open files that the node's programs inherit, and through containerd its pods.
// Without the right to raise the hard limit, it goes up to that.
func raiseFileLimit() error {
	// Unless the limit is set this way, Go hands its children the low one that the agent started with.
	if syscall.Setrlimit(syscall.RLIMIT_NOFILE, &syscall.Rlimit{Cur: maxOpenFiles, Max: maxOpenFiles}) == nil {
		return nil
	}
	var limit syscall.Rlimit
	if err := syscall.Getrlimit(syscall.RLIMIT_NOFILE, &limit); err != nil {
		return err
	}
	limit.Cur = limit.Max
	return syscall.Setrlimit(syscall.RLIMIT_NOFILE, &limit)
}

// cniResults is where containerd keeps the result of each pod's network set-up. It cannot be configured.
const cniResults = "/var/lib/cni/results"

// dropDamagedCNIResults removes the results that a power cut has left empty. containerd refuses to tear down a pod
// whose result it cannot read, so that pod would never start again. It does without a result that is missing.
func dropDamagedCNIResults() (errs error) {
	files, _ := filepath.Glob(cniResults + "/*") // the pattern is well formed
	for _, file := range files {
		if text, err := os.ReadFile(file); err == nil && !json.Valid(text) {
			errs = errors.Join(errs, os.Remove(file))
		}
	}
	return errs
}

func containerdAnswers(ctx context.Context) error {
	conn, err := new(net.Dialer).DialContext(ctx, "unix", filepath.Join(runDir, kube.WorkerSocket))
	if err != nil {
		return errNotYet
	}
	return conn.Close()
}
