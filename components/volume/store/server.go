//go:build linux

package store

import (
	"bufio"
	"encoding/json"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"os"
	"slices"
	"sync"
	"syscall"
	"time"

	"golang.org/x/time/rate"

	"github.com/berth/berth/components/volume"
)

const (
	helloTimeout = 10 * time.Second
	maxSession   = 64
	// rateBurst lets a quiet cluster use some of its rate at once.
	rateBurst = 8 * volume.MaxData
	// helloCost is what a new connection counts as against the rate, since it costs a flush.
	helloCost = volume.MaxData
)

var (
	errNotServing = errors.New("the appliance is not serving the cluster's volumes now")
	errRevoked    = errors.New("the session is over")
)

// Access is the right to serve a store.
type Access struct {
	// Held reports whether this appliance still runs the cluster. It is asked before each request.
	Held func() bool
	// Rate is how many bytes all volumes together may read and write in a second.
	Rate int64
	Log  *slog.Logger
}

// Server lets one node at a time use each volume of a store. It serves nothing until Start, and is safe for concurrent use.
type Server struct {
	Store *Store

	limiter *rate.Limiter
	mu      sync.Mutex
	access  *Access
	users   map[string][]string
	// connections has the last one of each volume, which may have ended.
	connections map[string]*connection
}

// NewServer returns the server of a store, which must have no other.
func NewServer(store *Store) *Server {
	return &Server{Store: store, limiter: rate.NewLimiter(rate.Inf, rateBurst), connections: map[string]*connection{}}
}

// Start can be repeated, and then replaces the rate.
func (s *Server) Start(access Access) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.access = &access
	s.limiter.SetLimit(rate.Limit(access.Rate))
}

// Stop returns once nothing is written any more. The sessions go on after the next Start, also in another daemon.
func (s *Server) Stop() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.access, s.users = nil, nil
	for name := range s.connections {
		s.disconnect(name)
	}
}

// Allow replaces the list of the nodes that may attach each volume. It ends no session.
func (s *Server) Allow(users map[string][]string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.users = users
}

// disconnect waits for the connection's last write, which could otherwise land on top of its successor's.
func (s *Server) disconnect(name string) {
	if c := s.connections[name]; c != nil {
		c.stop()
		<-c.done
		delete(s.connections, name)
	}
}

// Revoke ends a node's session for good, if it has one. From its return on that node cannot write, whatever it believes.
func (s *Server) Revoke(name, node string) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	_, err := s.Store.update(name, func(r *record) error {
		if r.Node == node {
			r.Node, r.Session = "", ""
		}
		return nil
	})
	if c := s.connections[name]; c != nil && c.node == node {
		s.disconnect(name)
	}
	return err
}

// Grow gives a volume a larger size, which its node learns with the next flush.
func (s *Server) Grow(name string, size int64) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if err := s.Store.grow(name, size); err != nil {
		return fmt.Errorf("grow the volume %s: %w", name, err)
	}
	if c := s.connections[name]; c != nil {
		c.size.Store(max(size, c.size.Load()))
	}
	return nil
}

// Status is a volume with what its server knows.
type Status struct {
	Info
	// Connected is true while its node has a connection, and WrittenAt is when that last changed it.
	Connected bool
	WrittenAt time.Time
	// Stalled says why its node's I/O waits, if the appliance's disk is the cause.
	Stalled error
}

// List returns the volumes in the order of their names.
func (s *Server) List() (volumes []Status, err error) {
	all, err := s.Store.List()
	if len(all) == 0 {
		return nil, err
	}
	noRoom := s.Store.CheckRoom()
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, info := range all {
		status := Status{Info: info}
		if c := s.connections[info.Name]; c != nil && info.Node != "" {
			status.Connected, status.WrittenAt, status.Stalled = c.state()
		}
		if noRoom != nil && info.Node != "" {
			status.Stalled = noRoom
		}
		volumes = append(volumes, status)
	}
	return volumes, nil
}

// Serve serves a connection from a node whose name the caller has proved, and closes it.
func (s *Server) Serve(conn net.Conn, node string) {
	defer conn.Close()
	_ = conn.SetDeadline(time.Now().Add(helloTimeout)) // the read fails too
	in := bufio.NewReader(conn)
	var hello volume.Hello
	if volume.ReadLine(in, &hello) != nil {
		return
	}
	c, welcome, err := s.admit(conn, node, hello)
	if err != nil {
		welcome = volume.Welcome{Refusal: fmt.Sprintf("volume %.63s: %.400v", hello.Volume, err), Revoked: errors.Is(err, errRevoked)}
		_ = json.NewEncoder(conn).Encode(welcome) // the node may have gone
		return
	}
	c.serve(in, welcome)
}

func (s *Server) admit(conn net.Conn, node string, hello volume.Hello) (*connection, volume.Welcome, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.access == nil || !s.access.Held() {
		return nil, volume.Welcome{}, errNotServing
	}
	var disk *os.File
	r, err := s.Store.update(hello.Volume, func(r *record) (err error) {
		if err := s.authorize(*r, node, hello); err != nil {
			return err
		}
		r.Node, r.Session, r.Used = node, hello.Session, true
		disk, err = s.Store.dir(r.Name).open(*r, s.Store.writeFlags())
		return err
	})
	if hello.Resume && errors.Is(err, ErrMissing) {
		err = errRevoked
	}
	if err != nil {
		disk.Close() // it may be nil
		return nil, volume.Welcome{}, err
	}
	c := newConnection(s, conn, disk, r)
	if earlier := s.connections[r.Name]; earlier != nil {
		s.disconnect(r.Name)
		c.diskError.Store(earlier.diskError.Load())
	}
	s.connections[r.Name] = c
	return c, volume.Welcome{Size: r.Size, Block: r.Block}, nil
}

func (s *Server) authorize(r record, node string, hello volume.Hello) error {
	switch {
	case hello.Session == "" || len(hello.Session) > maxSession:
		return fmt.Errorf("expected a session of 1 to %d bytes", maxSession)
	case hello.Resume && (r.Node != node || r.Session != hello.Session):
		return errRevoked
	case hello.Resume && hello.Writes:
		return s.Store.CheckRoom()
	case hello.Resume:
		return nil
	case !slices.Contains(s.users[r.Name], node):
		return errors.New("no pod on this node uses it")
	case r.Node != "" && r.Node != node:
		return fmt.Errorf("node %s has it, and a volume is on one node at a time: it moves when its pods there have ended", r.Node)
	}
	return nil
}

func (s *Store) writeFlags() int {
	if s.options.Shared {
		return os.O_RDWR | syscall.O_DSYNC
	}
	return os.O_RDWR
}
