// Package tcpmss keeps TCP working on a path that drops large packets and does not say so, as many tunnels do.
// It builds everywhere, and acts on Linux.
package tcpmss

import (
	"context"
	"errors"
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
func Listen(address string) (net.Listener, error) { return listen(address, Control) }

// ListenBeside is Listen for a port that another such listener of the same user may have too. Of one on every address and one on a
// single address, the second gets that address's connections.
func ListenBeside(address string) (net.Listener, error) {
	return listen(address, func(network, address string, conn syscall.RawConn) error {
		return errors.Join(Control(network, address, conn), conn.Control(sharePort))
	})
}

func listen(address string, control func(string, string, syscall.RawConn) error) (net.Listener, error) {
	config := net.ListenConfig{Control: control}
	// A socket of that kind has no such option.
	config.SetMultipathTCP(false)
	return config.Listen(context.Background(), "tcp", address)
}
