//go:build linux

// Package downloads serves the programs that nodes run, each under its own sha256 alone.
package downloads

import (
	"context"
	"errors"
	"fmt"
	"io"
	"maps"
	"net/http"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/appliance/config"
	"github.com/berth/berth/appliance/internal/nodes/wire"
	"github.com/berth/berth/components/programs"
)

const (
	// ownBinary stays the running one when an update has replaced the file.
	ownBinary = "/proc/self/exe"
	// stallTimeout ends a download whose client reads nothing.
	stallTimeout = time.Minute
)

// Arch returns this machine's architecture as nodes name it.
func Arch() string {
	return strings.NewReplacer("amd64", "x86_64", "arm64", "aarch64").Replace(runtime.GOARCH)
}

// Downloads knows the files that were pinned. It is safe for concurrent use.
type Downloads struct {
	source func() (programs.Nodes, config.Downloads)
	ownSum func() (string, error)
	// recall pins the agent for a guest that was promised it before this daemon started.
	recall func()
	// scratch is the directory for compressed copies.
	scratch string
	// sending counts the downloads that are under way.
	sending atomic.Int64

	mu    sync.Mutex
	files map[wire.Program]pinned
}

// A pinned file stays open, so that it outlasts being replaced, and so that a download costs no descriptor.
type pinned struct {
	*os.File
	as     os.FileInfo
	packed *packedCopy
}

// intact is false if there is no file, or it was written to since it was pinned.
func (p pinned) intact() bool {
	now, err := p.Stat()
	return err == nil && now.ModTime().Equal(p.as.ModTime())
}

// New returns downloads from the source that is configured at each moment. It keeps their compressed copies in scratch,
// as files without names.
func New(scratch string, source func() (programs.Nodes, config.Downloads)) *Downloads {
	d := &Downloads{source: source, scratch: scratch, files: map[wire.Program]pinned{}}
	d.recall = sync.OnceFunc(func() { _, _ = d.Agent() })
	d.ownSum = sync.OnceValues(func() (string, error) { return programs.SumOf(ownBinary) })
	return d
}

// Check refuses a configured agent whose files are missing or are not the pinned ones.
func Check(source programs.Nodes, cfg config.Downloads) error {
	if cfg.Dir == "" {
		return nil
	}
	for arch, want := range cfg.Agent {
		if file, err := source.Agent(arch); err != nil {
			return fmt.Errorf("nodes.downloads.agent: %w", err)
		} else if file.SHA256 != want {
			return fmt.Errorf("nodes.downloads.agent: %s has sha256 %s, not %s: correct the file or the sum", file.Path, file.SHA256, want)
		}
	}
	return nil
}

// Agent returns the pins of the Berth that guests run. An architecture for which there is none has no pin.
func (d *Downloads) Agent() (api.Download, error) {
	source, cfg := d.source()
	sums := map[string]string{}
	for _, arch := range []string{"x86_64", "aarch64"} {
		var file programs.NodeFile
		var err error
		if arch == Arch() && cfg.Agent == nil {
			file.Name, file.Path = "berth", ownBinary
			file.SHA256, err = d.ownSum()
		} else {
			file, err = source.Agent(arch)
		}
		if err == nil {
			sums[arch] = file.SHA256
			_, err = d.pin(file)
		}
		if err != nil && !errors.Is(err, programs.ErrMissing) {
			return api.Download{}, fmt.Errorf("pin the node agent: %w", err)
		}
	}
	if cfg.Agent != nil {
		sums = cfg.Agent
	}
	return api.Download{Base: cfg.Base, X8664: sums["x86_64"], AArch64: sums["aarch64"]}, nil
}

// AgentIn returns the pins of DIR/ARCH/berth, which must be there for both architectures. Without a directory it is Agent.
func (d *Downloads) AgentIn(dir string) (api.Download, error) {
	if dir == "" {
		return d.Agent()
	}
	var agent api.Download
	for arch, sum := range map[string]*string{"x86_64": &agent.X8664, "aarch64": &agent.AArch64} {
		file := programs.NodeFile{Name: "berth", Path: filepath.Join(dir, arch, "berth")}
		var err error
		if file.SHA256, err = d.sumOf(file.Path); err == nil {
			_, err = d.pin(file)
		}
		if *sum = file.SHA256; err != nil {
			return agent, fmt.Errorf("pin the node agent, which is needed for both x86_64 and aarch64: %w", err)
		}
	}
	return agent, nil
}

