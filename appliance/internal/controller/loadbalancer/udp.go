//go:build linux

package loadbalancer

import (
	"bytes"
	"errors"
	"math"
	"net"
	"net/netip"
	"sync"
	"time"

	"golang.org/x/net/ipv4"

	"github.com/berth/berth/appliance/internal/nodes/wire"
)

const (
	// flowTimeout is how long a client that sends nothing keeps its pod.
	flowTimeout = 30 * time.Second
	// maxQueued is how many of a client's datagrams wait for the link. Further ones are dropped.
	maxQueued = 16
)

func listenUDP(address string) (*ipv4.PacketConn, error) {
	conn, err := net.ListenPacket("udp4", address)
	if err != nil {
		return nil, err
	}
	socket := ipv4.NewPacketConn(conn)
	// An answer must come from the address that was asked, of which the host may have several.
	if err := socket.SetControlMessage(ipv4.FlagDst, true); err != nil {
		return nil, errors.Join(err, socket.Close())
	}
	return socket, nil
}

// serveUDP gives each client a tunnel to one pod, until the socket is closed.
func (p *port) serveUDP(socket *ipv4.PacketConn) {
	var flows sync.Map
	for buffer := make([]byte, math.MaxUint16); ; {
		n, control, from, err := socket.ReadFrom(buffer)
		if errors.Is(err, net.ErrClosed) {
			return
		} else if err != nil || control == nil {
			continue
		}
		client := from.(*net.UDPAddr).AddrPort()
		if !p.target.Load().admits(client.Addr()) {
			continue
		}
		queue, known := flows.Load(client)
		if !known {
			leave := p.enter()
			if leave == nil {
				continue
			}
			queue = make(chan []byte, maxQueued)
			flows.Store(client, queue)
			go func(queue chan []byte) {
				defer leave()
				defer flows.Delete(client)
				p.carry(socket, client, control.Dst, queue)
			}(queue.(chan []byte))
		}
		select {
		case queue.(chan []byte) <- bytes.Clone(buffer[:n]):
		default:
		}
	}
}

func (p *port) carry(socket *ipv4.PacketConn, client netip.AddrPort, asked net.IP, queue <-chan []byte) {
	tunnel, err := p.dial(p.nodes.DialPodUDP)
	if err != nil {
		return
	}
	defer tunnel.Close()
	ended := make(chan struct{})
	go func() {
		defer close(ended)
		for answer, err := wire.ReadDatagram(tunnel); err == nil; answer, err = wire.ReadDatagram(tunnel) {
			_, _ = socket.WriteTo(answer, &ipv4.ControlMessage{Src: asked}, net.UDPAddrFromAddrPort(client)) // datagrams may be lost
		}
	}()
	for {
		select {
		case datagram := <-queue:
			if errors.Join(tunnel.SetWriteDeadline(time.Now().Add(flowTimeout)), wire.WriteDatagram(tunnel, datagram)) != nil {
				return
			}
		case <-time.After(flowTimeout):
			return
		case <-ended:
			return
		case <-p.ctx.Done():
			return
		}
	}
}
