//go:build linux

package store

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"io"
	"math"
	"os"
	"slices"
	"sync"

	"golang.org/x/sys/unix"
)

// ChunkSize is the unit in which a snapshot saves and yields data.
const ChunkSize = SizeUnit

// snapshots are those of a store that are open.
type snapshots struct {
	// Each change of a disk holds mu for reading, so a snapshot begins between changes on all disks at once.
	mu   sync.RWMutex
	open []*Image
}

// modify calls change once each snapshot has saved what it still needs of a range.
func (s *snapshots) modify(volume string, offset, length int64, change func() error) error {
	s.mu.RLock()
	defer s.mu.RUnlock()
	for _, image := range s.open {
		if image.Name == volume {
			image.save(offset, length)
		}
	}
	return change()
}

// Snapshot has a store's volumes as a power cut at one instant would have left them. Their writers go on.
type Snapshot struct {
	// Images are in the order of their names.
	Images []*Image
	store  *Store
}

// Snapshot fails if a volume's files are damaged. The caller must close it.
func (s *Store) Snapshot() (*Snapshot, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	names, err := s.names()
	if err != nil {
		return nil, err
	}
	snapshot := &Snapshot{store: s}
	for _, name := range names {
		image, err := s.openImage(name)
		if err != nil {
			snapshot.Close()
			return nil, fmt.Errorf("the volume %s cannot be backed up: %w", name, err)
		}
		snapshot.Images = append(snapshot.Images, image)
	}
	s.snapshots.mu.Lock()
	defer s.snapshots.mu.Unlock()
	s.snapshots.open = append(s.snapshots.open, snapshot.Images...)
	return snapshot, nil
}

// Close gives back the room of what was saved.
func (s *Snapshot) Close() {
	all := &s.store.snapshots
	all.mu.Lock()
	all.open = slices.DeleteFunc(all.open, func(image *Image) bool { return slices.Contains(s.Images, image) })
	all.mu.Unlock()
	for _, image := range s.Images {
		image.live.Close()
		image.saved.Close()
	}
}

// An Image is one volume in a snapshot. It can be read once, from its start to its end.
type Image struct {
	Spec
	store *Store
	// saved has the earlier contents of the chunks that were changed, at the same offsets. It has no name, so a crash leaves nothing.
	live, saved *os.File

	mu sync.Mutex
	// isSaved has a bit for each chunk. The chunks before next have been read, and need no saving.
	isSaved []byte
	next    int64
	failure error
}

func (s *Store) openImage(name string) (*Image, error) {
	r, err := s.dir(name).read()
	if err != nil {
		return nil, err
	}
	image := &Image{Spec: r.Spec, store: s, isSaved: make([]byte, r.Size/ChunkSize/8+1)}
	if image.live, err = s.dir(name).open(r, os.O_RDONLY); err != nil {
		return nil, err
	}
	if image.saved, err = os.CreateTemp(s.options.Dir, ".old-snapshot"); err == nil {
		err = cmp.Or(os.Remove(image.saved.Name()), image.saved.Truncate(r.Size))
	}
	if err != nil {
		return nil, errors.Join(err, image.live.Close())
	}
	return image, nil
}

// nextData returns the offset of the first chunk from offset on that is not a hole, or a number past any volume's end.
func nextData(file *os.File, offset int64) (int64, error) {
	at, err := file.Seek(offset, unix.SEEK_DATA)
	if errors.Is(err, unix.ENXIO) {
		return math.MaxInt64, nil
	}
	return at / ChunkSize * ChunkSize, err
}

func (i *Image) bit(offset int64) (in *byte, mask byte) {
	chunk := offset / ChunkSize
	return &i.isSaved[chunk/8], 1 << (chunk % 8)
}

// save never fails a writer. A snapshot that cannot save fails itself.
func (i *Image) save(offset, length int64) {
	i.mu.Lock()
	defer i.mu.Unlock()
	end := min(offset+length, i.Size)
	for at := max(offset/ChunkSize*ChunkSize, i.next); at < end && i.failure == nil; at += ChunkSize {
		if bits, mask := i.bit(at); *bits&mask == 0 {
			*bits |= mask
			i.failure = i.saveChunk(at)
		}
	}
}

func (i *Image) saveChunk(at int64) error {
	if data, err := nextData(i.live, at); err != nil || data != at {
		return err
	}
	if err := i.store.CheckRoom(); err != nil {
		return err
	}
	_, err := io.Copy(io.NewOffsetWriter(i.saved, at), io.NewSectionReader(i.live, at, ChunkSize))
	return err
}

// Each calls visit with each chunk that is not all zeros, in order. The data has ChunkSize bytes, and is valid until visit returns.
func (i *Image) Each(visit func(offset int64, data []byte) error) error {
	data, zeros := make([]byte, ChunkSize), make([]byte, ChunkSize)
	for {
		at, err := i.readNext(data)
		if err != nil {
			return fmt.Errorf("read the snapshot of the volume %s: %w", i.Name, err)
		}
		if at >= i.Size {
			return nil
		}
		if !bytes.Equal(data, zeros) {
			if err := visit(at, data); err != nil {
				return err
			}
		}
	}
}

func (i *Image) readNext(data []byte) (at int64, err error) {
	i.mu.Lock()
	defer i.mu.Unlock()
	live, errLive := nextData(i.live, i.next)
	saved, errSaved := nextData(i.saved, i.next)
	if err := cmp.Or(i.failure, errLive, errSaved); err != nil {
		return 0, err
	}
	if at = min(live, saved); at >= i.Size {
		i.next = i.Size
		return at, nil
	}
	from := i.live
	if bits, mask := i.bit(at); *bits&mask != 0 {
		from = i.saved
		defer func() { _ = punchHole(i.saved, at, ChunkSize) }() // Close gives the room back at the latest
	}
	i.next = at + ChunkSize
	_, err = from.ReadAt(data, at)
	return at, err
}

func punchHole(file *os.File, offset, length int64) error {
	return unix.Fallocate(int(file.Fd()), unix.FALLOC_FL_PUNCH_HOLE|unix.FALLOC_FL_KEEP_SIZE, offset, length)
}
