//go:build linux

package agent

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net"
	"net/http"
	"net/netip"
	"os"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	"github.com/berth/berth/appliance/internal/nodes/wire"
	"github.com/berth/berth/components/link"
	"github.com/berth/berth/internal/bounded"
	"github.com/berth/berth/internal/refusal"
)

const (
	dialTimeout = 15 * time.Second
	// clusterOrigin stands in each request's URL. The link decides where the request goes.
	clusterOrigin = "http://cluster"
)

// A daemon is the node's way to its cluster.
type daemon struct {
	link *link.Node
	http *http.Client
	// relay is where all nodes of the cluster have their place.
	relay  link.Peer
	ticket atomic.Pointer[link.Ticket]
	// nearby has the addresses of other nodes that may be dialled although they are not public.
	nearby atomic.Pointer[[]netip.AddrPort]
}

// reach returns a ticket as this machine must dial it.
func (id *identity) reach(ctx context.Context, text string) (link.Ticket, error) {
	ticket, err := link.ParseTicket(text)
	if id.Local {
		ticket.Addrs = []netip.AddrPort{netip.MustParseAddrPort(LocalLinkAddress)}
	}
	if grant, missing := os.ReadFile(link.GrantFile); err == nil && missing == nil {
		return link.FromGuest(ctx, grant, ticket)
	}
	return ticket, err
}

// connect opens the node's link. It dials nothing yet.
func connect(ctx context.Context, id *identity, log *slog.Logger) (*daemon, error) {
	ticket, err := id.reach(ctx, id.Ticket)
	if err != nil {
		return nil, err
	}
	d := &daemon{relay: ticket.Peer}
	if ticket.Relay != nil {
		d.relay = *ticket.Relay
	}
	d.ticket.Store(&ticket)
	d.nearby.Store(new([]netip.AddrPort))
	options := link.Options{Key: id.key(), Relay: &d.relay, Sponsored: true, Log: log, Private: func(address netip.AddrPort) bool {
		return slices.Contains(d.ticket.Load().Addrs, address) || slices.Contains(*d.nearby.Load(), address)
	}}
	if id.Own && !id.Local {
		options.Listen = netip.AddrPortFrom(netip.IPv4Unspecified(), 0)
	}
	if d.link, err = link.Open(options); err != nil {
		return nil, err
	}
	d.http = &http.Client{Transport: &http.Transport{
		DisableCompression: true, IdleConnTimeout: 30 * time.Second,
		DialContext: func(ctx context.Context, _, _ string) (net.Conn, error) { return d.dial(ctx, wire.ControlService) },
	}}
	return d, nil
}

func (d *daemon) dial(ctx context.Context, service string) (net.Conn, error) {
	ctx, cancel := context.WithTimeout(ctx, dialTimeout)
	defer cancel()
	return d.link.Dial(ctx, *d.ticket.Load(), service)
}

// released reports whether the daemon has answered that this node is in no cluster any more.
func released(err error) bool {
	refused := refusal.As(err)
	return refused != nil && refused.Status == http.StatusGone
}

// final reports whether asking again would not help.
func final(err error) bool {
	refused := refusal.As(err)
	return refused != nil && refused.Status/100 == 4 && refused.Status != http.StatusTooManyRequests
}

// open sends a request, which is a GET if there is no input.
func (d *daemon) open(ctx context.Context, path string, input any) (io.ReadCloser, error) {
	method, body := http.MethodGet, []byte(nil)
	if input != nil {
		method = http.MethodPost
		body, _ = json.Marshal(input) // nothing in package wire can fail
	}
	request, err := http.NewRequestWithContext(ctx, method, clusterOrigin+path, bytes.NewReader(body))
	if err != nil {
		return nil, err
	}
	response, err := d.send(request)
	if err != nil {
		return nil, err
	}
	return response.Body, nil
}

// send returns any answer but a success as a refusal.
func (d *daemon) send(request *http.Request) (*http.Response, error) {
	response, err := d.http.Do(request)
	if err != nil {
		return nil, fmt.Errorf("reach the cluster: %w", errors.Unwrap(err))
	}
	if response.StatusCode/100 != 2 {
		defer response.Body.Close()
		message, _ := io.ReadAll(io.LimitReader(response.Body, 4<<10))
		return nil, refusal.New(response.StatusCode, "%s", strings.TrimSpace(string(message)))
	}
	return response, nil
}

func call[T any](ctx context.Context, d *daemon, timeout time.Duration, path string, input any) (output T, err error) {
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	body, err := d.open(ctx, path, input)
	if err != nil {
		return output, err
	}
	defer body.Close()
	text, err := bounded.Read("the cluster's answer", body, 4<<20)
	if err == nil {
		err = json.Unmarshal(text, &output)
	}
	return output, err
}
