//go:build linux

package process

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"syscall"

	"github.com/moby/sys/mountinfo"
	"golang.org/x/sys/unix"

	"github.com/berth/berth/netns"
)

// A System is a program that stays root, and is the first process in namespaces of its own. It is not confined.
type System struct {
	Program string
	Args    []string
	Group   *Group
	Network *netns.Namespace
	Log     string
}

// InitGroup is the child of a system's group that has its processes, since under version 2 a group with children can have none.
const InitGroup = "init"

// StartSystem runs the program, which must call Group.Become.
func StartSystem(s System) (*Process, error) {
	log, err := os.OpenFile(s.Log, os.O_RDWR|os.O_CREATE|os.O_APPEND, 0o600)
	if err != nil {
		return nil, fmt.Errorf("open the log: %w", err)
	}
	defer log.Close()
	if err := s.Group.create(); err != nil {
		return nil, err
	}
	var pid int
	err = s.Network.Do(func() error {
		attributes := &syscall.SysProcAttr{Setsid: true, Cloneflags: unix.CLONE_NEWNS | unix.CLONE_NEWPID | unix.CLONE_NEWUTS | unix.CLONE_NEWIPC}
		release, err := s.Group.admit(attributes)
		if err != nil {
			return err
		}
		defer release()
		pid, err = syscall.ForkExec(s.Program, s.Args, &syscall.ProcAttr{Dir: "/", Files: []uintptr{log.Fd(), log.Fd(), log.Fd()}, Sys: attributes})
		return err
	})
	if err != nil {
		return nil, fmt.Errorf("start %s: %w", s.Args[0], err)
	}
	return watch(pid)
}

// Path returns the name by which Child finds the group from the root.
func (g *Group) Path() string { return g.path }

// hierarchies returns where the host has mounted cgroups.
func hierarchies() (mounts []string, err error) {
	found, err := mountinfo.GetMounts(mountinfo.FSTypeFilter("cgroup", "cgroup2"))
	if err != nil {
		return nil, fmt.Errorf("list the cgroup hierarchies: %w", err)
	}
	for _, m := range found {
		if m.Mountpoint == cgroupRoot || filepath.Dir(m.Mountpoint) == cgroupRoot {
			mounts = append(mounts, m.Mountpoint)
		}
	}
	return mounts, nil
}

// Become makes the group the root of the calling thread's cgroup namespace, in every hierarchy. It returns the mounts that show it so.
func (g *Group) Become() (mounts []Mount, err error) {
	tops, err := hierarchies()
	if err != nil {
		return nil, err
	}
	for _, top := range tops {
		if err := enter(top, g.path); err != nil {
			return nil, err
		}
		mounts = append(mounts, Mount{Source: filepath.Join(top, g.path), Target: top, Writable: true})
	}
	if err := unix.Unshare(unix.CLONE_NEWCGROUP); err != nil {
		return nil, fmt.Errorf("make a cgroup namespace: %w", err)
	}
	for _, top := range tops {
		if err := enter(top, filepath.Join(g.path, InitGroup)); err != nil {
			return nil, err
		}
	}
	if g.unified {
		g.delegateAll()
	}
	return mounts, nil
}

func enter(dir, path string) error {
	for name := range strings.SplitSeq(path, "/") {
		parent := dir
		dir = filepath.Join(dir, name)
		if err := os.MkdirAll(dir, 0o755); err != nil {
			return fmt.Errorf("make a cgroup: %w", err)
		}
		// Under version 1, a new cpuset has no processor and takes no process.
		for _, file := range []string{"cpuset.cpus", "cpuset.mems"} {
			if value, missing := os.ReadFile(filepath.Join(parent, file)); missing == nil {
				_ = os.WriteFile(filepath.Join(dir, file), value, 0) // if it matters, entering fails
			}
		}
	}
	if err := os.WriteFile(filepath.Join(dir, "cgroup.procs"), []byte("0"), 0); err != nil {
		return fmt.Errorf("enter a cgroup: %w", err)
	}
	return nil
}

// delegateAll hands every controller down to the group's children. A kubelet names any that it needs and lacks.
func (g *Group) delegateAll() {
	at := &Group{unified: true}
	for _, name := range append(strings.Split(g.path, "/"), "") {
		available, _ := os.ReadFile(at.file("", "cgroup.controllers"))
		for controller := range strings.FieldsSeq(string(available)) {
			_ = at.write("", "cgroup.subtree_control", "+"+controller)
		}
		at = at.Child(name)
	}
}

// removeElsewhere removes the group from every hierarchy of version 1 but that of the pids controller.
func (g *Group) removeElsewhere() (errs error) {
	if g.unified {
		return nil
	}
	tops, err := os.ReadDir(cgroupRoot)
	for _, top := range tops {
		if top.IsDir() && top.Name() != "pids" {
			errs = errors.Join(errs, removeTree(filepath.Join(cgroupRoot, top.Name(), g.path)))
		}
	}
	return errors.Join(err, errs)
}

func removeTree(dir string) error {
	entries, _ := os.ReadDir(dir) // most groups are not in this hierarchy
	for _, entry := range entries {
		if entry.IsDir() {
			if err := removeTree(filepath.Join(dir, entry.Name())); err != nil {
				return err
			}
		}
	}
	if err := os.Remove(dir); err != nil && !errors.Is(err, os.ErrNotExist) {
		return fmt.Errorf("remove the cgroup: %w", err)
	}
	return nil
}
