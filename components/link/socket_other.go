//go:build !linux

package link

import "net"

func limitUnsent(net.Conn) {}

// listenUDP opens a socket for QUIC.
func listenUDP(network string, at *net.UDPAddr) (net.PacketConn, error) {
	return net.ListenUDP(network, at)
}
