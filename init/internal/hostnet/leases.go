package hostnet

import (
	"context"
	"reflect"
	"sync"

	"github.com/berth/berth/init/internal/hostnet/internal/dhcp"
)

// A leaseholder runs a port's client for one version of DHCP. A lease outlasts the client, until it expires.
type leaseholder struct {
	client dhcp.Client
	cancel func() // nil unless the client runs

	mu    sync.Mutex // the client's goroutine writes what follows
	lease *dhcp.Lease
	err   error
}

// sync starts or stops the client. It calls changed after each exchange.
func (h *leaseholder) sync(ctx context.Context, wanted bool, client dhcp.Client, changed func()) {
	if !wanted || !reflect.DeepEqual(client, h.client) {
		h.stop()
	}
	if !wanted || h.cancel != nil {
		return
	}
	ctx, cancel := context.WithCancel(ctx)
	lease, _ := h.leased()
	var running sync.WaitGroup
	running.Go(func() {
		client.Run(ctx, lease, func(lease *dhcp.Lease, err error) {
			h.mu.Lock()
			defer h.mu.Unlock()
			h.lease, h.err = lease, err
			changed()
		})
	})
	h.client, h.cancel = client, func() { cancel(); running.Wait() }
}

func (h *leaseholder) stop() {
	if h.cancel != nil {
		h.cancel()
		h.cancel = nil
	}
}

// leased returns the lease that holds, or else why the last exchange gave none.
func (h *leaseholder) leased() (*dhcp.Lease, error) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.lease == nil || h.lease.Expired() {
		return nil, h.err
	}
	return h.lease, nil
}
