package volume

import (
	"bufio"
	"bytes"
	"encoding/json"
	"errors"
	"io"
	"log/slog"
	"math/rand/v2"
	"net"
	"sync"
	"testing"
	"testing/synctest"
	"time"
)

const testSize = 64 << 10

// A volatileServer has a disk with a cache. A power cut ends its connection, and keeps some of the cache at random.
type volatileServer struct {
	mu            sync.Mutex
	disk, cache   []byte
	random        *rand.Rand
	cutOneIn      int
	cuts, flushes int
	away, revoked bool
	// serving is locked by the present connection.
	serving sync.Mutex
}

func newVolatileServer(seed uint64, cutOneIn int) *volatileServer {
	return &volatileServer{disk: make([]byte, testSize), cache: make([]byte, testSize), random: rand.New(rand.NewPCG(seed, 1)), cutOneIn: cutOneIn}
}

func (s *volatileServer) locked(do func()) {
	s.mu.Lock()
	defer s.mu.Unlock()
	do()
}

func (s *volatileServer) dial() (net.Conn, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.away {
		return nil, errors.New("the link is down")
	}
	near, far := net.Pipe()
	go s.serve(far, s.revoked)
	return near, nil
}

func (s *volatileServer) serve(conn net.Conn, revoked bool) {
	s.serving.Lock()
	defer s.serving.Unlock()
	defer conn.Close()
	in := bufio.NewReader(conn)
	if ReadLine(in, new(Hello)) != nil || json.NewEncoder(conn).Encode(Welcome{Size: testSize, Revoked: revoked}) != nil || revoked {
		return
	}
	for {
		h, err := ReadHeader(in)
		data := make([]byte, h.Length)
		if err == nil && h.Op == Write {
			_, err = io.ReadFull(in, data)
		}
		if err != nil {
			return
		}
		answer, alive := s.perform(h, data)
		if !alive {
			return
		}
		if answer != nil {
			_, _ = conn.Write(answer)
		}
	}
}

func (s *volatileServer) perform(h Header, data []byte) (answer []byte, alive bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	switch h.Op {
	case Write, Discard:
		copy(s.cache[h.Offset:], data)
	case Read:
		answer = append(h.Append(nil), s.cache[h.Offset:][:h.Length]...)
	default:
		s.flushes++
		copy(s.disk, s.cache)
		answer = h.Append(nil)
	}
	if s.away || s.cutOneIn > 0 && s.random.IntN(s.cutOneIn) == 0 {
		for at := 0; at < testSize; at += 512 {
			if s.random.IntN(2) == 0 {
				copy(s.disk[at:at+512], s.cache[at:])
			}
		}
		copy(s.cache, s.disk)
		s.cuts++
		return nil, false
	}
	return answer, true
}

func attach(t *testing.T, s *volatileServer) *Client {
	c, err := Attach(t.Context(), Options{Volume: "v", Session: "s", Dial: s.dial, Log: slog.New(slog.DiscardHandler)})
	must(t, err)
	return c
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// A server that has lost its cache must never be able to acknowledge a flush without the writes before it.
func TestPowerCutsLoseNothing(t *testing.T) {
	for seed := range uint64(10) {
		synctest.Test(t, func(t *testing.T) {
			s, random, want := newVolatileServer(seed, 15), rand.New(rand.NewPCG(seed, 2)), make([]byte, testSize)
			c := attach(t, s)
			for step := range 300 {
				at := random.IntN(testSize - 1)
				part := want[at:][:1+random.IntN(min(4096, testSize-at))]
				switch random.IntN(5) {
				case 0:
					clear(part)
					must(t, c.Discard(int64(at), int64(len(part))))
				case 1:
					got := make([]byte, len(part))
					if must(t, c.Read(got, int64(at))); !bytes.Equal(got, part) {
						t.Fatalf("seed %d, step %d: a read misses an earlier write", seed, step)
					}
				case 2:
					must(t, c.Flush())
					s.locked(func() {
						if !bytes.Equal(s.disk, want) {
							t.Errorf("seed %d, step %d: the disk misses a write that was flushed", seed, step)
						}
					})
				default:
					copy(part, bytes.Repeat([]byte{byte(step)}, len(part)))
					must(t, c.Write(part, int64(at)))
				}
			}
			must(t, c.Detach())
			if s.cuts < 5 {
				t.Errorf("seed %d had only %d power cuts", seed, s.cuts)
			}
		})
	}
}

func TestIOWaitsUntilTheSessionEnds(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := newVolatileServer(1, 0)
		c := attach(t, s)
		s.locked(func() { s.away = true })
		written, ended := 0, make(chan error, 2)
		go func() {
			var err error
			for ; err == nil; written++ {
				err = c.Write(make([]byte, testSize), 0)
			}
			ended <- err
		}()
		go func() { ended <- c.Read(make([]byte, 1), 0) }()
		time.Sleep(10 * time.Minute)
		if synctest.Wait(); len(ended) > 0 || written > maxUnflushed/testSize {
			t.Fatalf("with the server away, %d calls have ended and %d writes are held", len(ended), written)
		}
		s.locked(func() { s.away, s.revoked = false, true })
		for _, err := range []error{<-ended, <-ended, c.Flush(), c.Err()} {
			if !errors.Is(err, ErrRevoked) {
				t.Errorf("got %v, want %v", err, ErrRevoked)
			}
		}
	})
}

func TestFlushesAreSpared(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := newVolatileServer(1, 0)
		c := attach(t, s)
		must(t, errors.Join(c.Flush(), c.Write([]byte("a"), 0), c.Flush(), c.Flush(), c.Write([]byte("b"), 0)))
		time.Sleep(time.Minute)
		s.locked(func() {
			if s.flushes != 2 || s.disk[0] != 'b' {
				t.Errorf("the server had %d flushes and its disk has %q, want one that was asked for, one by the client itself, and b", s.flushes, s.disk[0])
			}
		})
		if c.Write([]byte("ab"), testSize-1) == nil || c.Read(make([]byte, 1), -1) == nil {
			t.Error("I/O outside the volume was queued, which the server would refuse for good")
		}
		must(t, c.Detach())
	})
}
