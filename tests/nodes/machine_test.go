//go:build linux

package nodes

import (
	"bufio"
	"crypto/rand"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"syscall"

	"github.com/berth/berth/tests/internal/rig"
)

// A machine is a test host with mounts, processes and cgroups of its own, so that a real kubelet can run on it.
// It has none of a node's programs.
type machine struct {
	*rig.Host
	dir  string
	init *exec.Cmd
	// cgroups has a directory in each hierarchy, as MOUNT=DIRECTORY.
	cgroups []string
}

// enter puts a shell into the machine's cgroups. In version 2 only a leaf may hold processes.
func (m *machine) enter(leaf string) (script string) {
	for _, pair := range m.cgroups {
		mount, dir, _ := strings.Cut(pair, "=")
		if mount == "/sys/fs/cgroup" {
			dir += leaf
		}
		script += fmt.Sprintf("mkdir -p %s && echo 0 >%[1]s/cgroup.procs && ", dir)
	}
	return script
}

func newMachine(h *rig.Host) *machine {
	t := h.T
	m := &machine{Host: h, dir: t.TempDir()}
	m.makeCgroups()
	script := m.enter("") + `exec unshare --cgroup sh -c '` + m.enter("/init") + `exec sh testdata/machine.sh "$@"' sh "$@"`
	m.init = h.Command("sh", append([]string{"-c", script, "sh", m.dir}, m.cgroups...)...)
	m.init.SysProcAttr, m.init.Stderr = &syscall.SysProcAttr{Cloneflags: syscall.CLONE_NEWNS | syscall.CLONE_NEWPID | syscall.CLONE_NEWUTS}, os.Stderr
	output, err := m.init.StdoutPipe()
	rig.Check(t, err)
	h.Start(m.init)
	t.Cleanup(func() {
		_, _ = m.init.Process.Kill(), m.init.Wait() // all its processes end with it
		for _, name := range []string{"agent.log", "var/log/berth-node/containerd.log", "var/log/berth-node/kube-proxy.log", "var/log/berth-node/kubelet.log"} {
			if text, _ := os.ReadFile(filepath.Join(m.dir, name)); t.Failed() {
				t.Logf("the end of a machine's %s:\n%s", name, text[max(len(text)-2500, 0):])
			}
		}
	})
	if !bufio.NewScanner(output).Scan() {
		t.Fatal("the machine did not come up")
	}
	return m
}

func (m *machine) makeCgroups() {
	mounts, err := os.ReadFile("/proc/self/mounts")
	rig.Check(m.T, err)
	own, err := os.ReadFile("/proc/self/cgroup")
	rig.Check(m.T, err)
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
		rig.Check(m.T, os.Mkdir(dir, 0o755))
		m.T.Cleanup(func() { rig.Eventually(m.T, func() error { return removeCgroup(dir) }) })
		for _, file := range []string{"cpuset.cpus", "cpuset.mems"} {
			if value, err := os.ReadFile(filepath.Join(parent, file)); err == nil {
				rig.Check(m.T, os.WriteFile(filepath.Join(dir, file), value, 0))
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

// shell returns a command that runs on the machine, with Berth on its PATH.
func (m *machine) shell(script string) *exec.Cmd {
	enter := fmt.Sprintf(`%sexec nsenter --target %d --mount --pid --uts --cgroup sh -c "$0"`, m.enter("/init"), m.init.Process.Pid)
	return m.Command("sh", "-c", enter, fmt.Sprintf("PATH=%s:$PATH; %s", filepath.Dir(rig.Binary()), script))
}

// An agent is a `berth node` in the foreground.
type agent struct {
	*machine
	ended chan error
}

// start runs a line that ends in a command of Berth's.
func (m *machine) start(line string) agent {
	log, err := os.OpenFile(filepath.Join(m.dir, "agent.log"), os.O_WRONLY|os.O_CREATE|os.O_APPEND, 0o600)
	rig.Check(m.T, err)
	defer log.Close()
	cmd, a := m.shell(line+" & echo $! >/run/agent.pid; wait $!"), agent{m, make(chan error, 1)}
	cmd.Stdout, cmd.Stderr = log, log
	m.Start(cmd)
	go func() { a.ended <- cmd.Wait() }()
	return a
}

func (a agent) signal(name string) { a.Output(a.shell("kill -" + name + " $(cat /run/agent.pid)")) }
