//go:build linux

package hosting

import (
	"context"
	"fmt"
	"io"
	"net"
	"os"
	"sync"

	"github.com/berth/berth/internal/accept"
)

// Run runs a member with its flags until ctx ends.
type Run func(ctx context.Context, args []string, log io.Writer) error

// A server runs each member at most once, because Kubernetes registers a member's metrics and names for the life of the process.
type server struct {
	members map[string]Run

	mu      sync.Mutex
	started map[string]*running
}

type running struct {
	stop context.CancelFunc
	// ended is closed when the member has ended, and err then says why unless it was stopped.
	ended chan struct{}
	err   error
}

// Serve takes the daemon's requests in the background, for the life of the process.
func Serve(members map[string]Run) error {
	listener, err := net.ListenUnix("unixpacket", address(os.Getpid()))
	if err != nil {
		return fmt.Errorf("listen for the daemon: %w", err)
	}
	s := &server{members: members, started: map[string]*running{}}
	go accept.Each(rootOnly{listener}, func(conn net.Conn) { go s.answer(conn.(*net.UnixConn)) })
	return nil
}

func (s *server) answer(conn *net.UnixConn) {
	defer conn.Close()
	request, log, err := receive(conn)
	if err != nil {
		return
	}
	member := s.find(request, log)
	if member == nil {
		_, _ = io.WriteString(conn, wordRefused) // the daemon may be gone
		return
	}
	_, _ = io.WriteString(conn, wordRunning)
	gone := make(chan struct{})
	go func() {
		if word, _ := readWord(conn); word == wordStop {
			member.stop()
		} else {
			close(gone)
		}
	}()
	select {
	case <-gone:
	case <-member.ended:
		if member.err != nil {
			_, _ = fmt.Fprintf(conn, "%.1000s", member.err)
		}
	}
}

// find returns the member if it runs or can be started, and otherwise nil.
func (s *server) find(request Request, log *os.File) *running {
	s.mu.Lock()
	defer s.mu.Unlock()
	member, run := s.started[request.Member], s.members[request.Member]
	if member == nil && run != nil && log != nil {
		s.started[request.Member] = start(run, request.Args, log)
		return s.started[request.Member]
	}
	if log != nil {
		log.Close()
	}
	if member == nil {
		return nil
	}
	select {
	case <-member.ended:
		return nil
	default:
		return member
	}
}

func start(run Run, args []string, log *os.File) *running {
	ctx, stop := context.WithCancel(context.Background())
	member := &running{stop: stop, ended: make(chan struct{})}
	go func() {
		defer close(member.ended)
		defer stop()
		if err := run(ctx, args, log); err != nil && ctx.Err() == nil {
			member.err = err
			fmt.Fprintln(log, err)
		}
	}()
	return member
}
