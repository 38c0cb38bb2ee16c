package mdns

import (
	"net/netip"
	"slices"
	"strings"

	"golang.org/x/net/dns/dnsmessage"
)

// A rivalry is what a packet says about another machine that wants the same name.
type rivalry int

const (
	noRival rivalry = iota
	// weakerProbe and strongerProbe are from one that asks for the name too.
	weakerProbe
	strongerProbe
	// rivalAnswer is from one that has it.
	rivalAnswer
)

// probe asks whether another machine has the name, and shows those that ask at the same time what this one would answer.
func (h host) probe() []byte {
	records := h.records(dnsmessage.ClassINET, ttl)
	if len(records) == 0 {
		return nil
	}
	question := dnsmessage.Question{Name: records[0].Header.Name, Type: dnsmessage.TypeALL, Class: dnsmessage.ClassINET}
	packet, _ := (&dnsmessage.Message{Questions: []dnsmessage.Question{question}, Authorities: records}).Pack() // records has checked the name
	return packet
}

// rivalry follows RFC 6762, sections 8.2 and 9.
func (h host) rivalry(packet []byte, from netip.AddrPort) rivalry {
	var message dnsmessage.Message
	if from.Port() != port || message.Unpack(packet) != nil {
		return noRival
	}
	records := message.Authorities
	if message.Response {
		records = slices.Concat(message.Answers, message.Additionals)
	}
	var theirs, ours []netip.Addr
	for _, record := range records {
		// A record without a lifetime is a goodbye.
		if !strings.EqualFold(record.Header.Name.String(), h.name) || message.Response && record.Header.TTL == 0 {
			continue
		}
		switch body := record.Body.(type) {
		case *dnsmessage.AResource:
			theirs = append(theirs, netip.AddrFrom4(body.A))
		case *dnsmessage.AAAAResource:
			theirs = append(theirs, netip.AddrFrom16(body.AAAA))
		}
	}
	for _, prefix := range h.addresses {
		ours = append(ours, prefix.Addr())
	}
	// Two cards of this machine may be on one switch.
	own := func(address netip.Addr) bool {
		return slices.Contains(h.machine, address) || slices.Contains(ours, address)
	}
	slices.SortFunc(theirs, netip.Addr.Compare)
	slices.SortFunc(ours, netip.Addr.Compare)
	switch {
	case theirs == nil || slices.ContainsFunc(theirs, own):
		return noRival
	case message.Response:
		return rivalAnswer
	case slices.CompareFunc(theirs, ours, netip.Addr.Compare) > 0:
		return strongerProbe
	}
	return weakerProbe
}
