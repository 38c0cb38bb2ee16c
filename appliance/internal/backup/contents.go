package backup

import (
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"io"

	"filippo.io/age"
)

// Contents is a cluster at one instant. It can be written once.
type Contents struct {
	// Cluster gives a file of format 1.
	Cluster io.Reader
	// Disks are in the order of their names.
	Disks []Disk
	// Secret is known only to those who have the cluster's keys. The names of its chunks are derived from it.
	Secret []byte
	// Close gives back what the contents hold.
	Close func()
}

// A Disk is a volume with its data.
type Disk struct {
	Volume
	// Each visits the chunks that are not all zeros, in order.
	Each func(visit func(offset int64, data []byte) error) error
}

// Write writes a file that needs no other. It has format 1 if there are no volumes.
func (c *Contents) Write(to io.Writer) error {
	if len(c.Disks) == 0 {
		_, err := io.Copy(to, c.Cluster)
		return err
	}
	file, errFile := newSummed(to, archiveFormat)
	packer, errPacker := newPacker(nil)
	if err := errors.Join(errFile, errPacker); err != nil {
		return err
	}
	var packed []byte
	return c.writeArchive(file, func(at position, data []byte) error {
		packed = packer.EncodeAll(data, packed[:0])
		return writeFrame(file, kindChunk, at, packed)
	})
}

// A ChunkFolder keeps the chunks that indexes refer to.
type ChunkFolder interface {
	// Name is the folder's, which lies beside the indexes.
	Name() string
	// Use notes that the index refers to a chunk. If the folder lacks it, it stores what pack returns, encrypted to the recipients.
	Use(name ChunkName, pack func() []byte) error
}

// WriteIndex writes a file whose volumes are in a folder. There must be a volume.
func (c *Contents) WriteIndex(to io.Writer, folder ChunkFolder, recipients []age.Recipient) error {
	file, errFile := newSummed(to, archiveFormat)
	packer, errPacker := newPacker(nil)
	if err := errors.Join(errFile, errPacker); err != nil {
		return err
	}
	if err := writeFrame(file, kindFolder, []byte(folder.Name())); err != nil {
		return err
	}
	key := newNamingKey(c.Secret, recipients)
	return c.writeArchive(file, func(at position, data []byte) error {
		sum := sha256.Sum256(data)
		name := key.name(sum)
		if err := folder.Use(name, func() []byte { return packer.EncodeAll(data, nil) }); err != nil {
			return err
		}
		return writeFrame(file, kindReference, at, reference{name, sum})
	})
}

func (c *Contents) writeArchive(file *summed, writeChunk func(position, []byte) error) error {
	var volumes []Volume
	for _, disk := range c.Disks {
		volumes = append(volumes, disk.Volume)
	}
	list, _ := json.Marshal(volumes) // nothing in it can fail
	if len(list) > maxArchiveFrame {
		return fmt.Errorf("the list of the cluster's volumes takes more than %d MiB, which is a backup's limit: delete some", maxArchiveFrame>>20)
	}
	if err := writeFrame(file, kindVolumes, list); err != nil {
		return err
	}
	if _, err := io.Copy(pieceWriter{file}, c.Cluster); err != nil {
		return err
	}
	for i, disk := range c.Disks {
		if err := disk.Each(func(offset int64, data []byte) error { return writeChunk(position{uint32(i), offset}, data) }); err != nil {
			return err
		}
	}
	return file.end()
}

// A pieceWriter puts a file of format 1 into an archive.
type pieceWriter struct{ to io.Writer }

func (p pieceWriter) Write(data []byte) (written int, err error) {
	for written < len(data) {
		piece := data[written:min(written+bufferSize, len(data))]
		if err := writeFrame(p.to, kindPiece, piece); err != nil {
			return written, err
		}
		written += len(piece)
	}
	return written, nil
}