// sumOf does not read a file again that is pinned as it stands.
func (d *Downloads) sumOf(path string) (string, error) {
	info, err := os.Stat(path)
	if err != nil {
		return "", err
	}
	d.mu.Lock()
	files := maps.Clone(d.files)
	d.mu.Unlock()
	for pin, file := range files {
		if os.SameFile(info, file.as) && file.intact() {
			return pin.SHA256, nil
		}
	}
	return programs.SumOf(path)
}

// Runtime returns the pin of the archive with containerd.
func (d *Downloads) Runtime(arch string) ([]wire.Program, error) {
	source, _ := d.source()
	file, err := source.Runtime(arch)
	if err != nil {
		return nil, err
	}
	return d.pin(file)
}

// Kubernetes returns the pins of kubelet and kube-proxy, and fetches them first if need be.
func (d *Downloads) Kubernetes(ctx context.Context, version, arch string) ([]wire.Program, error) {
	source, _ := d.source()
	files, err := source.Install(ctx, version, arch, nil)
	if err != nil {
		return nil, err
	}
	return d.pin(files...)
}

func (d *Downloads) pin(files ...programs.NodeFile) (pins []wire.Program, err error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	for _, file := range files {
		pin := wire.Program{Name: file.Name, SHA256: file.SHA256}
		if pins = append(pins, pin); d.files[pin].intact() {
			continue
		}
		// Kubernetes as one program has two names, and is compressed once.
		if i := slices.IndexFunc(pins, func(p wire.Program) bool { return p.SHA256 == pin.SHA256 }); pins[i] != pin {
			d.files[pin] = d.files[pins[i]]
			continue
		}
		opened, err := os.Open(file.Path)
		if err != nil {
			return nil, err
		}
		info, err := opened.Stat()
		if err != nil {
			return nil, errors.Join(err, opened.Close())
		}
		d.files[pin] = pinned{File: opened, as: info, packed: new(packedCopy)}
	}
	return pins, nil
}

// ServeHTTP answers GET /downloads/SHA256/NAME, to anyone: a guest has no credential before it has its agent.
func (d *Downloads) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	if r.Method != http.MethodGet && r.Method != http.MethodHead {
		http.Error(w, "downloads can only be read", http.StatusMethodNotAllowed)
		return
	}
	d.recall()
	sum, name, _ := strings.Cut(strings.TrimPrefix(r.URL.Path, wire.DownloadsPath), "/")
	d.mu.Lock()
	file := d.files[wire.Program{Name: name, SHA256: sum}]
	d.mu.Unlock()
	if !file.intact() {
		http.Error(w, "no file of that name has that sha256", http.StatusNotFound)
		return
	}
	w.Header().Set("Content-Type", "application/octet-stream")
	w.Header().Set("Cache-Control", "public, max-age=31536000, immutable")
	w.Header().Set("Vary", "Accept-Encoding")
	d.sending.Add(1)
	defer d.sending.Add(-1)
	content, tag := io.NewSectionReader(file, 0, file.as.Size()), sum
	if acceptsGzip(r) && filepath.Ext(name) != ".zst" {
		if packed := file.packed.open(d.scratch, content); packed != nil {
			content, tag = packed, sum+"-gzip"
			w.Header().Set("Content-Encoding", "gzip")
			// ServeContent leaves the length of encoded content out, except that of a range.
			w.Header().Set("Content-Length", strconv.FormatInt(content.Size(), 10))
		}
	}
	w.Header().Set("ETag", `"`+tag+`"`)
	http.ServeContent(deadlineWriter{w}, r, name, time.Time{}, content)
}

// Busy reports whether a download is under way.
func (d *Downloads) Busy() bool { return d.sending.Load() > 0 }

type deadlineWriter struct{ http.ResponseWriter }

func (w deadlineWriter) Write(data []byte) (int, error) {
	_ = http.NewResponseController(w.ResponseWriter).SetWriteDeadline(time.Now().Add(stallTimeout)) // the write fails too
	return w.ResponseWriter.Write(data)
}
