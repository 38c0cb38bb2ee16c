//go:build linux

package agent

import (
	"crypto/ed25519"
	"crypto/rand"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"

	"github.com/gofrs/flock"
	"github.com/google/renameio/v2"

	"github.com/berth/berth/appliance/internal/nodes/wire"
)

const (
	identityFile   = wire.DataDir + "/node.json"
	identityFormat = 1
)

// An identity is what makes a machine the same node after a reboot. Its key never leaves the machine.
type identity struct {
	Format int    `json:"format"`
	Seed   []byte `json:"seed"`
	// Ticket leads to the cluster's daemon.
	Ticket string `json:"ticket,omitempty"`
	// Place is nil until the machine has joined.
	Place *wire.Place `json:"place,omitempty"`
	// Own is true of a machine that joined by token.
	Own bool `json:"own,omitempty"`
}

func (id *identity) key() ed25519.PrivateKey { return ed25519.NewKeyFromSeed(id.Seed) }

// loadIdentity returns a new one if none is stored.
func loadIdentity() (*identity, error) {
	id := new(identity)
	switch text, err := os.ReadFile(identityFile); {
	case errors.Is(err, fs.ErrNotExist):
		id.Format, id.Seed = identityFormat, make([]byte, ed25519.SeedSize)
		rand.Read(id.Seed)
	case err != nil:
		return nil, fmt.Errorf("read the node's key: %w", err)
	case json.Unmarshal(text, id) != nil || id.Format > identityFormat || len(id.Seed) != ed25519.SeedSize:
		return nil, fmt.Errorf("%s is damaged or has a newer format: run the Berth that wrote it, or `berth node leave` and join again", identityFile)
	}
	return id, nil
}

func (id *identity) save() error {
	text, _ := json.Marshal(id) // nothing in it can fail
	return writeFile(identityFile, text)
}

// writeFile replaces a file that only root reads, in one step.
func writeFile(path string, content []byte) error {
	if err := os.MkdirAll(filepath.Dir(path), 0o700); err != nil {
		return err
	}
	return renameio.WriteFile(path, content, 0o600, renameio.WithTempDir(filepath.Dir(path)))
}

// takeMachine makes the node's directories, and keeps every other agent out until unlock.
func takeMachine() (unlock func(), err error) {
	if os.Geteuid() != 0 {
		return nil, errors.New("a node needs root: run this with sudo")
	}
	if err := errors.Join(os.MkdirAll(wire.DataDir, 0o711), os.MkdirAll(runDir, 0o711), os.MkdirAll(logDir, 0o700)); err != nil {
		return nil, fmt.Errorf("make the node's directories: %w", err)
	}
	lock := flock.New(runDir + "/lock")
	if free, err := lock.TryLock(); err != nil {
		return nil, fmt.Errorf("lock the node's directories: %w", err)
	} else if !free {
		return nil, errors.New("this machine is running as a node already: stop that first, or run `berth node leave`")
	}
	return func() { _ = lock.Close() }, nil
}
