//go:build linux

package rig

import (
	"bufio"
	"crypto/rand"
	_ "embed" // for machine.sh
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"syscall"

	"github.com/berth/berth/components/programs"
	"github.com/berth/berth/components/volume/device"
)

//go:embed machine.sh
var machineInit string

// A Machine is a test host with mounts, processes and cgroups of its own, so that a real kubelet can run on it.
// It has none of a node's programs.
type Machine struct {
	*Host
	// Dir has its var/lib and var/log.
	Dir string

	init *exec.Cmd
	// cgroups has a directory in each hierarchy, as MOUNT=DIRECTORY.
	cgroups []string
}

// enter puts a shell into the machine's cgroups. In version 2 only a leaf may hold processes.
func (m *Machine) enter(leaf string) (script string) {
	for _, pair := range m.cgroups {
		mount, dir, _ := strings.Cut(pair, "=")
		if mount == "/sys/fs/cgroup" {
			dir += leaf
		}
		script += fmt.Sprintf("mkdir -p %s && echo 0 >%[1]s/cgroup.procs && ", dir)
	}
	return script
}

// NewMachine turns a host into one. A failing test prints the ends of its logs.
func NewMachine(h *Host) *Machine {
	t := h.T
	m := &Machine{Host: h, Dir: t.TempDir()}
	m.makeCgroups()
	script := m.enter("") + `exec unshare --cgroup sh -c '` + m.enter("/init") + `exec sh "$@"' sh "$@"`
	m.init = h.Command("sh", append([]string{"-c", script, "sh", h.File(machineInit), m.Dir}, m.cgroups...)...)
	m.init.SysProcAttr, m.init.Stderr = &syscall.SysProcAttr{Cloneflags: syscall.CLONE_NEWNS | syscall.CLONE_NEWPID | syscall.CLONE_NEWUTS}, os.Stderr
	output, err := m.init.StdoutPipe()
	Check(t, err)
	h.Start(m.init)
	t.Cleanup(func() {
		m.Kill()
		for _, name := range []string{"agent.log", "var/log/berth-node/containerd.log", "var/log/berth-node/kube-proxy.log", "var/log/berth-node/kubelet.log", "var/log/berth-node/volumes.log"} {
			if text, _ := os.ReadFile(filepath.Join(m.Dir, name)); t.Failed() {
				t.Logf("the end of a machine's %s:\n%s", name, text[max(len(text)-2500, 0):])
			}
		}
	})
	if !bufio.NewScanner(output).Scan() {
		t.Fatal("the machine did not come up")
	}
	return m
}

// RuntimeSum returns the sha256 of the node runtime that an appliance would give the machine.
func (m *Machine) RuntimeSum() string {
	sum, err := programs.SumOf(filepath.Join(cacheDir(), "nodes", strings.TrimSpace(m.Output(m.Command("uname", "-m"))), "runtime-1.tar.zst"))
	Check(m.T, err)
	return sum
}

// Kill ends all the machine's processes with no warning. It can be repeated.
func (m *Machine) Kill() {
	if m.init.ProcessState != nil {
		return
	}
	// Loop devices belong to no namespace, so those of volumes in block mode would outlive the machine.
	sockets, err := filepath.Glob(fmt.Sprintf("/proc/%d/root/run/berth-node/*/*.control", m.init.Process.Pid))
	Check(m.T, err)
	_, _ = m.init.Process.Kill(), m.init.Wait() // all its processes end with it
	for _, socket := range sockets {
		loop, err := device.FindLoop(strings.TrimSuffix(filepath.Base(socket), ".control"))
		if err == nil {
			err = errors.Join(loop.Release(), loop.Close())
		}
		if err != nil && !errors.Is(err, device.ErrNoLoop) {
			m.T.Errorf("the machine leaves a loop device: %v", err)
		}
	}
}

func (m *Machine) makeCgroups() {
	mounts, err := os.ReadFile("/proc/self/mounts")
	Check(m.T, err)
	own, err := os.ReadFile("/proc/self/cgroup")
	Check(m.T, err)
	name := "berth-test-" + rand.Text()
	for line := range strings.Lines(string(mounts)) {
		fields := strings.Fields(line)
		if !strings.HasPrefix(fields[2], "cgroup") {
			continue
		}
		parent := fields[1]
		for line := range strings.Lines(string(own)) {
			member := strings.SplitN(strings.TrimSpace(line), ":", 3)
			if controller, _, _ := strings.Cut(member[1], ","); slices.Contains(strings.Split(fields[3], ","), controller) {
				parent = filepath.Join(parent, member[2])
			}
		}
		dir := filepath.Join(parent, name)
		Check(m.T, os.Mkdir(dir, 0o755))
		m.T.Cleanup(func() { Eventually(m.T, func() error { return removeCgroup(dir) }) })
		for _, file := range []string{"cpuset.cpus", "cpuset.mems"} {
			if value, err := os.ReadFile(filepath.Join(parent, file)); err == nil {
				Check(m.T, os.WriteFile(filepath.Join(dir, file), value, 0))
			}
		}
		m.cgroups = append(m.cgroups, fields[1]+"="+dir)
	}
}

func removeCgroup(root string) error {
	var dirs []string
	err := filepath.WalkDir(root, func(path string, entry fs.DirEntry, err error) error {
		if err == nil && entry.IsDir() {
			dirs = append(dirs, path)
		}
		return err
	})
	for _, dir := range slices.Backward(dirs) {
		err = os.Remove(dir)
	}
	return err
}

// Shell returns a command that runs on the machine, with Berth on its PATH.
func (m *Machine) Shell(script string) *exec.Cmd {
	enter := fmt.Sprintf(`%sexec nsenter --target %d --mount --pid --uts --cgroup sh -c "$0"`, m.enter("/init"), m.init.Process.Pid)
	return m.Command("sh", "-c", enter, fmt.Sprintf("PATH=%s:$PATH; %s", filepath.Dir(Binary()), script))
}

// An Agent is a `berth node` in the foreground.
type Agent struct {
	*Machine
	// Ended gets the result of its process.
	Ended chan error
}

// StartAgent runs a line that ends in a command of Berth's.
func (m *Machine) StartAgent(line string) Agent {
	log, err := os.OpenFile(filepath.Join(m.Dir, "agent.log"), os.O_WRONLY|os.O_CREATE|os.O_APPEND, 0o600)
	Check(m.T, err)
	defer log.Close()
	cmd, a := m.Shell(line+" & echo $! >/run/agent.pid; wait $!"), Agent{m, make(chan error, 1)}
	cmd.Stdout, cmd.Stderr = log, log
	m.Start(cmd)
	go func() { a.Ended <- cmd.Wait() }()
	return a
}

// Signal sends the agent a signal, such as KILL.
func (a Agent) Signal(name string) { a.Output(a.Shell("kill -" + name + " $(cat /run/agent.pid)")) }
