// Package tcpmss keeps TCP working on a path that drops large packets and does not say so, as many tunnels do.
// It builds everywhere, and acts on Linux.
package tcpmss

import (
	"context"
	"net"
	"strings"
	"syscall"
)

// Segment fits into the 1280 bytes that every IPv6 path has to carry.
const Segment = 1220

// Control is for a net.Dialer. Neither end of the connection then sends a larger segment.
func Control(network, _ string, conn syscall.RawConn) error {
	if !strings.HasPrefix(network, "tcp") {
		return nil
	}
	return conn.Control(limitSegments)
}

// Listen opens a TCP port whose connections send small segments.
func Listen(address string) (net.Listener, error) {
	config := net.ListenConfig{Control: Control}
	// A socket of that kind has no such option.
	config.SetMultipathTCP(false)
	return config.Listen(context.Background(), "tcp", address)
}
