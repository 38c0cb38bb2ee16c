package link

import (
	"bytes"
	"math/rand/v2"
	"net"
	"slices"
	"testing"
	"time"

	"golang.org/x/net/ipv4"
	"golang.org/x/sys/unix"
)

func TestRunsAreTakenApart(t *testing.T) {
	t.Parallel()
	socket, err := listenUDP("udp4", net.UDPAddrFromAddrPort(loopback()))
	if err != nil {
		t.Fatal(err)
	}
	defer socket.Close()
	_ = socket.SetReadDeadline(time.Now().Add(patience))
	sender, err := net.DialUDP("udp4", nil, socket.LocalAddr().(*net.UDPAddr))
	if err != nil {
		t.Fatal(err)
	}
	defer sender.Close()
	source := rand.NewChaCha8([32]byte{})
	random, batch := rand.New(source), make([]ipv4.Message, 5)
	for i := range batch {
		batch[i] = ipv4.Message{Buffers: [][]byte{make([]byte, 1452)}, OOB: make([]byte, maxControl)}
	}
	for range 200 {
		// An empty packet, and one that is too long for QUIC, come before the runs.
		want := [][]byte{{}, make([]byte, 1452)}
		trySetting(sender, unix.IPPROTO_UDP, unix.UDP_SEGMENT, 0)
		_, _ = sender.Write(nil)
		_, _ = sender.Write(make([]byte, 2000))
		for range 3 {
			size := 1 + random.IntN(1452)
			run := make([]byte, 1+random.IntN(12*size))
			_, _ = source.Read(run)
			trySetting(sender, unix.IPPROTO_UDP, unix.UDP_SEGMENT, size)
			if _, err := sender.Write(run); err != nil {
				t.Fatal(err)
			}
			want = slices.AppendSeq(want, slices.Chunk(run, size))
		}
		for len(want) > 0 {
			count, err := socket.(*runSocket).ReadBatch(batch, 0)
			if err != nil || count == 0 || count > len(want) {
				t.Fatalf("%d packets came, with %d to come: %v", count, len(want), err)
			}
			for i, got := range batch[:count] {
				if !bytes.Equal(got.Buffers[0][:got.N], want[i]) || got.Addr.String() != sender.LocalAddr().String() {
					t.Fatalf("got %d bytes from %s, want another packet of %d", got.N, got.Addr, len(want[i]))
				}
			}
			want = want[count:]
		}
	}
}
