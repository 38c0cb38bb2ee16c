//go:build linux

// Package local runs nodes on the appliance itself. Each is a node agent in namespaces and cgroups of its own, behind the fence, and
// joins its cluster over the link like any other machine. It runs as root, so nothing here keeps that cluster's admin from the host.
package local

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/berth/berth/appliance/config"
	"github.com/berth/berth/appliance/internal/controlplane/capacity"
	"github.com/berth/berth/appliance/internal/nodes/agent"
	"github.com/berth/berth/appliance/internal/nodes/downloads"
	"github.com/berth/berth/components/process"
	"github.com/berth/berth/components/programs"
	"github.com/berth/berth/netns"
)

// Name returns that of a cluster's local node. The label is the one that a restore keeps.
func Name(label string, number int) string { return fmt.Sprintf("%s-local%d", label, number) }

// Host runs the local nodes of all clusters. It is safe for concurrent use.
type Host struct {
	// Dir has the nodes' files, and the layers and runtimes that they share.
	Dir string
	// Group gets a child for each instance.
	Group    *process.Group
	Fabric   *netns.Fabric
	Queue    *capacity.Queue
	Programs func() programs.Nodes
	Config   func() *config.Config

	// files is locked while a node's files are made, and during a sweep.
	files sync.Mutex
}

func (h *Host) machineDir(name string) string { return filepath.Join(h.Dir, "machines", name) }

func (h *Host) layersDir() string { return filepath.Join(h.Dir, "layers") }

// Open returns the nodes of an instance that serves, which has the index-th subnet. changed must not block.
func (h *Host) Open(instance string, subnet int, log *slog.Logger, changed func()) *Nodes {
	return &Nodes{host: h, group: h.Group.Child(instance), subnet: subnet, log: log, changed: changed, machines: map[int]*machine{}}
}

// Kill ends an instance's nodes that a previous daemon has left.
func (h *Host) Kill(instance string) error { return h.Group.Child(instance).Remove() }

// Usage returns what an instance's nodes and their pods take.
func (h *Host) Usage(instance string) process.Usage { return h.Group.Child(instance).Usage() }

// prepare readies the host for one more node.
func (h *Host) prepare() error {
	var system unix.Sysinfo_t
	if err := unix.Sysinfo(&system); err != nil {
		return fmt.Errorf("read the host's memory: %w", err)
	}
	// Each kubelet takes all of the host's memory for its own, so this is what keeps pods from the daemon's and PostgreSQL's.
	if err := h.Group.LimitMemory(int64(system.Totalram) * int64(system.Unit) / 4 * 3); err != nil {
		return err
	}
	// All nodes are one user, and the usual 128 would do for about ten.
	const setting, instances = "/proc/sys/fs/inotify/max_user_instances", 8192
	text, err := os.ReadFile(setting)
	if now, _ := strconv.Atoi(strings.TrimSpace(string(text))); err == nil && now < instances {
		err = os.WriteFile(setting, []byte(strconv.Itoa(instances)), 0)
	}
	if err != nil {
		return fmt.Errorf("raise the limit of inotify instances: %w", err)
	}
	return nil
}

// mountPrograms returns the mounts that give a node its programs with no copy of its own.
func (h *Host) mountPrograms(ctx context.Context, node Node) ([]process.Mount, error) {
	source := h.Programs()
	archive, err := source.Runtime(downloads.Arch())
	if err != nil {
		return nil, err
	}
	kubernetes, err := source.Install(ctx, node.Version, downloads.Arch(), nil)
	if err != nil {
		return nil, err
	}
	runtime, err := h.unpackRuntime(node.Place.Node, archive)
	if err != nil {
		return nil, fmt.Errorf("unpack the node runtime: %w", err)
	}
	mounts := []process.Mount{{Source: runtime, Target: agent.LocalRuntimeDir}}
	for _, file := range kubernetes {
		mounts = append(mounts, process.Mount{Source: file.Path, Target: filepath.Join(agent.LocalKubernetesDir(node.Version), file.Name)})
	}
	return mounts, nil
}

// unpackRuntime does so once for all nodes. The link in the node's directory keeps a sweep from the result.
func (h *Host) unpackRuntime(name string, archive programs.NodeFile) (string, error) {
	h.files.Lock()
	defer h.files.Unlock()
	dir, link := filepath.Join(h.Dir, "runtimes", archive.SHA256), filepath.Join(h.machineDir(name), "runtime")
	if err := errors.Join(os.MkdirAll(h.machineDir(name), 0o700), os.RemoveAll(link), os.Symlink(archive.SHA256, link)); err != nil {
		return "", err
	}
	if _, missing := os.Stat(dir); missing == nil {
		return dir, nil
	}
	partial := dir + ".partial"
	if err := errors.Join(os.RemoveAll(partial), os.MkdirAll(partial, 0o755)); err != nil {
		return "", err
	}
	if err := agent.Unpack(archive.Path, partial); err != nil {
		return "", err
	}
	return dir, os.Rename(partial, dir)
}
