//go:build linux

package hosting

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"time"

	"golang.org/x/sys/unix"

	"github.com/berth/berth/netns"
)

// Member is the daemon's hold on a member that runs inside an apiserver's process. Its methods are those of a process.
type Member struct {
	pid  int
	conn *net.UnixConn
	done chan struct{}
	err  error
}

// Attach sends a request to the apiserver that has a process id. It returns nil if the member does not run there afterwards:
// if that is one of upstream's programs, or has run the member before. The log is needed only for a start.
func Attach(pid int, request Request, log *os.File) (*Member, error) {
	conn, err := dial(pid)
	if errors.Is(err, unix.ECONNREFUSED) {
		return nil, nil
	} else if err != nil {
		return nil, fmt.Errorf("reach the apiserver's process: %w", err)
	}
	var word string
	if err = errors.Join(conn.SetDeadline(time.Now().Add(answerTimeout)), send(conn, request, log)); err == nil {
		word, err = readWord(conn)
	}
	if err = errors.Join(err, conn.SetDeadline(time.Time{})); err != nil || word != wordRunning {
		conn.Close()
		if err != nil {
			return nil, fmt.Errorf("ask the apiserver's process for %s: %w", request.Member, err)
		}
		return nil, nil
	}
	m := &Member{pid: pid, conn: conn, done: make(chan struct{})}
	go func() {
		defer close(m.done)
		defer conn.Close()
		if word, _ := readWord(conn); word != "" {
			m.err = errors.New(word)
		}
	}()
	return m, nil
}

func dial(pid int) (*net.UnixConn, error) {
	namespace, err := netns.OfProcess(pid)
	if err != nil {
		return nil, err
	}
	defer namespace.Close()
	return dialIn(namespace, address(pid))
}

// ID returns that of the apiserver's process.
func (m *Member) ID() int { return m.pid }

// Done is closed when the member has ended.
func (m *Member) Done() <-chan struct{} { return m.done }

// Alive reports whether the member still runs.
func (m *Member) Alive() bool {
	select {
	case <-m.done:
		return false
	default:
		return true
	}
}

// Wait returns once the member has ended, with the cause if it has failed.
func (m *Member) Wait(ctx context.Context) error {
	select {
	case <-m.done:
		return m.err
	case <-ctx.Done():
		return context.Cause(ctx)
	}
}

// Stop ends the member whatever the signal. One that outlasts the grace period writes nothing more, and is let go.
func (m *Member) Stop(_ unix.Signal, grace time.Duration) error {
	_, _ = io.WriteString(m.conn, wordStop) // it fails if the member has ended
	select {
	case <-m.done:
	case <-time.After(grace):
		m.conn.Close()
		<-m.done
	}
	return nil
}
