package mdns

import (
	"net/netip"
	"slices"
	"strings"

	"golang.org/x/net/dns/dnsmessage"
)

const (
	ttl       = 120
	legacyTTL = 10
	// topBit of a class asks for a unicast answer in a question, and replaces what is cached in a record.
	topBit   = dnsmessage.Class(1 << 15)
	typeNSEC = dnsmessage.Type(47)
)

type host struct {
	name      string // like "rack-7.local."
	addresses []netip.Prefix
	// machine has the addresses of all its links.
	machine []netip.Addr
}

// answer returns the answer to a packet, or nil, and whether it goes to the sender alone.
func (h host) answer(packet []byte, from netip.AddrPort) (answer []byte, unicast bool) {
	var parser dnsmessage.Parser
	header, err := parser.Start(packet)
	if err != nil || header.Response || header.OpCode != 0 || len(h.addresses) == 0 {
		return nil, false
	}
	questions, err := parser.AllQuestions()
	i := slices.IndexFunc(questions, func(q dnsmessage.Question) bool {
		return strings.EqualFold(q.Name.String(), h.name) &&
			(q.Type == dnsmessage.TypeA || q.Type == dnsmessage.TypeAAAA || q.Type == dnsmessage.TypeALL)
	})
	if err != nil || i < 0 {
		return nil, false
	}
	// Nothing is sent to a stranger's address, which could be forged to flood someone.
	sender := from.Addr().WithZone("")
	neighbour := sender.IsLinkLocalUnicast() || slices.ContainsFunc(h.addresses, func(own netip.Prefix) bool { return own.Contains(sender) })
	if from.Port() == port {
		return h.announcement(), neighbour && questions[i].Class&topBit != 0
	}
	if !neighbour {
		return nil, false
	}
	// A plain DNS client wants its own question back, and only what it asked for.
	question := questions[i]
	records := slices.DeleteFunc(h.records(dnsmessage.ClassINET, legacyTTL), func(record dnsmessage.Resource) bool {
		return question.Type != dnsmessage.TypeALL && question.Type != record.Header.Type
	})
	return pack(dnsmessage.Message{Header: dnsmessage.Header{ID: header.ID}, Questions: []dnsmessage.Question{question}, Answers: records}), true
}

// announcement holds every address, and says that there are no others, so that nobody waits for an AAAA record.
func (h host) announcement() []byte {
	records := h.records(dnsmessage.ClassINET|topBit, ttl)
	if len(records) == 0 {
		return nil
	}
	var data []byte
	for label := range strings.SplitSeq(h.name, ".") {
		data = append(append(data, byte(len(label))), label...)
	}
	types := make([]byte, 4)
	for _, record := range records {
		types[record.Header.Type/8] |= 0x80 >> (record.Header.Type % 8)
	}
	if types[3] == 0 {
		types = types[:1]
	}
	data = append(append(data, 0, byte(len(types))), types...)
	others := dnsmessage.Resource{Header: records[0].Header, Body: &dnsmessage.UnknownResource{Type: typeNSEC, Data: data}}
	return pack(dnsmessage.Message{Answers: records, Additionals: []dnsmessage.Resource{others}})
}

func (h host) records(class dnsmessage.Class, ttl uint32) (records []dnsmessage.Resource) {
	name, err := dnsmessage.NewName(h.name)
	if err != nil {
		return nil
	}
	for _, prefix := range h.addresses {
		record := dnsmessage.Resource{Header: dnsmessage.ResourceHeader{Name: name, Class: class, TTL: ttl}}
		if address := prefix.Addr(); address.Is4() {
			record.Header.Type, record.Body = dnsmessage.TypeA, &dnsmessage.AResource{A: address.As4()}
		} else {
			record.Header.Type, record.Body = dnsmessage.TypeAAAA, &dnsmessage.AAAAResource{AAAA: address.As16()}
		}
		records = append(records, record)
	}
	return records
}

// pack returns nil for a name that DNS cannot carry.
func pack(message dnsmessage.Message) []byte {
	message.Response, message.Authoritative = true, true
	packet, _ := message.Pack()
	return packet
}
