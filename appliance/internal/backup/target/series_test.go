//go:build linux

package target

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"maps"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"filippo.io/age"
	"golang.org/x/sys/unix"

	"github.com/berth/berth/appliance/internal/backup"
)

func plain(cluster io.Reader) Source {
	return func(context.Context) (*backup.Contents, error) {
		return &backup.Contents{Cluster: cluster, Close: func() {}}, nil
	}
}

// A marks is a volume: each of its chunks begins with one of these bytes, and has only zeros besides.
type marks [4]byte

func (m *marks) WriteAt(data []byte, offset int64) (int, error) {
	m[offset/backup.ChunkSize] = data[0]
	return len(data), nil
}

// source has the marks in place of the objects too, so that a backup says what its volume should be. All zeros mean no volume.
func (m marks) source(ctx context.Context) (*backup.Contents, error) {
	time.Sleep(time.Millisecond) // a backup is named by the millisecond
	contents, err := plain(strings.NewReader("berth-backup 1\n" + string(m[:])))(ctx)
	if m == (marks{}) {
		return contents, err
	}
	contents.Disks = []backup.Disk{{Volume: backup.Volume{Name: "data", Size: int64(len(m)) * backup.ChunkSize}, Each: func(visit func(int64, []byte) error) (err error) {
		chunk := make([]byte, backup.ChunkSize)
		for i, mark := range m {
			if chunk[0] = mark; mark != 0 && err == nil {
				err = visit(int64(i)*backup.ChunkSize, chunk)
			}
		}
		return err
	}}}
	return contents, err
}

// A failing target counts the chunks that it stores, and fails every change from some point on.
type failing struct {
	Dir
	changesLeft, sent atomic.Int64
	cause             error
}

var errCrash = errors.New("the daemon has crashed")

func (f *failing) change() error {
	if f.changesLeft.Add(-1) < 0 {
		return f.cause
	}
	return nil
}

func (f *failing) put(ctx context.Context, folder, name string, write func(io.Writer) error) (string, error) {
	if _, isChunk := backup.ParseChunkName(name); isChunk {
		f.sent.Add(1)
	}
	location, err := f.Dir.put(ctx, folder, name, func(to io.Writer) error {
		if err := write(to); err != nil {
			return err
		}
		return f.change()
	})
	if err == nil {
		// The file may be stored and the answer lost.
		if err := f.change(); err != nil {
			return "", err
		}
	}
	return location, err
}

func (f *failing) remove(ctx context.Context, folder string, names []string) error {
	for _, name := range names {
		if err := f.change(); errors.Is(err, errCrash) {
			return err
		} else if err := f.Dir.remove(ctx, folder, []string{name}); err != nil {
			return err
		}
	}
	return nil
}

type fixture struct {
	*testing.T
	dir string
	key *age.X25519Identity
}

func newFixture(t *testing.T) fixture {
	key, err := age.GenerateX25519Identity()
	must(t, err)
	return fixture{t, t.TempDir(), key}
}

func (f fixture) series(name string, changes int64, cause error) (Series, *failing) {
	target := &failing{Dir: Dir{Path: f.dir}, cause: cause}
	target.changesLeft.Store(changes)
	return Series{Target: target, Folder: "web", Name: name, Keep: 2, Recipients: []age.Recipient{f.key.Recipient()}}, target
}

// add returns how many chunks were sent.
func (f fixture) add(name string, volume marks) int64 {
	f.Helper()
	series, target := f.series(name, 1000, nil)
	_, err := series.Add(f.Context(), volume.source)
	must(f.T, err)
	return target.sent.Load()
}

func (f fixture) glob(pattern string) []string {
	paths, _ := filepath.Glob(filepath.Join(f.dir, "web", pattern))
	return paths
}

func (f fixture) chunks(series string) []string {
	return f.glob(series + ".chunks/" + strings.Repeat("[0-9a-f]", 32))
}

// restoreAll returns the volume of each backup in a series, oldest first.
func (f fixture) restoreAll(series string) (all []marks) {
	f.Helper()
	for _, path := range f.glob(series + "-20*") {
		file, err := os.ReadFile(path)
		must(f.T, err)
		index, err := backup.Decrypt(bytes.NewReader(file), []age.Identity{f.key})
		must(f.T, err)
		whole, err := backup.Assemble(index, filepath.Dir(path), []age.Identity{f.key})
		must(f.T, err)
		archive, err := backup.OpenArchive(whole)
		must(f.T, err)
		cluster, err := io.ReadAll(archive.Cluster)
		var got marks
		if must(f.T, err); len(archive.Volumes) > 0 {
			must(f.T, archive.Fill(&got))
		}
		if must(f.T, whole.Close()); !bytes.HasSuffix(cluster, got[:]) {
			f.Fatalf("%s restores %v, want the end of %v", path, got, cluster)
		}
		all = append(all, got)
	}
	return all
}

// hasOnlyWhatIsNeeded fails if the folder of chunks has anything that no backup needs.
func (f fixture) hasOnlyWhatIsNeeded(series string) {
	f.Helper()
	needed, lists := map[byte]bool{0: true}, 0
	for _, volume := range f.restoreAll(series) {
		for _, mark := range volume {
			needed[mark] = true
		}
		if volume != (marks{}) {
			lists++
		}
	}
	if files := f.glob(series + ".chunks/*"); len(files) != len(needed)-1+lists {
		f.Fatalf("the folder has %q, want %d chunks and %d lists", files, len(needed)-1, lists)
	}
}

