//go:build linux

package local

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"

	"github.com/gofrs/flock"
)

// Owners are the clusters that may have local nodes.
type Owners struct {
	// Instances may have nodes that run, and Labels nodes' files.
	Instances, Labels map[string]bool
}

// Sweep removes the nodes of clusters that are gone, and then the runtimes and layers that no node has.
func (h *Host) Sweep(read func() (Owners, error)) error {
	// What is listed before the owners are read cannot belong to a newer cluster.
	instances, err := h.Group.Children()
	machines := entries(filepath.Join(h.Dir, "machines"))
	if err != nil || len(instances)+len(machines) == 0 {
		return err
	}
	owners, err := read()
	if err != nil {
		return err
	}
	for _, instance := range instances {
		if !owners.Instances[instance] {
			if err := h.Kill(instance); err != nil {
				return err
			}
		}
	}
	for _, dir := range machines {
		name := filepath.Base(dir)
		if label, _, _ := strings.Cut(name, "-"); !owners.Labels[label] {
			err = errors.Join(err, os.RemoveAll(filepath.Join(h.layersDir(), "nodes", name)), os.RemoveAll(dir))
		}
	}
	if err = errors.Join(err, h.sweepRuntimes(), h.sweepLayers()); err != nil {
		return fmt.Errorf("remove the files of local nodes: %w", err)
	}
	return nil
}

func (h *Host) sweepRuntimes() error {
	h.files.Lock()
	defer h.files.Unlock()
	var links []string
	for _, machine := range entries(filepath.Join(h.Dir, "machines")) {
		links = append(links, filepath.Join(machine, "runtime"))
	}
	return removeUnlinked(filepath.Join(h.Dir, "runtimes"), links)
}

// sweepLayers takes the lock that each node's containerd holds while it links a layer.
func (h *Host) sweepLayers() error {
	shared := filepath.Join(h.layersDir(), "shared")
	if len(entries(shared)) == 0 {
		return nil
	}
	lock := flock.New(shared + ".lock")
	if err := lock.Lock(); err != nil {
		return err
	}
	defer lock.Close()
	var links []string
	for _, node := range entries(filepath.Join(h.layersDir(), "nodes")) {
		for _, snapshot := range entries(filepath.Join(node, "snapshots")) {
			links = append(links, filepath.Join(snapshot, "fs"))
		}
	}
	return removeUnlinked(shared, links)
}

// removeUnlinked removes each entry of a directory whose name is not the end of a link's target.
func removeUnlinked(dir string, links []string) (errs error) {
	used := map[string]bool{}
	for _, link := range links {
		target, _ := os.Readlink(link) // what is no link uses nothing
		used[filepath.Base(target)] = true
	}
	for _, entry := range entries(dir) {
		if used[filepath.Base(entry)] {
			continue
		}
		// A part of it must not pass for the whole after a crash.
		gone := filepath.Join(dir, "removed")
		if entry != gone {
			errs = errors.Join(errs, os.RemoveAll(gone), os.Rename(entry, gone))
		}
		errs = errors.Join(errs, os.RemoveAll(gone))
	}
	return errs
}

// entries returns the paths in a directory, which need not exist.
func entries(dir string) (paths []string) {
	found, _ := os.ReadDir(dir)
	for _, entry := range found {
		paths = append(paths, filepath.Join(dir, entry.Name()))
	}
	return paths
}
