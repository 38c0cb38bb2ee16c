//go:build linux

package process

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/berth/berth/internal/fsutil"
)

const (
	cgroupRoot  = "/sys/fs/cgroup"
	cpuPeriod   = 100_000 // microseconds
	killTimeout = 10 * time.Second
)

// Limits bound all processes of a group together.
type Limits struct {
	Memory    int64
	CPUs      float64
	Processes int
}

// Group is a cgroup: one directory under version 2, or one for each controller under version 1.
type Group struct {
	path    string
	unified bool
}

// RootGroup returns the host's top cgroup, after checking that it has the memory, cpu and pids controllers.
func RootGroup() (*Group, error) {
	available, err := os.ReadFile(filepath.Join(cgroupRoot, "cgroup.controllers"))
	root := &Group{unified: err == nil}
	for _, controller := range controllers() {
		listed := !root.unified || slices.Contains(strings.Fields(string(available)), controller)
		if !listed || unix.Access(root.file(controller, "cgroup.procs"), unix.W_OK) != nil {
			return nil, fmt.Errorf("%s has no writable %s controller: mount cgroups with cpu, memory and pids, or run the container privileged", cgroupRoot, controller)
		}
	}
	return root, nil
}

func controllers() []string { return []string{"memory", "cpu", "pids"} }

// Child names a group below g. It makes nothing.
func (g *Group) Child(name string) *Group {
	return &Group{path: filepath.Join(g.path, name), unified: g.unified}
}

func (g *Group) file(controller, name string) string {
	if g.unified {
		controller = ""
	}
	return filepath.Join(cgroupRoot, controller, g.path, name)
}

func (g *Group) write(controller, name, value string) error {
	if err := os.WriteFile(g.file(controller, name), []byte(value), 0o644); err != nil {
		return fmt.Errorf("configure the cgroup: %w", err)
	}
	return nil
}

// Limit makes the group if it is missing, and sets its limits.
func (g *Group) Limit(limits Limits) error {
	if err := g.create(); err != nil {
		return err
	}
	memory, quota, processes := fmt.Sprint(limits.Memory), fmt.Sprint(int(limits.CPUs*cpuPeriod)), fmt.Sprint(limits.Processes)
	// The kernel takes no quota that is less than the burst.
	g.allowBurst("0")
	defer g.allowBurst(quota)
	if !g.unified {
		return errors.Join(
			g.write("memory", "memory.limit_in_bytes", memory),
			g.write("cpu", "cpu.cfs_quota_us", quota),
			g.write("pids", "pids.max", processes))
	}
	return errors.Join(
		g.write("", "memory.max", memory),
		g.write("", "cpu.max", fmt.Sprint(quota, " ", cpuPeriod)),
		g.write("", "pids.max", processes))
}

// LimitMemory is Limit for the memory alone. Under version 1, a quota of processors would forbid a larger one below the group.
func (g *Group) LimitMemory(bytes int64) error {
	file := "memory.limit_in_bytes"
	if g.unified {
		file = "memory.max"
	}
	return errors.Join(g.create(), g.write("memory", file, fmt.Sprint(bytes)))
}

// joined returns the controllers whose groups a process is put into. Under version 1, that which counts processor time may be apart.
func (g *Group) joined() []string {
	if !g.unified && fsutil.Exists(filepath.Join(cgroupRoot, "cpuacct")) {
		return append(controllers(), "cpuacct")
	}
	return controllers()
}

func (g *Group) create() error {
	for _, controller := range g.joined() {
		if err := os.MkdirAll(g.file(controller, ""), 0o755); err != nil {
			return fmt.Errorf("make the cgroup: %w", err)
		}
	}
	if !g.unified {
		return nil
	}
	parent := &Group{unified: true}
	for name := range strings.SplitSeq(g.path, "/") {
		if err := parent.write("", "cgroup.subtree_control", "+memory +cpu +pids"); err != nil {
			return fmt.Errorf("%w (in a container, give Berth the host's cgroup namespace)", err)
		}
		parent = parent.Child(name)
	}
	return nil
}

// allowBurst lets the group save up unused time, so that a calm one is not stopped for most of a period by one garbage collection.
func (g *Group) allowBurst(microseconds string) {
	file := "cpu.cfs_burst_us"
	if g.unified {
		file = "cpu.max.burst"
	}
	_ = g.write("cpu", file, microseconds) // Linux has it from 5.14 on
}

// admit arranges that the calling thread's next child is born in the group, so that no crash leaves it outside.
func (g *Group) admit(attributes *syscall.SysProcAttr) (release func(), err error) {
	if g.unified {
		dir, err := os.Open(g.file("", ""))
		if err != nil {
			return nil, fmt.Errorf("open the cgroup: %w", err)
		}
		attributes.UseCgroupFD, attributes.CgroupFD = true, int(dir.Fd())
		return func() { dir.Close() }, nil
	}
	// Version 1 can move a single thread, and 0 means the caller.
	for _, controller := range g.joined() {
		if err := g.write(controller, "tasks", "0"); err != nil {
			return nil, err
		}
	}
	return func() {}, nil
}

// Processes lists the ids of the group's processes. A group that does not exist has none.
func (g *Group) Processes() ([]int, error) {
	list, err := os.ReadFile(g.file("pids", "cgroup.procs"))
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, fmt.Errorf("list the cgroup's processes: %w", err)
	}
	var pids []int
	for field := range strings.FieldsSeq(string(list)) {
		// Our own id shows while the thread of admit is ending.
		if pid, err := strconv.Atoi(field); err == nil && pid > 0 && pid != os.Getpid() {
			pids = append(pids, pid)
		}
	}
	return pids, nil
}

// Populated reports whether a process is in the group or below it. A group that cannot be read may have one.
func (g *Group) Populated() bool {
	pids, errPIDs := g.Processes()
	children, errChildren := g.Children()
	return len(pids) > 0 || errPIDs != nil || errChildren != nil ||
		slices.ContainsFunc(children, func(name string) bool { return g.Child(name).Populated() })
}

// Children names the groups directly below g.
func (g *Group) Children() ([]string, error) {
	entries, err := os.ReadDir(g.file("pids", ""))
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, fmt.Errorf("list cgroups: %w", err)
	}
	var names []string
	for _, entry := range entries {
		if entry.IsDir() {
			names = append(names, entry.Name())
		}
	}
	return names, nil
}

// Remove kills whatever is left in the group and below it, and removes them.
func (g *Group) Remove() error {
	children, err := g.Children()
	if err != nil {
		return err
	}
	for _, name := range children {
		if err := g.Child(name).Remove(); err != nil {
			return err
		}
	}
	deadline := time.Now().Add(killTimeout)
	for {
		pids, err := g.Processes()
		if err != nil {
			return err
		}
		for _, pid := range pids {
			_ = unix.Kill(pid, unix.SIGKILL) // it may have ended by itself
		}
		if err = g.removeDirectories(); err == nil || time.Now().After(deadline) {
			return err
		}
		time.Sleep(5 * time.Millisecond)
	}
}

// removeDirectories takes the pids controller last, because that is where Processes looks.
func (g *Group) removeDirectories() error {
	if err := g.removeElsewhere(); err != nil {
		return err
	}
	return removeTree(g.file("pids", ""))
}
