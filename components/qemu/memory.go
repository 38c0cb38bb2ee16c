//go:build linux

package qemu

import (
	"bufio"
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"time"

	"github.com/berth/berth/components/qemu/internal/qmp"
	"github.com/berth/berth/internal/durable"
	"github.com/berth/berth/internal/fsutil"
	"github.com/berth/berth/internal/sleep"
)

// loadTimeout is for a large guest on a slow disk.
const loadTimeout = 30 * time.Minute

// savedMemory is the file with a saved guest's memory and device state: a memoryHeader on one line, and QEMU's migration stream.
//
// It matches the disk only until the guest runs again, and loading it later would corrupt the guest's file systems.
// So the file is removed, durably, before the guest runs. No record mentions it, since an older record could be put back.
type savedMemory struct {
	disk hostDisk
	// dir is the guest's.
	dir string
}

// A memoryHeader has what must be the same when the memory is loaded.
type memoryHeader struct {
	// Model is QEMU's versioned machine type, which a newer QEMU still offers.
	Model       string      `json:"model"`
	Accelerator Accelerator `json:"accelerator"`
	// Seed lists the seed's files in the order of their directory, which decides where they are on the guest's FAT disk.
	Seed []string `json:"seed"`
}

func (s savedMemory) path() string { return filepath.Join(s.dir, memoryFile) }

func (s savedMemory) exists() bool { return fsutil.Exists(s.path()) }

func (s savedMemory) discard() error {
	if err := errors.Join(os.RemoveAll(s.path()), os.RemoveAll(s.path()+partSuffix), durable.SyncDir(s.dir)); err != nil {
		return fmt.Errorf("remove the saved memory: %w", err)
	}
	return nil
}

func (s savedMemory) seedOrder() ([]string, error) {
	dir, err := os.Open(filepath.Join(s.dir, seedDir))
	if err != nil {
		return nil, err
	}
	defer dir.Close()
	return dir.Readdirnames(0)
}

// save pauses the guest and writes the file. The guest stays paused, also after a failure.
func (s savedMemory) save(ctx context.Context, vm *vm, r record) error {
	return vm.withMonitor(ctx, loadTimeout, func(m *qmp.Monitor) error {
		class, errClass := m.MachineClass()
		seed, errSeed := s.seedOrder()
		if err := errors.Join(errClass, errSeed); err != nil {
			return err
		}
		// The model becomes an argument of the next QEMU.
		model := regexp.MustCompile(`^(pc-q35-[a-z0-9.-]{1,40})-machine$`).FindStringSubmatch(class)
		if model == nil {
			return fmt.Errorf("QEMU names the unknown machine %.80q", class)
		}
		header, _ := json.Marshal(memoryHeader{Model: model[1], Accelerator: r.Accelerator, Seed: seed}) // nothing in it can fail
		if err := m.Run("stop"); err != nil {
			return err
		}
		stream, err := m.Export()
		if err != nil {
			return err
		}
		defer stream.Close()
		defer context.AfterFunc(ctx, func() { stream.Close() })()
		content := io.MultiReader(bytes.NewReader(append(header, '\n')), io.LimitReader(stream, r.Status.Memory+Overhead))
		return s.disk.store(ctx, s.path(), 0o600, content, func() error {
			state, err := m.MigrationState()
			if err == nil && state != "completed" {
				err = fmt.Errorf("QEMU's migration is %.40q", state)
			}
			return err
		})
	})
}

// model returns the machine type to load the file into, or why it cannot be loaded.
func (s savedMemory) model(accelerator Accelerator) (string, error) {
	file, err := os.Open(s.path())
	if err != nil {
		return "", err
	}
	defer file.Close()
	var header memoryHeader
	seed, err := s.seedOrder()
	switch err := errors.Join(err, json.NewDecoder(file).Decode(&header)); {
	case err != nil:
		return "", err
	case header.Accelerator != accelerator:
		return "", fmt.Errorf("it ran under %s, and the host now has only %s", header.Accelerator, accelerator)
	case !slices.Equal(header.Seed, seed):
		return "", errors.New("its directory was copied to another file system")
	}
	return header.Model, nil
}

// load feeds the file to a QEMU that waits for it. The guest stays paused.
func (s savedMemory) load(ctx context.Context, vm *vm) error {
	file, err := os.Open(s.path())
	if err != nil {
		return err
	}
	defer file.Close()
	content := bufio.NewReader(file)
	if _, err := content.ReadSlice('\n'); err != nil {
		return err
	}
	ctx, cancel := context.WithTimeout(ctx, loadTimeout)
	defer cancel()
	return vm.withMonitor(ctx, loadTimeout, func(m *qmp.Monitor) error {
		stream, err := m.Import()
		if err != nil {
			return err
		}
		defer context.AfterFunc(ctx, func() { stream.Close() })()
		// QEMU may hang up once it has all that it needs, so only its state tells whether the load has worked.
		_, errCopy := io.Copy(stream, content)
		stream.Close()
		state, err := m.State()
		for err == nil && state == "inmigrate" && sleep.For(ctx, pollInterval) {
			state, err = m.State()
		}
		if state != "paused" {
			return errors.Join(fmt.Errorf("QEMU is in the state %.40q", state), errCopy, err)
		}
		return nil
	})
}
