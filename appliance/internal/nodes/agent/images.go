//go:build linux

package agent

import (
	"context"
	"errors"
	"fmt"
	"io"
	"maps"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/berth/berth/appliance/internal/nodes/wire"
	"github.com/berth/berth/components/kube"
)

const (
	// importedDir has a file for each archive that containerd has, with the names of its images until they are pinned.
	importedDir = wire.DataDir + "/imported"
	// pinDelay is less than the two minutes for which the kubelet spares any new image.
	pinDelay = time.Minute
)

// ctr runs containerd's client on the kubelet's part of it.
func ctr(ctx context.Context, input io.Reader, args ...string) (string, error) {
	own := []string{"--address", filepath.Join(runDir, kube.WorkerSocket), "--namespace", "k8s.io"}
	cmd := program{path: runtimeDir + "/bin/ctr", args: append(own, args...)}.command(ctx)
	cmd.Stdin = input
	output, err := cmd.Output()
	if exit, ok := errors.AsType[*exec.ExitError](err); ok {
		err = errors.New(strings.TrimSpace(string(exit.Stderr)))
	}
	return string(output), err
}

// importArchive returns the names of the images.
func importArchive(ctx context.Context, archive io.Reader) (names []string, err error) {
	output, err := ctr(ctx, archive, "images", "import", "-")
	for line := range strings.Lines(output) {
		if words := strings.Fields(line); len(words) > 1 && words[0] == "unpacking" {
			names = append(names, words[1])
		}
	}
	if err != nil {
		return names, err
	}
	// containerd records a layer as unpacked before its files are on disk. After a power cut they would be empty for good.
	return names, flushData()
}

func flushData() error {
	dir, err := os.Open(wire.DataDir)
	if err != nil {
		return err
	}
	defer dir.Close()
	return unix.Syncfs(int(dir.Fd()))
}

// pinImages keeps the kubelet from removing loaded images to make room, since no registry could give them back.
// It is not a part of the import, so that it holds up no pod.
func pinImages(ctx context.Context) error {
	marks, _ := filepath.Glob(importedDir + "/*") // the pattern is well formed
	for _, mark := range marks {
		names, err := os.ReadFile(mark)
		for name := range strings.FieldsSeq(string(names)) {
			_, errPin := ctr(ctx, nil, "images", "label", "--", name, "io.cri-containerd.pinned=pinned")
			err = errors.Join(err, errPin)
		}
		if err == nil && len(names) > 0 {
			err = writeFile(mark, nil)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// importFirst brings in what the first pod may need.
func (a *agent) importFirst(ctx context.Context) error {
	pause, err := os.Open(runtimeDir + "/pause.tar")
	if err != nil {
		return err
	}
	defer pause.Close()
	if _, err := importArchive(ctx, pause); err != nil {
		return err
	}
	return a.importImages(ctx, a.state.Load().State)
}

func (a *agent) keepImages(ctx context.Context) {
	// The first pods have the processor before the pins do.
	first, cancel := context.WithTimeout(ctx, pinDelay)
	defer cancel()
	a.follow(first, "import images", func(state wire.State) error { return a.importImages(ctx, state) })
	a.follow(ctx, "import images", func(state wire.State) error { return errors.Join(a.importImages(ctx, state), pinImages(ctx)) })
}

// importImages imports the archives that are new. One that containerd refuses is reported, and holds nothing up.
func (a *agent) importImages(ctx context.Context, state wire.State) error {
	marks, _ := os.ReadDir(importedDir) // there may be none yet
	for _, mark := range marks {
		if !slices.Contains(state.Images, mark.Name()) {
			if err := os.Remove(filepath.Join(importedDir, mark.Name())); err != nil {
				return err
			}
		}
	}
	results, before := map[string]string{}, a.report.images()
	for _, id := range state.Images {
		mark := filepath.Join(importedDir, filepath.Base(id))
		if _, missing := os.Stat(mark); missing == nil || before[id] != "" {
			results[id] = before[id]
			continue
		}
		// containerd would take it all the same, in place of an image that runs here.
		if fit := state.Architectures[id]; fit != nil && !slices.Contains(fit, runtime.GOARCH) {
			results[id] = ""
			continue
		}
		body, err := a.open(ctx, wire.ImagesPath+id, nil)
		if err != nil {
			return err
		}
		archive := &watchedReader{Reader: body}
		names, refused := importArchive(ctx, archive)
		switch _ = body.Close(); {
		case archive.err != nil:
			return fmt.Errorf("fetch an archive: %w", archive.err)
		case refused != nil && (ctx.Err() != nil || containerdAnswers(ctx) != nil):
			return refused
		case refused != nil:
			results[id] = refused.Error()
		default:
			if results[id], err = "", writeFile(mark, []byte(strings.Join(names, "\n"))); err != nil {
				return err
			}
		}
	}
	if !maps.Equal(results, before) {
		a.report.edit(func(r *wire.Report) { r.Images = results })
	}
	return nil
}

// A watchedReader tells a link that failed from an archive that is bad.
type watchedReader struct {
	io.Reader
	err error
}

func (r *watchedReader) Read(buffer []byte) (int, error) {
	n, err := r.Reader.Read(buffer)
	if err != nil && !errors.Is(err, io.EOF) {
		r.err = err
	}
	return n, err
}
