package market

import (
	"slices"
	"strings"

	"github.com/berth/berth/components/atproto"
	"github.com/berth/berth/components/iroh"
)

// The kinds of endpoint that Berth dials.
const (
	EndpointHTTPS = "https"
	EndpointIroh  = "iroh"
)

// maxHTTPS bounds how many of a peer's https endpoints are tried. Of those on iroh only one is, since each costs a process.
const maxHTTPS = 3

// Endpoint is one way to reach a party.
type Endpoint struct {
	Kind    string `json:"kind"`
	Address string `json:"address"`
}

// EndpointAt returns the endpoint of an origin, which is an https one or iroh://TICKET.
func EndpointAt(origin string) Endpoint {
	if ticket, ok := strings.CutPrefix(origin, iroh.Scheme+"://"); ok {
		return Endpoint{EndpointIroh, ticket}
	}
	return Endpoint{EndpointHTTPS, origin}
}

// IsIroh reports whether an origin is reached by iroh.
func IsIroh(origin string) bool { return EndpointAt(origin).Kind == EndpointIroh }

// Origin returns where an endpoint is called, or "" if Berth cannot dial it.
func (e Endpoint) Origin() string {
	if _, err := atproto.ParseOrigin(e.Address); e.Kind == EndpointHTTPS && err == nil {
		return e.Address
	}
	if ticket, err := iroh.ParseTicket(e.Address); e.Kind == EndpointIroh && err == nil {
		return ticket.Origin()
	}
	return ""
}

// Origins returns where the bidder can be called, in the order to try. A call by https comes first, since it needs no process.
func (o Offering) Origins() []string {
	return origins(append(slices.Clone(o.Endpoints), Endpoint{EndpointHTTPS, o.EndpointURL}))
}

func origins(endpoints []Endpoint) (found []string) {
	for _, e := range endpoints {
		if origin := e.Origin(); e.Kind == EndpointHTTPS && origin != "" && len(found) < maxHTTPS && !slices.Contains(found, origin) {
			found = append(found, origin)
		}
	}
	for _, e := range endpoints {
		if origin := e.Origin(); e.Kind == EndpointIroh && origin != "" {
			return append(found, origin)
		}
	}
	return found
}

// callback returns where a requester takes calls, or "" if it takes none.
func callback(service string, endpoints []Endpoint) string {
	if listed := origins(endpoints); service == "" && len(listed) > 0 {
		return listed[0]
	}
	return service
}

// Callback returns where the requester takes bids, or "".
func (r RFP) Callback() string { return callback(r.SubmitBid, r.Endpoints) }

// Callback returns where the requester takes events, or "".
func (a Accept) Callback() string { return callback(a.SubmitEvent, a.Endpoints) }
