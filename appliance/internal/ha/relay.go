//go:build linux

package ha

import (
	"context"
	"io"
	"net"
	"time"

	"golang.org/x/net/netutil"

	"github.com/berth/berth/internal/accept"
)

// maxRelayed is a quarter of what a front takes, so that strangers at one appliance leave room for the others.
const maxRelayed = 1024

// Relay stands in for the front of a cluster that another appliance holds. It leaves the TLS unopened, so that front decides everything.
type Relay struct {
	// To is the front's host and port.
	To       string
	listener net.Listener
	life     context.Context
	end      context.CancelFunc
}

// NewRelay passes a listener's connections on until Close.
func NewRelay(listener net.Listener, to string) *Relay {
	r := &Relay{To: to, listener: netutil.LimitListener(listener, maxRelayed)}
	r.life, r.end = context.WithCancel(context.Background())
	go accept.Each(r.listener, r.Receive)
	return r
}

// Receive passes on a connection from another port. The caller limits their number.
func (r *Relay) Receive(client net.Conn) { go r.carry(client) }

func (r *Relay) carry(client net.Conn) {
	defer client.Close()
	front, err := (&net.Dialer{Timeout: 5 * time.Second}).DialContext(r.life, "tcp", r.To)
	if err != nil {
		return
	}
	defer front.Close()
	defer context.AfterFunc(r.life, func() { _, _ = front.Close(), client.Close() })()
	go func() {
		_, _ = io.Copy(front, client)
		_ = front.(*net.TCPConn).CloseWrite() // the other direction ends either way
	}()
	_, _ = io.Copy(client, front)
}

// Close gives up the port and ends every connection.
func (r *Relay) Close() {
	r.end()
	_ = r.listener.Close()
}
