//go:build linux

package agent

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net/netip"
	"os"
	"os/exec"
	"strconv"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/berth/berth/appliance/internal/nodes/wire"
	"github.com/berth/berth/components/kube"
	"github.com/berth/berth/components/podnet"
	"github.com/berth/berth/internal/fsutil"
	"github.com/berth/berth/internal/sleep"
)

const (
	unitName = "berth-node.service"
	unitFile = "/etc/systemd/system/" + unitName
	// installedAgent is a copy, so that the node outlives the download that it was joined with.
	installedAgent = programsDir + "/berth"

	unit = `[Unit]
Description=Berth node
Wants=network-online.target
After=network-online.target
ConditionPathExists=` + identityFile + `

[Service]
# SELinux lets systemd run no program under /var/lib. It runs env as an unconfined service, which may.
ExecStart=/usr/bin/env ` + installedAgent + ` node run
Restart=on-failure
RestartSec=2
# Pods outlive the agent.
KillMode=process
Delegate=yes
TasksMax=infinity

[Install]
WantedBy=multi-user.target
`
)

// HasSystemd reports whether Install can work.
func HasSystemd() bool { return fsutil.Exists("/run/systemd/system") }

func systemctl(ctx context.Context, args ...string) error {
	if output, err := exec.CommandContext(ctx, "systemctl", args...).CombinedOutput(); err != nil {
		return fmt.Errorf("systemctl %s: %w: %.300s", args[0], err, output)
	}
	return nil
}

// Install has systemd run the node of a machine that has joined, now and at each boot.
func Install(ctx context.Context) error {
	binary, err := os.ReadFile("/proc/self/exe")
	if err == nil {
		err = errors.Join(writeFile(installedAgent, binary), os.Chmod(installedAgent, 0o755), os.WriteFile(unitFile, []byte(unit), 0o644))
	}
	if err == nil {
		err = errors.Join(systemctl(ctx, "daemon-reload"), systemctl(ctx, "enable", "--now", unitName))
	}
	if err != nil {
		return fmt.Errorf("install %s: %w; the machine has joined, and `berth node run` runs it without a service", unitName, err)
	}
	return nil
}

// Leave stops the node and its pods, and forgets the cluster. It keeps the volumes and the images.
func Leave(ctx context.Context, log *slog.Logger) error {
	if _, missing := os.Stat(unitFile); missing == nil && HasSystemd() {
		if err := cmp.Or(systemctl(ctx, "disable", "--now", unitName), os.Remove(unitFile)); err != nil {
			return err
		}
	}
	unlock, err := takeMachine()
	if errors.Is(err, errRunning) {
		unlock, err = stopForeground(ctx)
	}
	if err != nil {
		return err
	}
	defer unlock()
	return leave(ctx, log)
}

// stopForeground ends the agent that holds the machine, and takes that.
func stopForeground(ctx context.Context) (unlock func(), err error) {
	text, _ := os.ReadFile(pidFile) // the agent of an earlier release writes none
	pid, _ := strconv.Atoi(string(text))
	if pid <= 0 || unix.Kill(pid, unix.SIGTERM) != nil {
		return nil, errors.New("this machine's node runs in the foreground: stop it there with Ctrl-C, and run this again")
	}
	ctx, cancel := context.WithTimeout(ctx, time.Minute)
	defer cancel()
	for sleep.For(ctx, 100*time.Millisecond) {
		if unlock, err = takeMachine(); !errors.Is(err, errRunning) {
			return unlock, err
		}
	}
	return nil, fmt.Errorf("the node's agent, process %d, has not stopped: end it, and run this again", pid)
}

// leave needs the machine, with no agent at work on it.
func leave(ctx context.Context, log *slog.Logger) error {
	// A process that waits for its volume cannot be killed.
	StopVolumes(ctx)
	if err := stopPods(ctx); err != nil {
		log.Warn("some pods may run until the machine reboots", "err", err)
	}
	worker := kube.Worker{Run: runDir}
	return errors.Join(podnet.Remove(podNetwork(netip.Prefix{})), os.RemoveAll(identityFile),
		os.RemoveAll(worker.Path(kube.WorkerCNIDir)), os.RemoveAll(worker.Path(kube.WorkerClientFile)), os.RemoveAll(worker.Path(kube.WorkerServerFile)))
}

// stopPods runs containerd once more, without the kubelet that would start them again.
func stopPods(ctx context.Context) error {
	worker := kube.Worker{Run: runDir, Data: wire.DataDir}
	if _, err := os.Stat(worker.Path("containerd")); err != nil {
		return nil // none has run since the boot
	}
	ctx, cancel := context.WithTimeout(ctx, 2*time.Minute)
	ended := make(chan error, 1)
	go func() {
		defer cancel()
		ended <- program{path: containerd, args: worker.ContainerdArgs()}.runLogged(ctx, logDir+"/containerd.log")
	}()
	defer func() {
		cancel()
		<-ended
	}()
	for ctx.Err() == nil && containerdAnswers(ctx) != nil {
		sleep.For(ctx, 100*time.Millisecond)
	}
	tasks, err := ctr(ctx, nil, "tasks", "list", "--quiet")
	if ids := strings.Fields(tasks); len(ids) > 0 {
		_, err = ctr(ctx, nil, append([]string{"tasks", "delete", "--force"}, ids...)...)
	}
	return err
}
