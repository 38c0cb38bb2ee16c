//go:build linux

package links

import (
	"context"
	"errors"
	"net"
	"net/netip"
	"slices"
	"sync"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/components/iroh"
	"github.com/berth/berth/components/link"
)

const guestDialTimeout = 30 * time.Second

// A guestStream has a node of its own, since the appliance's may be the guest's relay and cannot dial itself.
type guestStream struct {
	*link.Conn
	close func() error
}

func (s guestStream) Close() error { return s.close() }

// GuestDialer reaches the guests that this appliance rents.
type GuestDialer struct {
	Links   *Links
	Iroh    *iroh.Host
	Objects client.Reader
}

// DialSSH returns a stream to the sshd of a guest whose contract is Held. The stream has a CloseWrite method.
func (d GuestDialer) DialSSH(ctx context.Context, c *api.ComputeContract) (net.Conn, error) {
	ctx, cancel := context.WithTimeout(ctx, guestDialTimeout)
	defer cancel()
	if ticket, err := iroh.ParseTicket(c.Status.Contract.VMAddress); err == nil {
		conn, err := d.Iroh.DialSession(ctx, ticket)
		if err != nil {
			return nil, apierrors.NewServiceUnavailable("reach the guest: " + err.Error())
		}
		return conn, nil
	}
	ticket, err := link.ParseTicket(c.Status.Contract.VMAddress)
	if err != nil {
		return nil, apierrors.NewBadRequest("the guest's address cannot be dialled: " + err.Error())
	}
	var owner api.MarketRequester
	if err := d.Objects.Get(ctx, client.ObjectKey{Namespace: c.Namespace, Name: c.Spec.Requester}, &owner); err != nil {
		return nil, err
	}
	node, err := link.Open(link.Options{Private: d.Links.knownLinks(owner.Spec.Network), Log: d.Links.Log})
	if err != nil {
		return nil, err
	}
	conn, err := node.Dial(ctx, ticket, link.SSHService)
	if err != nil {
		_ = node.Close() // it has carried nothing
		return nil, apierrors.NewServiceUnavailable("reach the guest: " + err.Error())
	}
	return guestStream{conn, sync.OnceValue(func() error { return errors.Join(conn.Close(), node.Close()) })}, nil
}

// knownLinks says which private addresses a guest's ticket may lead to: this machine's own link, its relay,
// and the other machines of the configured market.
func (l *Links) knownLinks(market api.MarketAccess) func(netip.AddrPort) bool {
	var known []netip.AddrPort
	if relay, err := link.ParseTicket(l.Config().Links.Relay); err == nil {
		known = relay.Addrs
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.node != nil {
		known = append(known, l.node.Ticket().Addrs...)
	}
	return func(address netip.AddrPort) bool {
		for _, target := range market.Hosts {
			if host, err := netip.ParseAddrPort(target); err == nil && host.Addr() == address.Addr() && !host.Addr().IsLoopback() {
				return true
			}
		}
		return slices.Contains(known, address)
	}
}
