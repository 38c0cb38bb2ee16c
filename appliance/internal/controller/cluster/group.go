//go:build linux

package cluster

import (
	"context"
	"errors"
	"fmt"
	"net"
	"strconv"
	"sync/atomic"
	"time"

	"github.com/berth/berth/appliance/internal/apiproxy"
)

// This file has what differs on an appliance of a group.

var errNoLease = errors.New("this appliance's lease has expired, since it cannot reach the group's database")

// A leaseGuard stops a cluster from serving when the lease under which it was found to be this appliance's expires.
type leaseGuard struct {
	proxy *apiproxy.Proxy
	// lease is nil if another appliance runs the cluster. The store reads it for each write.
	lease atomic.Pointer[context.Context]
	stop  func() bool
}

func (g *leaseGuard) set(lease context.Context) {
	if last := g.lease.Swap(&lease); last == nil || *last != lease {
		g.stop = context.AfterFunc(lease, g.refuseIfExpired)
	}
}

func (g *leaseGuard) valid() bool {
	lease := g.lease.Load()
	return lease != nil && (*lease).Err() == nil
}

func (g *leaseGuard) refuseIfExpired() {
	if !g.valid() {
		g.proxy.Refuse(errNoLease.Error() + ": try another")
		g.proxy.Drain(0)
	}
}

func (g *leaseGuard) stopWatching() {
	if g.stop != nil {
		g.stop()
	}
}

// relay is the whole reconcile of a cluster that another appliance runs.
func relay(ctx context.Context, s *scope) error {
	if !s.holder.Alive {
		s.status.requeue(time.Second)
	}
	if s.placement.NotifyHolder {
		if err := s.options.Placement.Notify(ctx, s.cluster.DeepCopy()); err != nil {
			return fmt.Errorf("tell the appliance that runs the cluster now: %w", err)
		}
	}
	err := relayConnections(ctx, s)
	s.hosted.ListenErr.Store(&err)
	return errors.Join(err, readQuota(ctx, s))
}

// relayConnections waits until the holder has given the cluster its port and its keys.
func relayConnections(ctx context.Context, s *scope) error {
	endpoint := s.hosted.Endpoint
	to := func(port int) string { return net.JoinHostPort(s.holder.Address, strconv.Itoa(port)) }
	if now := endpoint.Listening(); now != nil && now.RelayTo == to(now.Port) {
		return nil
	}
	record, err := s.options.Records.Instance(ctx, s.instance.ID)
	if err != nil || record.Identity == nil {
		return err
	}
	identity, err := s.options.Host.Identity(ctx, &record)
	if err != nil {
		return err
	}
	return endpoint.Relay(record.Port, identity, to(record.Port))
}
