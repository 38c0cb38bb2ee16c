package programs

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"runtime"
	"slices"
	"strings"
)

// NodeFile is a pinned download.
type NodeFile struct{ Name, SHA256, Path string }

// Nodes is where the programs come from that nodes download. An architecture is "x86_64" or "aarch64".
type Nodes struct {
	Kubernetes Kubernetes
	// Dir is the directory that the configuration names, if any. It has a directory for each architecture.
	Dir string
}

func nodePrograms() []string { return []string{"kubelet", "kube-proxy"} }

// Runtime returns the archive of containerd, runc, nft, iptables, the CNI plugins and the pause image. The number in its
// name is the version of its layout, which a new file does not change.
func (n Nodes) Runtime(arch string) (NodeFile, error) {
	return n.findOne(arch, "runtime-1.tar.zst", "install the package berth-guests, or run `make node-runtime ARCH="+arch+"` in Berth's source")
}

// Agent returns Berth's binary for an architecture, where the operator has provided one.
func (n Nodes) Agent(arch string) (NodeFile, error) {
	return n.findOne(arch, "berth", "build this version of Berth for that architecture and copy it there")
}

func (n Nodes) findOne(arch, name, wayOut string) (NodeFile, error) {
	if _, err := goArch(arch); err != nil {
		return NodeFile{}, err
	}
	files, err := pinFirst(n.dirs(arch), name)
	if errors.Is(err, ErrMissing) {
		return NodeFile{}, fmt.Errorf("%s for %s nodes is %w in %s: %s", name, arch, err, n.cached(arch), wayOut)
	} else if err != nil {
		return NodeFile{}, err
	}
	return files[0], nil
}

// Install returns kubelet and kube-proxy, in that order, and fetches them if they are missing. Where Kubernetes is one
// program, they are the same file. report may be nil.
func (n Nodes) Install(ctx context.Context, version, arch string, report Progress) ([]NodeFile, error) {
	goarch, err := goArch(arch)
	if err != nil {
		return nil, err
	}
	if wellFormed, _ := regexp.MatchString(`^[0-9][0-9A-Za-z.+-]*$`, version); !wellFormed {
		return nil, fmt.Errorf("%.40q is not a version of Kubernetes: write it like 1.34.3", version)
	}
	sub := filepath.Join(arch, version)
	find := func() ([]NodeFile, error) { return pinFirst(n.kubernetesDirs(version, goarch, sub), nodePrograms()...) }
	return findOrFetch(ctx, n.Kubernetes.Cache, find, func(scratch string, _ error) error {
		from, err := n.fetch(ctx, scratch, version, goarch, report)
		if err != nil {
			return fmt.Errorf("cannot get Kubernetes %s for %s nodes: check the version and the network, or put %s into %s (%w)",
				version, arch, strings.Join(nodePrograms(), " and "), n.cached(sub), err)
		}
		if err := publish(from, filepath.Join(scratch, "version"), n.cached(sub), nodePrograms()); err != nil {
			return fmt.Errorf("put Kubernetes %s for %s nodes into the cache: %w", version, arch, err)
		}
		return nil
	})
}

// fetch returns the directory under scratch that it has put the programs into.
func (n Nodes) fetch(ctx context.Context, scratch, version, goarch string, report Progress) (string, error) {
	if report == nil {
		report = func(string, int64, int64) {}
	}
	errConda := errors.New("it is used only for the host's architecture")
	if goarch == runtime.GOARCH {
		prefix := filepath.Join(scratch, "conda")
		errConda = conda(ctx, scratch, prefix, "Kubernetes "+version+" for nodes from conda-forge", report, "kubernetes-node=="+version)
		if errConda == nil {
			return filepath.Join(prefix, "bin"), nil
		}
	}
	if err := downloadRelease(ctx, n.Kubernetes.ReleaseURL, version, goarch, scratch, nodePrograms(), report); err != nil {
		return "", fmt.Errorf("release site: %w; conda-forge: %w", err, errConda)
	}
	return scratch, nil
}

func (n Nodes) cached(sub string) string {
	return filepath.Join(string(n.Kubernetes.Cache), "nodes", sub)
}

// dirs lists the places that may have the directory sub, the preferred one first.
func (n Nodes) dirs(sub string) []string {
	dirs := []string{filepath.Join(imageDir, "nodes", sub), n.cached(sub)}
	if n.Dir != "" {
		dirs = append([]string{filepath.Join(n.Dir, sub)}, dirs...)
	}
	return dirs
}

// kubernetesDirs adds the directory of the control planes' program to dirs, if that is all of Kubernetes and suits the
// nodes. It comes before the cache, which may still hold upstream's programs of the same version.
func (n Nodes) kubernetesDirs(version, goarch, sub string) []string {
	dirs := n.dirs(sub)
	if own, err := n.Kubernetes.Find(version); err == nil && goarch == runtime.GOARCH && checkPrograms(own, oneProgram) == nil {
		return slices.Insert(dirs, len(dirs)-1, own)
	}
	return dirs
}

// pinFirst returns the files of the first directory that has them all, or a bare ErrMissing.
func pinFirst(dirs []string, names ...string) ([]NodeFile, error) {
	for _, dir := range dirs {
		if files, err := pin(dir, names); !errors.Is(err, fs.ErrNotExist) {
			return files, err
		}
	}
	return nil, ErrMissing
}

// pin hashes only the files that have no stored checksum. One that has changed since its fetch is refused by the node.
func pin(dir string, names []string) (files []NodeFile, err error) {
	sums, err := storedSums(dir)
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, fmt.Errorf("read the checksums of the nodes' programs: %w", err)
	}
	for _, name := range names {
		stored := name
		if target, _ := os.Readlink(filepath.Join(dir, name)); target == oneProgram {
			stored = oneProgram
		}
		path := filepath.Join(dir, stored)
		if _, err = os.Stat(path); err == nil && sums[stored] == "" {
			sums[stored], err = SumOf(path)
		}
		if err != nil {
			return nil, fmt.Errorf("read the nodes' %s: %w", name, err)
		}
		files = append(files, NodeFile{Name: name, SHA256: sums[stored], Path: path})
	}
	return files, nil
}

func goArch(arch string) (string, error) {
	switch arch {
	case "x86_64":
		return "amd64", nil
	case "aarch64":
		return "arm64", nil
	}
	return "", fmt.Errorf("there are no nodes of the architecture %.40q: use x86_64 or aarch64", arch)
}
