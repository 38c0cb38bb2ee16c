package backup

import (
	"bufio"
	"crypto/sha256"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"

	"filippo.io/age"
)

// Assemble returns a backup that needs no other file. If the decrypted file that it is given is an index, it adds the chunks from
// the folder in dir, and a failure comes with a later read. dir is empty for a file that lies nowhere.
func Assemble(file io.Reader, dir string, identities []age.Identity) (io.ReadCloser, error) {
	from, start := bufio.NewReader(file), firstLine(archiveFormat)+string(rune(kindFolder))
	if head, err := from.Peek(len(start)); err != nil && !errors.Is(err, io.EOF) {
		return nil, err
	} else if string(head) != start {
		return io.NopCloser(from), nil
	} else if dir == "" {
		return nil, errIndex
	}
	index, err := openFrames(from)
	if err != nil {
		return nil, err
	}
	folder := string(index.body)
	if !filepath.IsLocal(folder) || filepath.Base(folder) != folder {
		return nil, errDamaged
	}
	a := assembler{folder: filepath.Join(dir, folder), identities: identities}
	if a.unpacker, err = newChunkUnpacker(); err != nil {
		return nil, err
	}
	reader, writer := io.Pipe()
	go func() { writer.CloseWithError(a.copy(writer, index)) }()
	return reader, nil
}

type assembler struct {
	folder     string
	identities []age.Identity
	unpacker   *chunkUnpacker
}

// copy writes a checksum only once that of the index has proved right.
func (a assembler) copy(to io.Writer, index *frames) error {
	file, err := newSummed(to, archiveFormat)
	for err == nil {
		switch err = index.advance(); {
		case err != nil:
		case index.kind == kindEnd:
			return file.end()
		case index.kind == kindReference:
			err = a.resolve(file, index)
		default:
			err = writeFrame(file, index.kind, index.body)
		}
	}
	return err
}

func (a assembler) resolve(to io.Writer, index *frames) error {
	var chunk reference
	at, rest, err := index.position()
	if err != nil {
		return err
	} else if n, _ := binary.Decode(rest, binary.BigEndian, &chunk); n == 0 || n != len(rest) { // a failure gives zero
		return errDamaged
	}
	path := filepath.Join(a.folder, chunk.Name.String())
	file, err := os.Open(path)
	if errors.Is(err, fs.ErrNotExist) {
		return fmt.Errorf("%w: its chunk %s is missing; copy the whole of that folder, or take another backup", ErrInvalid, path)
	} else if err != nil {
		return fmt.Errorf("%w: %w", ErrInvalid, err)
	}
	defer file.Close()
	packed, err := a.read(file, chunk.Sum)
	if err != nil {
		// Wrapped, an early end inside the cause would pass for the backup's own.
		return fmt.Errorf("%w: its chunk %s is damaged (%s); copy it again, or take another backup", ErrInvalid, path, err.Error())
	}
	return writeFrame(to, kindChunk, at, packed)
}

// read returns a chunk still packed, once it has seen that the data is what the index says.
func (a assembler) read(file io.Reader, sum [sha256.Size]byte) (packed []byte, err error) {
	buffered := bufio.NewReader(file)
	from := io.Reader(buffered)
	if encrypted(buffered) {
		if from, err = age.Decrypt(buffered, a.identities...); err != nil {
			return nil, err
		}
	}
	if packed, err = io.ReadAll(io.LimitReader(from, 2*ChunkSize)); err != nil {
		return nil, err
	}
	if data, err := a.unpacker.unpack(packed); err != nil || sha256.Sum256(data) != sum {
		return nil, errors.New("its sha256 is not the recorded one")
	}
	return packed, nil
}
