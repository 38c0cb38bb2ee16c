//go:build linux

package store

import (
	"bytes"
	"context"
	"errors"
	"io"
	"math"
	"math/rand/v2"
	"os"
	"path/filepath"
	"strings"
	"testing"
)

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func wantError(t *testing.T, err error, words string) {
	t.Helper()
	if err == nil || !strings.Contains(err.Error(), words) {
		t.Errorf("got %v, want an error with %q", err, words)
	}
}

// newStore has a volume without a file system for each name.
func newStore(t testing.TB, names ...string) *Store {
	s := New(Options{Dir: filepath.Join(t.TempDir(), "instance")})
	for _, name := range names {
		must(t, s.Create(t.Context(), Spec{Name: name, Size: MinSize, Block: true}))
	}
	return s
}

func only(t *testing.T, s *Store) Info {
	t.Helper()
	all, err := s.List()
	if err != nil || len(all) != 1 {
		t.Fatalf("the store has %+v (%v), want one volume", all, err)
	}
	return all[0]
}

func TestAVolumeIsWholeOrAbsent(t *testing.T) {
	s := newStore(t)
	s.options.MakeFS = func(context.Context, string) error { return errors.New("mke2fs fails") }
	wantError(t, s.Create(t.Context(), Spec{Name: "a", Size: MinSize}), "mke2fs fails")
	wantError(t, s.Import(Spec{Name: "a", Size: MinSize}, func(disk io.WriterAt) error {
		_, err := disk.WriteAt([]byte("ab"), MinSize-1)
		return err
	}), "outside")
	for _, spec := range []Spec{{Name: "../a", Size: MinSize}, {Name: "", Size: MinSize}, {Name: "a", Size: 1}, {Name: "a", Size: MaxSize + SizeUnit}} {
		if spec.Block = true; s.Create(t.Context(), spec) == nil {
			t.Errorf("%+v was created", spec)
		}
	}
	s.options.KeepFree = math.MaxInt64
	wantError(t, s.Create(t.Context(), Spec{Name: "a", Size: MinSize, Block: true}), ErrNoRoom.Error())
	if left, _ := os.ReadDir(s.options.Dir); len(left) > 0 {
		t.Errorf("these are left: %v", left)
	}
}

func TestDamageIsReportedAndLeftAlone(t *testing.T) {
	for words, damage := range map[string]func(volumeDir) error{
		"disk cannot be opened": func(d volumeDir) error { return os.Remove(d.disk()) },
		"bytes left":            func(d volumeDir) error { return os.Truncate(d.disk(), 4096) },
		"record cannot be read": func(d volumeDir) error { return os.Remove(d.record()) },
		"record is damaged":     func(d volumeDir) error { return os.WriteFile(d.record(), []byte("{"), 0o600) },
		"newer Berth":           func(d volumeDir) error { return os.WriteFile(d.record(), []byte(`{"format": 2}`), 0o600) },
	} {
		s := newStore(t, "a")
		must(t, damage(s.dir("a")))
		wantError(t, only(t, s).Damage, words)
		_, err := newFixture(t, s).attach("left", "a")
		wantError(t, err, words)
		_, err = s.Snapshot()
		wantError(t, err, words)
		wantError(t, s.grow("a", 2*MinSize), words)
		if s.Create(t.Context(), Spec{Name: "a", Size: MinSize, Block: true}) == nil {
			t.Errorf("%s: the volume was made again", words)
		}
		wantError(t, only(t, s).Damage, words)
		if err := s.Delete("a"); (err != nil) != (words == "newer Berth") {
			t.Errorf("%s: a deletion gives %v", words, err)
		}
	}
	s := newStore(t)
	s.options.MakeFS = func(context.Context, string) error { return nil }
	must(t, s.Create(t.Context(), Spec{Name: "a", Size: MinSize}))
	wantError(t, only(t, s).Damage, "no superblock")
}

func TestMoveKeepsWhatTheOtherHas(t *testing.T) {
	from, to := newStore(t, "both", "old"), newStore(t)
	must(t, to.Create(t.Context(), Spec{Name: "both", Size: 2 * MinSize, Block: true}))
	must(t, errors.Join(from.MoveTo(to), from.MoveTo(to)))
	if all, _ := to.List(); len(all) != 2 || all[0].Size != 2*MinSize || all[1].Name != "old" || only(t, from).Name != "both" {
		t.Errorf("the new store has %+v", all)
	}
}

func TestSnapshotIgnoresLaterChanges(t *testing.T) {
	for seed := range uint64(4) {
		s, random, now := newStore(t, "a"), rand.New(rand.NewPCG(seed, 0)), make([]byte, MinSize)
		c := newFixture(t, s).mustAttach("left", "a")
		change := func(times int) {
			for range times {
				at := random.IntN(MinSize - 2*ChunkSize)
				if random.IntN(3) == 0 {
					length := random.IntN(2 * ChunkSize)
					clear(now[at:][:length])
					must(t, c.Discard(int64(at), int64(length)))
				} else {
					data := bytes.Repeat([]byte{byte(1 + random.IntN(255))}, 1+random.IntN(64<<10))
					copy(now[at:], data)
					must(t, c.Write(data, int64(at)))
				}
			}
			must(t, c.Flush())
		}
		change(12)
		snapshot, err := s.Snapshot()
		must(t, err)
		want, got := bytes.Clone(now), make([]byte, MinSize)
		change(6)
		must(t, snapshot.Images[0].Each(func(offset int64, data []byte) error {
			if copy(got[offset:], data); bytes.Count(data, []byte{0}) == len(data) {
				t.Errorf("seed %d: the chunk at %d is all zeros", seed, offset)
			}
			change(2)
			return nil
		}))
		snapshot.Close()
		live, err := os.ReadFile(s.dir("a").disk())
		if err != nil || !bytes.Equal(got, want) || !bytes.Equal(live, now) {
			t.Errorf("seed %d: the snapshot is right: %v; the disk is right: %v (%v)", seed, bytes.Equal(got, want), bytes.Equal(live, now), err)
		}
	}
}
