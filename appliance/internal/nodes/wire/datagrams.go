package wire

import (
	"encoding/binary"
	"io"
	"math"
	"net"
)

// UDPPrefix starts the line of a tunnel that carries datagrams. Each then goes as its length, in two bytes, and its content.
const UDPPrefix = "udp "

// WriteDatagram sends one down a tunnel.
func WriteDatagram(tunnel io.Writer, datagram []byte) error {
	_, err := tunnel.Write(append(binary.BigEndian.AppendUint16(nil, uint16(len(datagram))), datagram...))
	return err
}

// ReadDatagram returns the next from a tunnel.
func ReadDatagram(tunnel io.Reader) ([]byte, error) {
	var length uint16
	if err := binary.Read(tunnel, binary.BigEndian, &length); err != nil {
		return nil, err
	}
	datagram := make([]byte, length)
	_, err := io.ReadFull(tunnel, datagram)
	return datagram, err
}

// JoinDatagrams carries them between a connected socket and a tunnel until either fails, and closes both.
func JoinDatagrams(socket, tunnel net.Conn) {
	defer socket.Close()
	go func() {
		defer tunnel.Close()
		for buffer := make([]byte, math.MaxUint16); ; {
			if n, err := socket.Read(buffer); err != nil || WriteDatagram(tunnel, buffer[:n]) != nil {
				return
			}
		}
	}()
	for {
		datagram, err := ReadDatagram(tunnel)
		if err == nil {
			_, err = socket.Write(datagram)
		}
		if err != nil {
			return
		}
	}
}
