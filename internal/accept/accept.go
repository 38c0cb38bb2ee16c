// Package accept opens private sockets, and is the loop of a listener.
package accept

import (
	"errors"
	"net"
	"os"
	"time"
)

// Each hands every connection to take, which must not block, until the listener is closed.
func Each(listener net.Listener, take func(net.Conn)) {
	for {
		if conn, err := listener.Accept(); err == nil {
			take(conn)
		} else if errors.Is(err, net.ErrClosed) {
			return
		} else {
			time.Sleep(100 * time.Millisecond) // out of descriptors
		}
	}
}

// ListenUnix opens a unix socket that only one user can connect to, in place of any that a crash has left.
func ListenUnix(path string, user int) (net.Listener, error) {
	if err := os.RemoveAll(path); err != nil {
		return nil, err
	}
	listener, err := net.Listen("unix", path)
	if err != nil {
		return nil, err
	}
	if err := errors.Join(os.Chmod(path, 0o600), os.Chown(path, user, user)); err != nil {
		listener.Close()
		return nil, err
	}
	return listener, nil
}
