// Package backup is the file that holds one cluster. It builds everywhere, since the command line checks and encrypts it.
//
// A file is the line "berth-backup 1", a zstd stream of frames, and the sha256 of all that came before. A frame is a
// kind, a length and a body. The manifest comes first, then the objects in the order of their keys, then the vault's entries.
package backup

import (
	"encoding/json"
	"errors"
	"fmt"
	"time"

	"github.com/berth/berth/appliance/api"
)

const (
	magic  = "berth-backup "
	format = 1

	// MaxSize bounds a backup, both packed and unpacked.
	MaxSize = 16 << 30
	// maxFrame has room for the largest value that a vault takes, and maxKey is what a PostgreSQL index takes at best.
	maxFrame = 48 << 20
	maxKey   = 8 << 10
	// maxManifest is smaller because JSON unfolds to many times its size. A cluster's 2,000 credentials take a fifth of it.
	maxManifest = 4 << 20
	// window is all the history that packing and unpacking keep in memory.
	window = 1 << 20
)

type kind byte

const (
	kindEnd      kind = 0
	kindManifest kind = 'M'
	kindObject   kind = 'O'
	kindEntry    kind = 'V'
)

// ErrInvalid is in every error that blames the file, and not the means of reading it.
var ErrInvalid = errors.New("the backup cannot be used")

var (
	errForeign = fmt.Errorf("%w: it is not a Berth backup; give a file that `berth cluster backup` or a schedule wrote", ErrInvalid)
	errDamaged = fmt.Errorf("%w: it was cut or changed; copy it again, or take another", ErrInvalid)
	errTooBig  = fmt.Errorf("%w: it holds more than %d GiB, which is the limit", ErrInvalid, MaxSize>>30)
)

// Manifest is all of a cluster that is small.
type Manifest struct {
	TakenAt time.Time `json:"takenAt"`

	Namespace string            `json:"namespace"`
	Name      string            `json:"name"`
	Labels    map[string]string `json:"labels,omitempty"`
	// Spec stays text, so that a field which the reader does not know is noticed and not dropped.
	Spec     json.RawMessage `json:"spec"`
	Instance string          `json:"instance"`
	// Version is that of the Kubernetes which wrote the objects, and Revision the store's when they were read.
	Version  string `json:"version"`
	Revision int64  `json:"revision"`
	// Bootstrapped is true if the cluster has had its first hardening.
	Bootstrapped bool `json:"bootstrapped"`

	// Identity is the bundle of the cluster's keys.
	Identity    []byte           `json:"identity"`
	Credentials []api.Credential `json:"credentials,omitempty"`
	OwnerDenied bool             `json:"ownerDenied,omitempty"`

	// Vault is true if the cluster's own vault has a database. VaultKeys unseal it.
	Vault     bool   `json:"vault,omitempty"`
	VaultKeys []byte `json:"vaultKeys,omitempty"`
}

// Object is one key of a cluster's store.
type Object struct {
	_     struct{} `cbor:",toarray"`
	Key   string
	Value []byte
	// Lease is its lifetime in seconds, or zero.
	Lease int64
}

// Entry is one row of a cluster's own vault, still sealed.
type Entry struct {
	_                 struct{} `cbor:",toarray"`
	Parent, Path, Key string
	Value             []byte
}
