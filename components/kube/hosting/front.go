//go:build linux

package hosting

import (
	"errors"
	"fmt"
	"net"

	"golang.org/x/sys/unix"

	"github.com/berth/berth/netns"
)

// frontAddress has the apiserver's port in it, which tells the two slots of a cluster apart.
func frontAddress(port int) *net.UnixAddr {
	return &net.UnixAddr{Net: "unix", Name: fmt.Sprint("@berth-front-", port)}
}

// ListenFront opens the socket on which the apiserver with a port believes identity headers. Only root gets a connection.
func ListenFront(port int) (net.Listener, error) {
	listener, err := net.ListenUnix("unix", frontAddress(port))
	if err != nil {
		return nil, fmt.Errorf("listen for the API proxy: %w", err)
	}
	return rootOnly{listener}, nil
}

// rootOnly does what a file's mode would do, which an abstract socket lacks.
type rootOnly struct{ *net.UnixListener }

func (l rootOnly) Accept() (net.Conn, error) {
	for {
		conn, err := l.AcceptUnix()
		if err != nil {
			return nil, err
		}
		if belongsTo(conn, 0) {
			return conn, nil
		}
		conn.Close()
	}
}

// DialFront connects to the socket of ListenFront, which must be a user's. It returns nil if the apiserver has none.
func DialFront(namespace *netns.Namespace, port, user int) (net.Conn, error) {
	conn, err := dialIn(namespace, frontAddress(port))
	switch {
	case errors.Is(err, unix.ECONNREFUSED):
		return nil, nil
	case err != nil:
		return nil, fmt.Errorf("reach the apiserver's socket: %w", err)
	case !belongsTo(conn, user):
		conn.Close()
		return nil, errors.New("the apiserver's socket belongs to another user")
	}
	return conn, nil
}