func TestOnlyWhatChangedIsSent(t *testing.T) {
	f := newFixture(t)
	for _, step := range []struct {
		volume marks
		sent   int64
	}{
		{marks{1, 2, 0, 1}, 2}, {marks{1, 2, 0, 1}, 0}, {marks{1, 3, 0, 1}, 1}, {marks{3, 1, 2, 0}, 0}, {marks{4}, 1}, {marks{}, 0}, {marks{}, 0},
	} {
		if sent := f.add("daily", step.volume); sent != step.sent {
			t.Errorf("%v takes %d chunks, want %d", step.volume, sent, step.sent)
		}
		f.hasOnlyWhatIsNeeded("daily")
	}

	t.Log("a chunk that has gone is sent again, which mends the earlier backup too")
	f.add("daily", marks{1, 2})
	must(t, os.Remove(f.chunks("daily")[0]))
	if sent := f.add("daily", marks{1, 2}); sent != 1 {
		t.Errorf("%d chunks are sent, want 1", sent)
	}
	f.hasOnlyWhatIsNeeded("daily")

	t.Log("a new recipient gets all of them")
	f.key = newFixture(t).key
	if sent := f.add("daily", marks{1, 2}) + f.add("daily", marks{1, 2}); sent != 2 {
		t.Errorf("%d chunks are sent, want 2", sent)
	}
	f.hasOnlyWhatIsNeeded("daily")
}

func TestEveryBackupRestoresAfterAnyCrash(t *testing.T) {
	f, random := newFixture(t), rand.New(rand.NewPCG(1, 2))
	for round := range 80 {
		var volume marks
		for i := range min(random.IntN(12), len(volume)) {
			volume[i] = byte(random.IntN(12))
		}
		// One name begins with the other.
		name := []string{"daily", "daily-b"}[random.IntN(2)]
		before := len(f.glob(name + "-20*"))
		series, _ := f.series(name, random.Int64N(20), []error{errCrash, errCrash, unix.ENOSPC}[random.IntN(3)])
		location, err := series.Add(t.Context(), volume.source)
		kept := f.restoreAll(name)
		if len(kept) < min(before, series.Keep) || location != "" && kept[len(kept)-1] != volume || err == nil && len(kept) > series.Keep {
			t.Fatalf("round %d gives %q and %v, and leaves %v of %d backups", round, location, err, kept, before)
		}
		if err == nil {
			f.hasOnlyWhatIsNeeded(name)
		}
	}
}

func TestWhatAFailedBackupLeaves(t *testing.T) {
	for cause, left := range map[error]int{errCrash: 3, unix.ENOSPC: 1} {
		f := newFixture(t)
		f.add("daily", marks{1})
		// Two chunks are stored, and their list is not.
		series, _ := f.series("daily", 4, cause)
		if _, err := series.Add(t.Context(), marks{1, 2, 3}.source); !errors.Is(err, cause) || len(f.chunks("daily")) != left {
			t.Errorf("%v gives %v, and leaves %q", cause, err, f.chunks("daily"))
		}
		must(t, os.WriteFile(filepath.Join(f.dir, "web", "daily.chunks", ".0.1"+backup.Partial), nil, 0o600))
		if sent := f.add("daily", marks{1, 2, 3}); int(sent) != 3-left {
			t.Errorf("after %v, %d chunks are sent", cause, sent)
		}
		f.hasOnlyWhatIsNeeded("daily")
	}
}

func TestNoChunkGoesWhileAListCannotBeRead(t *testing.T) {
	for _, spoil := range []func(string) error{os.Remove, func(path string) error { return os.Truncate(path, int64(len(listHeader)+1)) }} {
		f := newFixture(t)
		f.add("daily", marks{1})
		f.add("daily", marks{2})
		must(t, spoil(f.glob("daily.chunks/*.list")[1]))
		series, _ := f.series("daily", 1000, nil)
		location, err := series.Add(t.Context(), marks{3}.source)
		if location == "" || !strings.Contains(fmt.Sprint(err), "they all stay") || !slices.Equal(f.restoreAll("daily"), []marks{{2}, {3}}) {
			t.Errorf("got %q and %v", location, err)
		}
		f.add("daily", marks{4})
		f.hasOnlyWhatIsNeeded("daily")
	}
}

func namesIn(list []byte) (map[backup.ChunkName]bool, error) {
	names := map[backup.ChunkName]bool{}
	return names, readList(bytes.NewReader(list), func(name backup.ChunkName) { names[name] = true })
}

// FuzzList changes a list by an XOR, and cuts it.
func FuzzList(f *testing.F) {
	want := map[backup.ChunkName]bool{{1}: true, {2}: true}
	var list bytes.Buffer
	if err := writeList(&list, want); err != nil {
		f.Fatal(err)
	}
	for at := range list.Len() {
		f.Add(append(make([]byte, at), 1), uint8(0))
		f.Add([]byte{}, uint8(at))
	}
	f.Fuzz(func(t *testing.T, change []byte, cut uint8) {
		changed := slices.Concat(list.Bytes(), change[min(len(change), list.Len()):])
		for i := range min(len(change), list.Len()) {
			changed[i] ^= change[i]
		}
		changed = changed[:max(len(changed)-int(cut), 0)]
		if got, err := namesIn(changed); err == nil && !maps.Equal(got, want) || err != nil && bytes.Equal(changed, list.Bytes()) {
			t.Errorf("%q gives %v and %v", changed, got, err)
		}
	})
}
