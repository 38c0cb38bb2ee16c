// Package accept is the loop of a listener.
package accept

import (
	"errors"
	"net"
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
