package resolver

import (
	"net"
	"net/netip"
	"slices"
	"strings"

	"github.com/miekg/dns"
	"golang.org/x/net/publicsuffix"
)

// A screen keeps the operator's internal names and addresses from a tenant.
type screen struct {
	reachable func(netip.Addr) bool
	// domains are the host's search domains.
	domains []string
}

// isInternal reports whether a name cannot be in the public DNS, or is in one of the host's own domains.
func (s screen) isInternal(name string) bool {
	labels := dns.SplitDomainName(dns.CanonicalName(name))
	if len(labels) < 2 {
		return true
	}
	if dns.IsSubDomain("in-addr.arpa.", name) {
		octets := labels[:len(labels)-2]
		slices.Reverse(octets)
		address, err := netip.ParseAddr(strings.Join(octets, "."))
		return err != nil || !address.Is4() || address.IsPrivate() || !s.reachable(address)
	}
	// A few countries are listed only with a wildcard below them, so the top-level domain gets a label.
	top := labels[len(labels)-1]
	_, public := publicsuffix.PublicSuffix("0." + top)
	// za is the one that is listed only by its second-level domains.
	return !public && top != "za" || top == "arpa" || slices.ContainsFunc(s.domains, func(domain string) bool {
		return domain != "." && dns.IsSubDomain(dns.Fqdn(domain), name)
	})
}

// filter takes out of an answer all that the tenant must not learn. What it hides looks like what does not exist.
func (s screen) filter(question dns.Question, found answer) answer {
	if found.code == dns.RcodeServerFailure {
		return found
	}
	internal := found.authoritative || s.isInternal(question.Name) || slices.ContainsFunc(found.records, func(record dns.RR) bool {
		alias, isAlias := record.(*dns.CNAME)
		return isAlias && s.isInternal(alias.Target)
	})
	if internal && question.Qtype != dns.TypeA {
		return answer{}
	}
	before := len(found.records)
	found.records = slices.DeleteFunc(found.records, func(record dns.RR) bool {
		return s.hides(record) || internal && record.Header().Rrtype != dns.TypeA
	})
	for _, record := range found.records {
		// An internal name's aliases are left out, and some clients expect the case that they asked in.
		if header := record.Header(); internal || strings.EqualFold(header.Name, question.Name) {
			header.Name = question.Name
		}
	}
	switch {
	case slices.ContainsFunc(found.records, func(record dns.RR) bool { return record.Header().Rrtype == question.Qtype }):
		return found
	case question.Qtype == dns.TypeA && (internal || len(found.records) < before):
		return answer{code: dns.RcodeNameError}
	}
	return answer{code: found.code}
}

// hides reports whether a record has an address behind the fence.
func (s screen) hides(record dns.RR) bool {
	var addresses []net.IP
	var parameters []dns.SVCBKeyValue
	switch r := record.(type) {
	case *dns.A:
		addresses = []net.IP{r.A}
	case *dns.AAAA:
		addresses = []net.IP{r.AAAA}
	case *dns.HTTPS:
		parameters = r.Value
	case *dns.SVCB:
		parameters = r.Value
	}
	for _, parameter := range parameters {
		switch hints := parameter.(type) {
		case *dns.SVCBIPv4Hint:
			addresses = append(addresses, hints.Hint...)
		case *dns.SVCBIPv6Hint:
			addresses = append(addresses, hints.Hint...)
		}
	}
	return slices.ContainsFunc(addresses, func(ip net.IP) bool {
		address, _ := netip.AddrFromSlice(ip)
		if address = address.Unmap(); address.Is4() {
			return !s.reachable(address)
		}
		return !netip.MustParsePrefix("2000::/3").Contains(address) // the public part of IPv6
	})
}
