//go:build linux

package daemon

import (
	"context"
	"errors"
	"net/netip"
	"slices"
	"sync"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/components/link"
)

const guestDialTimeout = 30 * time.Second

// A guestStream has a node of its own, since the appliance's may be the guest's relay and cannot dial itself.
type guestStream struct {
	*link.Conn
	close func() error
}

func (s guestStream) Close() error { return s.close() }

// dialGuest returns a stream to the sshd of a guest that is held.
func (d *daemon) dialGuest(ctx context.Context, c *api.ComputeContract) (guestStream, error) {
	ticket, err := link.ParseTicket(c.Status.Contract.VMAddress)
	if err != nil {
		return guestStream{}, apierrors.NewBadRequest("the guest's address is an iroh ticket, which Berth cannot dial: give it to dumbpipe")
	}
	var owner api.MarketRequester
	if err := d.objects.Get(ctx, client.ObjectKey{Namespace: c.Namespace, Name: c.Spec.Requester}, &owner); err != nil {
		return guestStream{}, err
	}
	node, err := link.Open(link.Options{Private: d.knownLinks(owner.Spec.Network), Log: d.Log})
	if err != nil {
		return guestStream{}, err
	}
	ctx, cancel := context.WithTimeout(ctx, guestDialTimeout)
	defer cancel()
	conn, err := node.Dial(ctx, ticket, link.SSHService)
	if err != nil {
		_ = node.Close() // it has carried nothing
		return guestStream{}, apierrors.NewServiceUnavailable("reach the guest: " + err.Error())
	}
	return guestStream{conn, sync.OnceValue(func() error { return errors.Join(conn.Close(), node.Close()) })}, nil
}

// knownLinks says which private addresses a guest's ticket may lead to: this machine's own link, its relay,
// and the other machines of the configured market.
func (d *daemon) knownLinks(market api.MarketAccess) func(netip.AddrPort) bool {
	var known []netip.AddrPort
	if relay, err := link.ParseTicket(d.cfg.Load().Links.Relay); err == nil {
		known = relay.Addrs
	}
	d.links.mu.Lock()
	defer d.links.mu.Unlock()
	if d.links.node != nil {
		known = append(known, d.links.node.Ticket().Addrs...)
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
