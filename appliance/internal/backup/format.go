// Package backup is the file that holds one cluster, or a whole appliance. It builds everywhere, since the command line checks and encrypts it.
//
// A cluster without volumes has format 1: the line "berth-backup 1", a zstd stream of frames, and the sha256 of all that came
// before. A frame is a kind, a length and a body. The manifest comes first, then the objects in the order of their keys, then
// the vault's entries.
//
// Format 2 is an archive: the line "berth-backup 2", frames, and the sha256 again. They hold the list of the volumes, a file of
// format 1 in pieces, and then each volume's chunks in order. An index is an archive that begins with the name of a folder, and
// has references to the files there in place of its chunks.
package backup

import (
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"time"

	"github.com/berth/berth/appliance/api"
)

const (
	magic         = "berth-backup "
	plainFormat   = 1
	archiveFormat = 2

	// MaxSize bounds a backup without its volumes, both packed and unpacked.
	MaxSize = 16 << 30
	// maxFrame has room for the largest value that a vault takes, and maxKey is what a PostgreSQL index takes at best.
	maxFrame = 48 << 20
	maxKey   = 8 << 10
	// maxManifest is smaller because JSON unfolds to many times its size. A cluster's 2,000 credentials take a fifth of it.
	maxManifest = 4 << 20
	// window is all the history that packing and unpacking keep in memory.
	window = 1 << 20
	// ChunkSize is the unit in which volumes are stored.
	ChunkSize = 1 << 20
	// maxArchiveFrame has room for a chunk that packing has made larger, and for a list of 10,000 volumes.
	maxArchiveFrame = 4 << 20
)

type kind byte

const (
	kindEnd      kind = 0
	kindManifest kind = 'M'
	kindObject   kind = 'O'
	kindEntry    kind = 'V'

	kindFolder    kind = 'F'
	kindVolumes   kind = 'L'
	kindPiece     kind = 'P'
	kindChunk     kind = 'C'
	kindReference kind = 'R'
)

// ErrInvalid is in every error that blames the file, and not the means of reading it.
var ErrInvalid = errors.New("the backup cannot be used")

var (
	errForeign = fmt.Errorf("%w: it is not a Berth backup; give a file that a `backup` command or a schedule wrote", ErrInvalid)
	errDamaged = fmt.Errorf("%w: it was cut or changed; copy it again, or take another", ErrInvalid)
	errTooBig  = fmt.Errorf("%w: it holds more than %d GiB besides its volumes, which is the limit", ErrInvalid, MaxSize>>30)
	errIndex   = fmt.Errorf("%w: its volumes are in the folder of chunks that its schedule keeps beside it; "+
		"keep the two together, and give the file's path to `berth cluster restore --from`", ErrInvalid)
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

// VolumeKeys begins the key of each PersistentVolume.
const VolumeKeys = "/registry/persistentvolumes/"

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

// Volume describes one of a cluster's volumes.
type Volume struct {
	Name  string `json:"name"`
	Size  int64  `json:"size"`
	Block bool   `json:"block,omitempty"`
	// Claim is the namespace/name of the PersistentVolumeClaim that it was made for.
	Claim string `json:"claim,omitempty"`
}

// A position is where a chunk belongs. It begins the body of the chunk's frame, and of a reference's.
type position struct {
	// Volume is a place in the archive's list.
	Volume uint32
	Offset int64
}

// A reference stands for a chunk in an index.
type reference struct {
	Name ChunkName
	// Sum is the sha256 of the chunk's data.
	Sum [sha256.Size]byte
}
