//go:build linux

package mesh

import (
	"bufio"
	"encoding/binary"
	"math"
	"net/netip"

	"golang.org/x/sys/unix"
)

// A frame is the length of an IP packet in two big-endian bytes, the kernel's offload header, and the IP packet.
const (
	lengthSize = 2
	// offloadSize is that of struct virtio_net_hdr, which is little-endian on every architecture that a node may have.
	offloadSize = 10
	maxPacket   = math.MaxUint16
	maxFrame    = lengthSize + offloadSize + maxPacket

	ipHeaderSize  = 20
	tcpHeaderSize = 20
	tcpChecksumAt = 16
	// minSegment is the least that Linux puts in a TCP segment when it has more to send.
	minSegment = 8
)

// A packet is what the device reads and writes: an offload header and an IP packet.
type packet []byte

func appendFrame(frames []byte, p packet) []byte {
	return append(binary.BigEndian.AppendUint16(frames, uint16(len(p.ip()))), p...)
}

// readFrame returns the next packet, which is unchecked and valid until the next read. The reader must hold maxFrame.
func readFrame(r *bufio.Reader) (packet, error) {
	length, err := r.Peek(lengthSize)
	if err != nil {
		return nil, err
	}
	frame, err := r.Peek(lengthSize + offloadSize + int(binary.BigEndian.Uint16(length)))
	if err != nil {
		return nil, err
	}
	_, err = r.Discard(len(frame))
	return frame[lengthSize:], err
}

func (p packet) ip() []byte { return p[offloadSize:] }

// isIPv4 reports whether p is one whole IPv4 packet, so that it has addresses and fits a frame.
func (p packet) isIPv4() bool {
	return len(p) >= offloadSize+ipHeaderSize && p.ip()[0]>>4 == 4 && int(binary.BigEndian.Uint16(p.ip()[2:])) == len(p.ip())
}

func (p packet) source() netip.Addr      { return netip.AddrFrom4([4]byte(p.ip()[12:])) }
func (p packet) destination() netip.Addr { return netip.AddrFrom4([4]byte(p.ip()[16:])) }

// refusal says why a packet may not pass from one range into another.
func (p packet) refusal(from, to netip.Prefix) (reason dropReason, refused bool) {
	switch {
	// IP options could name a further destination.
	case !p.isIPv4() || int(p.ip()[0]&0xf)*4 != ipHeaderSize || !p.offloadIsSound():
		return dropMalformed, true
	case !from.Contains(p.source()):
		return dropSource, true
	case !to.Contains(p.destination()):
		return dropDestination, true
	}
	return 0, false
}

// offloadIsSound reports whether the header asks only for what a peer's device offers. Above all, the checksum that the
// kernel is to fill in must not land on the addresses that were checked.
func (p packet) offloadIsSound() bool {
	field := func(at int) int { return int(binary.LittleEndian.Uint16(p[at:])) }
	flags, segmentation, headers, segment, sumFrom, sumAt := p[0], p[1], field(2), field(4), field(6), field(8)
	ip, needsSum := p.ip(), flags&unix.VIRTIO_NET_HDR_F_NEEDS_CSUM != 0
	if flags&^(unix.VIRTIO_NET_HDR_F_NEEDS_CSUM|unix.VIRTIO_NET_HDR_F_DATA_VALID) != 0 || headers > len(ip) ||
		needsSum && (sumFrom < ipHeaderSize || sumFrom+sumAt+2 > len(ip)) {
		return false
	}
	return segmentation == unix.VIRTIO_NET_HDR_GSO_NONE ||
		segmentation == unix.VIRTIO_NET_HDR_GSO_TCPV4 && ip[9] == unix.IPPROTO_TCP && len(ip) > ipHeaderSize+tcpHeaderSize &&
			needsSum && sumFrom == ipHeaderSize && sumAt == tcpChecksumAt && segment >= minSegment
}
