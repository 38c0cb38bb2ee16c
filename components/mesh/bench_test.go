//go:build linux

package mesh

import (
	"io"
	"net"
	"net/netip"
	"testing"
	"time"

	"github.com/vishvananda/netlink"
)

// BenchmarkThroughput runs one TCP connection through the mesh, in turns with one through a veth pair of the same MTU.
// Both nodes and the relay share the machine's cores.
func BenchmarkThroughput(b *testing.B) {
	const size = 64 << 20
	for _, w := range ways() {
		b.Run(w.name, func(b *testing.B) {
			links := w.links(b, w.path)
			one, other := newNode(b, 1, openLink(b, links), usualPace()), newNode(b, 2, openLink(b, links), usualPace())
			introduce(b, one, other)
			client, server := connect(b, one.host, other.host)
			near, far := vethPair(b)
			plainClient, plainServer := connect(b, near, far)
			var meshed, plain time.Duration
			for b.Loop() {
				meshed += pour(b, client, server, size)
				plain += pour(b, plainClient, plainServer, size)
			}
			megabytes := float64(b.N) * size / 1e6
			b.ReportMetric(0, "ns/op")
			b.ReportMetric(megabytes/meshed.Seconds(), "MB/s")
			b.ReportMetric(megabytes/plain.Seconds(), "veth-MB/s")
			b.ReportMetric(plain.Seconds()/meshed.Seconds(), "of-veth")
		})
	}
}

func pour(b *testing.B, from, to net.Conn, size int) time.Duration {
	const chunk = 256 << 10
	out, in, start := make([]byte, chunk), make([]byte, chunk), time.Now()
	must(b, to.SetReadDeadline(start.Add(patience)))
	go func() {
		for range size / chunk {
			_, _ = from.Write(out)
		}
	}()
	for range size / chunk {
		_, err := io.ReadFull(to, in)
		must(b, err)
	}
	return time.Since(start)
}

func vethPair(b *testing.B) (near, far host) {
	near, far = newHost(b, netip.MustParseAddr("192.0.2.1")), newHost(b, netip.MustParseAddr("192.0.2.2"))
	must(b, near.Do(func() error {
		pair := netlink.NewVeth(netlink.NewLinkAttrs())
		pair.Name, pair.PeerName, pair.MTU, pair.PeerNamespace = "plain", "plain", MTU, netlink.NsFd(far.FD())
		return netlink.LinkAdd(pair)
	}))
	for _, h := range []host{near, far} {
		must(b, h.Do(func() error {
			end := &netlink.Device{LinkAttrs: netlink.LinkAttrs{Name: "plain"}}
			if err := netlink.AddrAdd(end, &netlink.Addr{IPNet: &net.IPNet{IP: h.address.AsSlice(), Mask: net.CIDRMask(24, 32)}}); err != nil {
				return err
			}
			return netlink.LinkSetUp(end)
		}))
	}
	return near, far
}
