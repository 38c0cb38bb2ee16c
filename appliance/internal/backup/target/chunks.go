//go:build linux

package target

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"path"
	"slices"
	"strings"

	"golang.org/x/sync/errgroup"

	"github.com/berth/berth/appliance/internal/backup"
)

const (
	folderExtension = ".chunks"
	removalBatch    = 1000
)

// A chunkFolder has the chunks of one series, and for each index a list of those that it needs. No other series shares it,
// so none can remove a chunk that a backup under way counts on.
type chunkFolder struct {
	series Series
	path   string
	// needed has a key for each chunk in the folder. Its value is true once a backup is known to need the chunk.
	needed map[backup.ChunkName]bool
	// lists has the indexes that have one, and partial what a crash has left.
	lists, partial []string
	// newest is the index whose chunks are all marked as needed, if there is one.
	newest string
}

// openChunks asks the target what it has, so that a chunk which has gone missing is sent again.
func (s Series) openChunks(ctx context.Context) (*chunkFolder, error) {
	f := &chunkFolder{series: s, path: path.Join(s.Folder, s.Name+folderExtension), needed: map[backup.ChunkName]bool{}}
	return f, s.Target.list(ctx, f.path, func(file string) {
		if name, ok := backup.ParseChunkName(file); ok {
			f.needed[name] = false
		} else if index, ok := strings.CutSuffix(file, listExtension); ok && backup.InSeries(s.Name, index) {
			f.lists = append(f.lists, index)
		} else if strings.HasPrefix(file, ".") && strings.HasSuffix(file, backup.Partial) {
			f.partial = append(f.partial, file)
		}
	})
}

func (f *chunkFolder) empty() bool { return len(f.needed)+len(f.lists)+len(f.partial) == 0 }

// writeIndex returns when the index's chunks and their list are stored.
func (f *chunkFolder) writeIndex(ctx context.Context, to io.Writer, index string, contents *backup.Contents) error {
	s := &chunkSender{folder: f}
	s.requests, s.ctx = errgroup.WithContext(ctx)
	s.requests.SetLimit(parallelRequests)
	err := contents.WriteIndex(to, s, f.series.Recipients)
	if err := cmp.Or(s.requests.Wait(), err); err != nil {
		return err
	}
	f.lists, f.newest = append(f.lists, index), index
	_, err = f.series.Target.put(ctx, f.path, index+listExtension, func(to io.Writer) error { return writeList(to, f.needed) })
	return err
}

// forgetUse takes back what a backup that failed has marked.
func (f *chunkFolder) forgetUse() {
	f.newest = ""
	for name := range f.needed {
		f.needed[name] = false
	}
}

// keepOnly removes all that these indexes do not need. If it cannot tell what one needs, it removes no chunk.
func (f *chunkFolder) keepOnly(ctx context.Context, indexes []string) error {
	doomed := f.partial
	for _, index := range f.lists {
		if index != f.newest && !slices.Contains(indexes, index) {
			doomed = append(doomed, index+listExtension)
		}
	}
	if err := f.series.remove(ctx, f.path, doomed); err != nil {
		return err
	}
	unneeded := f.needed
	for name, needed := range unneeded {
		if needed {
			delete(unneeded, name)
		}
	}
	for _, index := range indexes {
		if index != f.newest && len(unneeded) > 0 {
			if err := f.readList(ctx, index, func(name backup.ChunkName) { delete(unneeded, name) }); err != nil {
				return fmt.Errorf("read which ones %s needs: %w; they all stay until that works, or that backup is gone", index, err)
			}
		}
	}
	var batch []string
	for name := range unneeded {
		if batch = append(batch, name.String()); len(batch) == removalBatch {
			if err := f.series.remove(ctx, f.path, batch); err != nil {
				return err
			}
			batch = nil
		}
	}
	return f.series.remove(ctx, f.path, batch)
}

func (f *chunkFolder) readList(ctx context.Context, index string, visit func(backup.ChunkName)) error {
	f.series.progress()
	list, err := f.series.Target.get(ctx, f.path, index+listExtension)
	if err != nil {
		return err
	}
	defer list.Close()
	return readList(list, visit)
}

// A chunkSender stores the new chunks of one backup, several at a time.
type chunkSender struct {
	folder   *chunkFolder
	requests *errgroup.Group
	// ctx ends with the first request that fails.
	ctx context.Context
}

// Name implements backup.ChunkFolder.
func (s *chunkSender) Name() string { return path.Base(s.folder.path) }

// Use implements backup.ChunkFolder.
func (s *chunkSender) Use(name backup.ChunkName, pack func() []byte) error {
	f := s.folder
	f.series.progress()
	_, stored := f.needed[name]
	if f.needed[name] = true; !stored {
		packed := pack()
		s.requests.Go(func() error {
			_, err := f.series.Target.put(s.ctx, f.path, name.String(), backup.Encrypt(f.series.Recipients, func(to io.Writer) error {
				_, err := to.Write(packed)
				return err
			}))
			return err
		})
	}
	return context.Cause(s.ctx)
}
