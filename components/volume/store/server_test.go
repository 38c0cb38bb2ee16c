//go:build linux

package store

import (
	"bufio"
	"bytes"
	"context"
	"crypto/rand"
	"encoding/json"
	"errors"
	"io"
	"log/slog"
	"math"
	"net"
	"os"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/berth/berth/components/volume"
)

// A fixture serves a store whose volumes a and b the nodes left and right may attach.
type fixture struct {
	t      testing.TB
	server atomic.Pointer[Server]
	lapsed atomic.Bool
}

func newFixture(t testing.TB, s *Store) *fixture {
	f := &fixture{t: t}
	f.restart(s)
	return f
}

func (f *fixture) restart(s *Store) {
	next := NewServer(s)
	next.Start(Access{Held: func() bool { return !f.lapsed.Load() }, Rate: 1 << 40, Log: slog.New(slog.DiscardHandler)})
	next.Allow(map[string][]string{"a": {"left", "right"}, "b": {"left", "right"}})
	if last := f.server.Swap(next); last != nil {
		last.Stop()
	}
}

func (f *fixture) dial(node string) net.Conn {
	near, far := net.Pipe()
	go f.server.Load().Serve(far, node)
	return near
}

// attach tries once. The session ends with the test.
func (f *fixture) attach(node, name string) (*volume.Client, error) {
	once, cancel := context.WithCancel(context.Background())
	cancel()
	c, err := volume.Attach(once, volume.Options{
		Volume: name, Session: rand.Text(), Log: slog.New(slog.DiscardHandler), Dial: func() (net.Conn, error) { return f.dial(node), nil },
	})
	if err == nil {
		f.t.Cleanup(func() { _ = c.Detach() })
	}
	return c, err
}

func (f *fixture) mustAttach(node, name string) *volume.Client {
	f.t.Helper()
	c, err := f.attach(node, name)
	must(f.t, err)
	return c
}

func write(c *volume.Client, text string) error {
	return errors.Join(c.Write([]byte(text), 0), c.Flush())
}

func wantDisk(t *testing.T, s *Store, text string) {
	t.Helper()
	disk, err := os.Open(s.dir("a").disk())
	must(t, err)
	defer disk.Close()
	if got, _ := io.ReadAll(io.LimitReader(disk, int64(len(text)))); string(got) != text {
		t.Errorf("the disk has %q, want %q", got, text)
	}
}

func TestOneWriter(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := newStore(t, "a", "c")
		f := newFixture(t, s)
		for name, words := range map[string]string{"c": "no pod on this node", "b": "not on this appliance", "../instance/a": "not the name"} {
			_, err := f.attach("left", name)
			wantError(t, err, words)
		}
		left := f.mustAttach("left", "a")
		must(t, write(left, "one"))
		_, err := f.attach("right", "a")
		wantError(t, err, "node left has it")
		wantError(t, s.Delete("a"), "node left still has")

		t.Log("a session outlives its server")
		f.restart(s)
		must(t, write(left, "two"))
		_, err = f.attach("right", "a")
		wantError(t, err, "node left has it")

		t.Log("a revoked node cannot write, also after the volume has come back to it")
		must(t, f.server.Load().Revoke("a", "left"))
		right := f.mustAttach("right", "a")
		must(t, errors.Join(write(right, "six"), right.Detach()))
		again := f.mustAttach("left", "a")
		if err := write(left, "old"); !errors.Is(err, volume.ErrRevoked) {
			t.Errorf("the old session's write gives %v", err)
		}
		wantDisk(t, s, "six")

		must(t, f.server.Load().Grow("a", 2*MinSize))
		if size, err := again.Refresh(); size != 2*MinSize || err != nil || again.Write([]byte("end"), size-3) != nil || again.Flush() != nil {
			t.Errorf("the grown volume has %d bytes (%v), or takes no write at its end", size, err)
		}
	})
}

