package link

import (
	"bytes"
	"crypto/rand"
	"errors"
	"io"
	"net"
	"net/netip"
	"os"
	"testing"
	"time"

	"github.com/multiformats/go-multiaddr"
)

func onEachRoute(t *testing.T, test func(t *testing.T, node, appliance *Node)) {
	t.Parallel()
	for _, r := range routes() {
		t.Run(r.name, func(t *testing.T) {
			t.Parallel()
			node, appliance := r.connect(t)
			test(t, node, appliance)
		})
	}
}

func TestUnreadStreamHoldsUpNoOther(t *testing.T) {
	onEachRoute(t, func(t *testing.T, node, appliance *Node) {
		serveEcho(t, appliance)
		unread, _ := streams(t, node, appliance)()
		_ = unread.SetWriteDeadline(time.Now().Add(200 * time.Millisecond))
		if failure, ok := errors.AsType[net.Error](flood(unread)); !ok || !failure.Timeout() {
			t.Errorf("a write past its deadline gives %v", failure)
		}
		exchange(t, node, appliance.Ticket(), 2<<20)
	})
}

func TestCloseDeliversItsDataAndStopsTheOtherWriter(t *testing.T) {
	onEachRoute(t, func(t *testing.T, node, appliance *Node) {
		near, far := streams(t, node, appliance)()
		sent := make([]byte, 100<<10)
		rand.Read(sent)
		_, err := far.Write(sent)
		if err = errors.Join(err, far.Close()); err != nil {
			t.Fatal(err)
		}
		_ = near.SetDeadline(time.Now().Add(patience))
		if err := flood(near); errors.Is(err, os.ErrDeadlineExceeded) || os.IsTimeout(err) {
			t.Fatalf("the writer was left waiting: %v", err)
		}
		if got, err := io.ReadAll(near); err != nil || !bytes.Equal(got, sent) {
			t.Errorf("%d of %d bytes arrived: %v", len(got), len(sent), err)
		}
	})
}

func TestWritersWaitForTheBacklog(t *testing.T) {
	t.Parallel()
	var b backlog
	b.add(maxBacklog - 1)
	if b.full() != nil {
		t.Fatal("a writer waits although there is room")
	}
	b.add(1)
	shrunk := b.full()
	if shrunk == nil {
		t.Fatal("a writer does not wait at the limit")
	}
	_, _ = frameConn{discarding{}, &b}.Write(make([]byte, frameHeader+1))
	select {
	case <-shrunk:
	default:
		t.Error("a writer still waits after a frame has left")
	}
}

type discarding struct{ net.Conn }

func (discarding) Write(data []byte) (int, error) { return len(data), nil }

func TestOrderOfDials(t *testing.T) {
	t.Parallel()
	private, public := netip.MustParseAddrPort("192.168.1.2:7"), netip.MustParseAddrPort("11.0.1.2:7")
	circuit := multiaddr.StringCast("/p2p/" + Key{}.id().String() + "/p2p-circuit")
	for _, want := range [][]multiaddr.Multiaddr{
		{tcpAddr(private), quicAddr(private), circuit},
		{quicAddr(public), tcpAddr(public), circuit},
		{quicAddr(public), quicAddr(private), circuit},
	} {
		delays := map[string]time.Duration{}
		for _, dial := range rankDials([]multiaddr.Multiaddr{want[2], want[1], want[0]}) {
			delays[dial.Addr.String()] = dial.Delay
		}
		if first, second, third := delays[want[0].String()], delays[want[1].String()], delays[want[2].String()]; first != 0 || second <= first || third <= second {
			t.Errorf("the dials start at %v, want the order %v", delays, want)
		}
	}
}

func TestPrivateAddressIsDialledByQUICWithoutTCP(t *testing.T) {
	t.Parallel()
	server := open(t, Options{Listen: loopback()})
	serveEcho(t, server)
	server.host.Network().(interface{ ListenClose(...multiaddr.Multiaddr) }).ListenClose(tcpAddr(server.options.Listen))
	if got := exchange(t, caller(t, server), server.Ticket(), 1).Conn().RemoteMultiaddr(); !got.Equal(quicAddr(server.options.Listen)) {
		t.Errorf("the connection leads to %s", got)
	}
}
