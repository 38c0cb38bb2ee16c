package backup

import (
	"crypto/hmac"
	"crypto/sha256"
	"encoding/hex"
	"fmt"
	"slices"
	"strings"

	"filippo.io/age"
	"github.com/klauspost/compress/zstd"
)

// A ChunkName is a keyed hash of a chunk's data, so it says nothing about the data to those who lack the cluster's keys.
type ChunkName [16]byte

// String returns the name of the chunk's file.
func (n ChunkName) String() string { return hex.EncodeToString(n[:]) }

// ParseChunkName reports false for all that String does not return.
func ParseChunkName(text string) (name ChunkName, ok bool) {
	decoded, _ := hex.DecodeString(text) // the comparison fails too
	copy(name[:], decoded)
	return name, name.String() == text
}

type namingKey []byte

// newNamingKey takes the recipients in, since a new one could not open the chunks that were stored before.
func newNamingKey(secret []byte, recipients []age.Recipient) namingKey {
	var keys []string
	for _, recipient := range recipients {
		keys = append(keys, fmt.Sprint(recipient))
	}
	slices.Sort(keys)
	return keyedHash(secret, []byte(firstLine(archiveFormat)+strings.Join(keys, "\n")))
}

func (k namingKey) name(sum [sha256.Size]byte) ChunkName { return ChunkName(keyedHash(k, sum[:])) }

func keyedHash(key, message []byte) []byte {
	hash := hmac.New(sha256.New, key)
	hash.Write(message)
	return hash.Sum(nil)
}

type chunkUnpacker struct {
	decoder *zstd.Decoder
	data    []byte
}

func newChunkUnpacker() (*chunkUnpacker, error) {
	// With no concurrency it starts no goroutine, and so needs no Close.
	decoder, err := zstd.NewReader(nil, zstd.WithDecoderConcurrency(1), zstd.WithDecoderMaxMemory(ChunkSize))
	return &chunkUnpacker{decoder: decoder}, err
}

// unpack returns ChunkSize bytes, which are valid until its next call.
func (u *chunkUnpacker) unpack(packed []byte) ([]byte, error) {
	data, err := u.unpackPiece(packed)
	if len(data) != ChunkSize {
		return nil, errDamaged
	}
	return data, err
}

// unpackPiece is unpack for up to as many bytes.
func (u *chunkUnpacker) unpackPiece(packed []byte) (_ []byte, err error) {
	if u.data, err = u.decoder.DecodeAll(packed, u.data[:0]); err != nil {
		return nil, errDamaged
	}
	return u.data, nil
}
