package link

import (
	"encoding/binary"
	"net"
	"syscall"

	"golang.org/x/net/ipv4"
	"golang.org/x/sys/unix"
)

const (
	// runsPerRead is how many runs one system call may return.
	runsPerRead = 8
	maxRun      = 1 << 16
	// maxControl has room for a run's packet size, its ECN bits and its destination.
	maxControl = 128
)

// trySetting sets an option that only makes a socket faster, so a kernel may refuse it.
func trySetting(socket syscall.Conn, level, option, value int) {
	if raw, err := socket.SyscallConn(); err == nil {
		_ = raw.Control(func(fd uintptr) { _ = unix.SetsockoptInt(int(fd), level, option, value) })
	}
}

// limitUnsent keeps megabytes of a busy stream from waiting in a TCP socket, ahead of the other streams.
// It does not limit what is in flight.
func limitUnsent(conn net.Conn) {
	if socket, ok := conn.(syscall.Conn); ok {
		trySetting(socket, unix.IPPROTO_TCP, unix.TCP_NOTSENT_LOWAT, maxBacklog)
	}
}

// listenUDP opens a socket for QUIC. quic-go sends with the kernel's offload (GSO) by itself, but does not receive with it (GRO).
func listenUDP(network string, at *net.UDPAddr) (net.PacketConn, error) {
	conn, err := net.ListenUDP(network, at)
	if err != nil {
		return nil, err
	}
	trySetting(conn, unix.IPPROTO_UDP, unix.UDP_GRO, 1)
	s := &runSocket{UDPConn: conn, batches: ipv4.NewPacketConn(conn), space: make([]ipv4.Message, runsPerRead)}
	for i := range s.space {
		s.space[i] = ipv4.Message{Buffers: [][]byte{make([]byte, maxRun)}, OOB: make([]byte, maxControl)}
	}
	return s, nil
}

// A runSocket gets runs from the kernel: packets of one sender that have crossed the network stack as one. All of a run's
// packets have the same size, but the last may be shorter. Only ReadBatch takes them apart, and quic-go reads by nothing else.
type runSocket struct {
	*net.UDPConn
	batches *ipv4.PacketConn
	space   []ipv4.Message
	// runs is the part of space that is not handed out yet, apart from the first offset bytes.
	runs   []ipv4.Message
	offset int
}

// ReadBatch puts one packet into each message's first buffer, and waits only if it has none. It is for one goroutine.
func (s *runSocket) ReadBatch(packets []ipv4.Message, flags int) (count int, err error) {
	if len(s.runs) == 0 {
		n, err := s.batches.ReadBatch(s.space, flags)
		if err != nil {
			return 0, err
		}
		s.runs = s.space[:n]
	}
	for ; count < len(packets) && len(s.runs) > 0; count++ {
		run, packet := &s.runs[0], &packets[count]
		control := run.OOB[:run.NN]
		end := min(s.offset+packetSize(control), run.N)
		packet.N, packet.NN, packet.Addr = copy(packet.Buffers[0], run.Buffers[0][s.offset:end]), copy(packet.OOB, control), run.Addr
		if s.offset = end; end == run.N {
			s.runs, s.offset = s.runs[1:], 0
		}
	}
	return count, nil
}

// packetSize reads a run's control messages. A single packet has no size there.
func packetSize(control []byte) int {
	for len(control) > 0 {
		header, body, rest, err := unix.ParseOneSocketControlMessage(control)
		if err != nil {
			break
		}
		if header.Level == unix.IPPROTO_UDP && header.Type == unix.UDP_GRO && len(body) == 4 {
			return int(binary.NativeEndian.Uint32(body))
		}
		control = rest
	}
	return maxRun
}