func TestWritesWait(t *testing.T) {
	for cause, set := range map[string]func(f *fixture, s *Store, on bool){
		"the lease has passed": func(f *fixture, _ *Store, on bool) { f.lapsed.Store(on) },
		"the disk is full": func(f *fixture, s *Store, on bool) {
			f.restart(New(Options{Dir: s.options.Dir, KeepFree: map[bool]int64{true: math.MaxInt64}[on]}))
		},
	} {
		synctest.Test(t, func(t *testing.T) {
			s := newStore(t, "a")
			f := newFixture(t, s)
			c := f.mustAttach("left", "a")
			must(t, write(c, "old"))
			set(f, s, true)
			ended := make(chan error, 1)
			go func() { ended <- write(c, "new") }()
			if time.Sleep(time.Minute); len(ended) > 0 {
				t.Fatalf("%s, and a write ends with %v", cause, <-ended)
			}
			wantDisk(t, s, "old")
			if all, _ := f.server.Load().List(); errors.Is(all[0].Stalled, ErrNoRoom) != (cause == "the disk is full") {
				t.Errorf("%s, and the status says %v", cause, all[0].Stalled)
			}
			set(f, s, false)
			must(t, <-ended)
			wantDisk(t, s, "new")
		})
	}
}

func TestRateIsSharedByAClustersVolumes(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := newFixture(t, newStore(t, "a", "b"))
		busy, calm := f.mustAttach("left", "a"), f.mustAttach("left", "b")
		f.server.Load().Start(Access{Held: func() bool { return true }, Rate: 1 << 20})
		began := time.Now()
		for range 20 {
			must(t, busy.Write(make([]byte, 1<<20), 0))
		}
		time.Sleep(time.Second)
		must(t, write(calm, "calm"))
		calmTook := time.Since(began)
		must(t, busy.Flush())
		// The clock is a fake one.
		if busyTook := time.Since(began); busyTook < 12*time.Second || calmTook > 5*time.Second {
			t.Errorf("20 MiB took %s at 1 MiB/s, and the other volume's write %s", busyTook, calmTook)
		}
	})
}

// Whatever a node sends, its volume keeps its size, and the neighbouring volume goes on.
func FuzzRequests(f *testing.F) {
	for _, h := range []volume.Header{
		{Op: volume.Write, Length: 1}, {Op: volume.Write, Offset: MinSize, Length: 1}, {Op: volume.Write, Length: math.MaxUint32},
		{Op: volume.Write, Offset: math.MaxInt64, Length: 1}, {Op: volume.Read, Offset: -1, Length: 1}, {Op: volume.Read, Length: volume.MaxData + 1},
		{Op: volume.Discard, Length: MinSize + 1}, {Op: volume.Flush, Length: 1}, {Op: 99},
	} {
		f.Add(append(h.Append(nil), 'x'))
	}
	s := newStore(f, "a", "b")
	served := newFixture(f, s)
	neighbour := served.mustAttach("left", "b")
	f.Fuzz(func(t *testing.T, requests []byte) {
		conn := served.dial("left")
		defer conn.Close()
		in, welcome := bufio.NewReader(conn), volume.Welcome{}
		must(t, errors.Join(json.NewEncoder(conn).Encode(volume.Hello{Volume: "a", Session: "s"}), volume.ReadLine(in, &welcome)))
		closed := make(chan struct{})
		go func() {
			defer close(closed)
			_, _ = io.Copy(io.Discard, in)
		}()
		_, _ = conn.Write(requests)
		if first, err := volume.ReadHeader(bytes.NewReader(requests)); err == nil && first.Check(MinSize) != nil {
			<-closed
		}
		must(t, write(neighbour, "still here"))
		if info, err := os.Stat(s.dir("a").disk()); err != nil || info.Size() != MinSize || welcome.Size != MinSize {
			t.Errorf("the disk is %v (%v) after %+v", info, err, welcome)
		}
	})
}
