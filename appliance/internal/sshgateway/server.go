//go:build linux

package sshgateway

import (
	"context"
	"net"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/crypto/ssh"
	"golang.org/x/net/netutil"
	"k8s.io/apimachinery/pkg/types"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/appliance/internal/gateway/service"
	"github.com/berth/berth/components/atproto/xrpc"
	"github.com/berth/berth/internal/accept"
	"github.com/berth/berth/internal/tcpmss"
)

const (
	maxConnections = 4096
	// maxPerAddress also bounds the connections of one account that hold no VM.
	maxPerAddress = 64
	loginTimeout  = 30 * time.Second
)

// A server is one SshGateway's. Only Servers calls listen and Close.
type server struct {
	Options
	namespace string
	spec      atomic.Pointer[api.SSHGatewaySpec]
	hostKey   ssh.Signer
	rentals   *rentals
	// arrivals and open limit the connections of each address.
	arrivals *xrpc.Limiter
	open     service.OpenCounter

	life     context.Context
	end      context.CancelFunc
	running  sync.WaitGroup
	listener net.Listener
	// listening is the spec's address for listener.
	listening string
}

func newServer(options Options, g *api.SshGateway, hostKey ssh.Signer) *server {
	options.Log = options.Log.With("gateway", g.Namespace+"/"+g.Name)
	s := &server{
		Options: options, namespace: g.Namespace, hostKey: hostKey, arrivals: xrpc.NewLimiter(1, 30),
		rentals: &rentals{Options: options, owner: g.UID, uses: map[types.NamespacedName]*use{}},
	}
	s.life, s.end = context.WithCancel(context.Background())
	return s
}

func (s *server) gateway() *service.Service {
	return s.Service(types.NamespacedName{Namespace: s.namespace, Name: s.spec.Load().Gateway})
}

func (s *server) idleTimeout() time.Duration {
	if given := s.spec.Load().IdleTimeout; given != nil {
		return given.Duration
	}
	return 5 * time.Minute
}

func (s *server) maxAccounts() int64 { return s.spec.Load().MaxAccounts.Or(64) }

// listen moves to an address, and leaves the connections that exist.
func (s *server) listen(address string) (port int, err error) {
	if s.listening != address {
		s.stopListening()
		listener, err := tcpmss.Listen(address)
		if err != nil {
			return 0, err
		}
		s.listener, s.listening = netutil.LimitListener(listener, maxConnections), address
		accepting := s.listener
		s.running.Go(func() {
			accept.Each(accepting, func(conn net.Conn) { s.running.Go(func() { s.serve(conn) }) })
		})
	}
	return s.listener.Addr().(*net.TCPAddr).Port, nil
}

func (s *server) stopListening() {
	if s.listener != nil {
		_ = s.listener.Close() // nothing is left to do about it
	}
	s.listener, s.listening = nil, ""
}

func (s *server) Close() {
	s.stopListening()
	s.end()
	s.running.Wait()
}

func (s *server) serve(conn net.Conn) {
	defer conn.Close()
	ctx, cancel := context.WithTimeout(s.life, maxLife)
	defer cancel()
	address, _, _ := net.SplitHostPort(conn.RemoteAddr().String())
	if !s.open.Take(ctx, address, maxPerAddress) || s.arrivals.Admit(address) != nil {
		return
	}
	defer context.AfterFunc(ctx, func() { _ = conn.Close() })()
	slow := time.AfterFunc(loginTimeout, cancel)
	who := &login{server: s}
	user, channels, requests, err := ssh.NewServerConn(conn, who.config(ctx))
	if slow.Stop(); err != nil {
		return
	}
	s.Log.Info("an account logged in over SSH", "account", who.did, "from", address)
	go ssh.DiscardRequests(requests)
	(&connection{server: s, user: user, did: who.did}).serve(ctx, channels)
}
