//go:build linux

package mesh

import (
	"bufio"
	"bytes"
	"encoding/binary"
	"net/netip"
	"testing"

	"golang.org/x/net/ipv4"
	"golang.org/x/sys/unix"
)

func ipPacket(from, to string, protocol int, payload []byte) packet {
	header, _ := (&ipv4.Header{
		Version: 4, Len: ipHeaderSize, TotalLen: ipHeaderSize + len(payload), TTL: 64, Protocol: protocol,
		Src: netip.MustParseAddr(from).AsSlice(), Dst: netip.MustParseAddr(to).AsSlice(),
	}).Marshal()
	sum := 0
	for i := 0; i < len(header); i += 2 {
		sum += int(binary.BigEndian.Uint16(header[i:]))
	}
	binary.BigEndian.PutUint16(header[10:], ^uint16(sum%0xffff))
	return append(append(make(packet, offloadSize), header...), payload...)
}

func datagram(from, to string, port uint16) packet {
	return ipPacket(from, to, unix.IPPROTO_UDP, []byte{0, 9, byte(port >> 8), byte(port), 0, 8, 0, 0})
}

// segments returns a packet that stands for several TCP segments.
func segments() packet {
	p := ipPacket("10.42.2.5", "10.42.1.5", unix.IPPROTO_TCP, make([]byte, 120))
	copy(p, []byte{unix.VIRTIO_NET_HDR_F_NEEDS_CSUM, unix.VIRTIO_NET_HDR_GSO_TCPV4, 40, 0, 50, 0, ipHeaderSize, 0, tcpChecksumAt, 0})
	return p
}

func ranges() (from, to netip.Prefix) {
	return netip.MustParsePrefix("10.42.2.0/24"), netip.MustParsePrefix("10.42.1.0/24")
}

func TestMalformedPackets(t *testing.T) {
	if reason, refused := segments().refusal(ranges()); refused {
		t.Fatalf("a sound packet is refused as %s", reason)
	}
	for name, changes := range map[string]map[int]byte{
		"unknown flag": {0: 5}, "segments without a sum": {0: 0}, "UDP segments": {1: unix.VIRTIO_NET_HDR_GSO_UDP},
		"headers beyond the end": {3: 1}, "tiny segments": {4: 1}, "TCP's sum elsewhere": {8: 6},
		"sum on the source": {1: 0, 6: 0, 8: 12}, "sum beyond the end": {1: 0, 9: 1},
		"IPv6": {offloadSize: 0x65}, "options": {offloadSize: 0x46}, "wrong length": {offloadSize + 3: 20}, "not TCP": {offloadSize + 9: unix.IPPROTO_UDP},
	} {
		p := segments()
		for at, value := range changes {
			p[at] = value
		}
		if reason, refused := p.refusal(ranges()); !refused || reason != dropMalformed {
			t.Errorf("%s: refused %t, as %s", name, refused, reason)
		}
	}
}

func FuzzFrames(f *testing.F) {
	two := appendFrame(appendFrame(nil, segments()), datagram("10.42.2.5", "10.42.1.1", 53))
	for _, seed := range [][]byte{nil, two, two[:len(two)-1], make([]byte, 30), bytes.Repeat([]byte{0xff}, maxFrame)} {
		f.Add(seed)
	}
	from, to := ranges()
	f.Fuzz(func(t *testing.T, stream []byte) {
		var again []byte
		frames := bufio.NewReaderSize(bytes.NewReader(stream), maxFrame)
		for p, err := readFrame(frames); err == nil; p, err = readFrame(frames) {
			again = appendFrame(again, p)
			if _, refused := p.refusal(from, to); refused {
				continue
			}
			header, err := ipv4.ParseHeader(p.ip())
			must(t, err)
			if header.TotalLen != len(p.ip()) || len(header.Options) > 0 ||
				!from.Contains(netip.MustParseAddr(header.Src.String())) || !to.Contains(netip.MustParseAddr(header.Dst.String())) {
				t.Errorf("%v was let through", header)
			}
		}
		rest, cut := bytes.CutPrefix(stream, again)
		if !cut || len(rest) >= lengthSize && len(rest) >= lengthSize+offloadSize+int(binary.BigEndian.Uint16(rest)) {
			t.Errorf("the frames that were read make up %d of %d bytes, or other bytes", len(again), len(stream))
		}
	})
}
