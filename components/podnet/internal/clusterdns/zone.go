package clusterdns

import (
	"net/netip"
	"slices"
	"strings"

	"github.com/miekg/dns"
	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
)

const (
	origin     = "cluster.local."
	nameServer = "ns.dns." + origin
	// ttl is in seconds, and holds for denials too.
	ttl = 5
)

// A zone makes records from the cluster's objects at each question, so none is ever stale.
type zone struct {
	objects
	self netip.Addr
}

// lookup returns the records of every type for a name in lower case. A name also exists if only names below it have any.
func (z *zone) lookup(name string) (records []dns.RR, exists bool) {
	if !dns.IsSubDomain(origin, name) {
		records = z.pointers(name)
		return records, len(records) > 0
	}
	// These are the labels below the origin, from the top down.
	labels := dns.SplitDomainName(strings.TrimSuffix(name, origin))
	slices.Reverse(labels)
	var near []dns.RR
	switch {
	case len(labels) == 0 || labels[0] != "svc" && labels[0] != "pod":
		near = []dns.RR{
			soa(), &dns.NS{Hdr: header(origin, dns.TypeNS), Ns: nameServer}, addressRecord(nameServer, z.self),
			&dns.TXT{Hdr: header("dns-version."+origin, dns.TypeTXT), Txt: []string{"1.1.0"}},
		}
	case len(labels) == 1:
		return nil, true
	case len(labels) == 2:
		_, exists = get[*corev1.Namespace](z.namespaces, labels[1])
		return nil, exists
	case labels[0] == "pod":
		_, known := get[*corev1.Namespace](z.namespaces, labels[1])
		if address, err := netip.ParseAddr(strings.ReplaceAll(labels[2], "-", ".")); known && err == nil && len(labels) == 3 {
			near = []dns.RR{addressRecord(name, address)}
		}
	default:
		near = z.serviceRecords(labels[1] + "/" + labels[2])
	}
	below := "." + name
	for _, record := range near {
		if owner := record.Header().Name; owner == name {
			records = append(records, record)
		} else if strings.HasSuffix(owner, below) {
			exists = true
		}
	}
	// An endpoint may be in two slices for a while.
	return dns.Dedup(records, nil), exists || len(records) > 0
}

// serviceRecords returns those of a Service's name and of all names below it.
func (z *zone) serviceRecords(key string) (records []dns.RR) {
	service, found := get[*corev1.Service](z.services, key)
	if !found && key == "kube-system/kube-dns" {
		// Charts give this name to proxies that look names up by themselves.
		return []dns.RR{addressRecord("kube-dns.kube-system.svc."+origin, z.self)}
	} else if !found {
		return nil
	}
	name := serviceName(service)
	if service.Spec.Type == corev1.ServiceTypeExternalName {
		return []dns.RR{&dns.CNAME{Hdr: header(name, dns.TypeCNAME), Target: dns.Fqdn(service.Spec.ExternalName)}}
	}
	for _, address := range clusterIPs(service) {
		records = append(records, addressRecord(name, address))
	}
	if !isHeadless(service) {
		records = append(records, portRecords(name, name, service.Spec.Ports)...)
	}
	for _, slice := range find[*discoveryv1.EndpointSlice](z.slices, byService, key) {
		ports := portsOf(slice)
		for _, e := range readyEndpoints(slice) {
			host := e.label + "." + name
			records = append(records, addressRecord(host, e.address))
			if isHeadless(service) {
				records = append(append(records, addressRecord(name, e.address)), portRecords(name, host, ports)...)
			}
		}
	}
	return records
}

// portRecords also puts each port under the Service's own name, where StatefulSets' members look for each other.
func portRecords(service, target string, ports []corev1.ServicePort) (records []dns.RR) {
	srv := func(name string, port int32) dns.RR {
		return &dns.SRV{Hdr: header(name, dns.TypeSRV), Weight: 100, Port: uint16(port), Target: target}
	}
	if len(ports) == 0 {
		return []dns.RR{srv(service, 0)}
	}
	for _, port := range ports {
		records = append(records, srv(service, port.Port))
		if port.Name != "" {
			records = append(records, srv("_"+port.Name+"._"+strings.ToLower(string(port.Protocol))+"."+service, port.Port))
		}
	}
	return records
}

// addressesOfTargets returns the address records that go with SRV records of one Service.
func (z *zone) addressesOfTargets(answers []dns.RR) (records []dns.RR) {
	targets := map[string]bool{}
	for _, answer := range answers {
		targets[answer.(*dns.SRV).Target] = true
	}
	labels := dns.SplitDomainName(strings.TrimSuffix(answers[0].(*dns.SRV).Target, ".svc."+origin))
	for _, record := range z.serviceRecords(labels[len(labels)-1] + "/" + labels[len(labels)-2]) {
		if h := record.Header(); targets[h.Name] && (h.Rrtype == dns.TypeA || h.Rrtype == dns.TypeAAAA) {
			records = append(records, record)
		}
	}
	return dns.Dedup(records, nil)
}

// pointers names the Service or the headless Services' endpoints that have the address in a reverse name.
func (z *zone) pointers(name string) (records []dns.RR) {
	add := func(target string) { records = append(records, &dns.PTR{Hdr: header(name, dns.TypePTR), Ptr: target}) }
	for _, service := range find[*corev1.Service](z.services, byReverseName, name) {
		add(serviceName(service))
	}
	for _, slice := range find[*discoveryv1.EndpointSlice](z.slices, byReverseName, name) {
		if service, found := get[*corev1.Service](z.services, serviceKey(slice)); found && isHeadless(service) {
			for _, e := range readyEndpoints(slice) {
				if reverseName(e.address) == name {
					add(e.label + "." + serviceName(service))
				}
			}
		}
	}
	return dns.Dedup(records, nil)
}

func header(name string, kind uint16) dns.RR_Header {
	return dns.RR_Header{Name: name, Rrtype: kind, Class: dns.ClassINET, Ttl: ttl}
}

// soa has a serial that never changes, since the zone is never transferred.
func soa() dns.RR {
	return &dns.SOA{
		Hdr: header(origin, dns.TypeSOA), Ns: nameServer, Mbox: "hostmaster." + origin,
		Serial: 1, Refresh: 7200, Retry: 1800, Expire: 86400, Minttl: ttl,
	}
}

func addressRecord(name string, address netip.Addr) dns.RR {
	if address.Is4() {
		return &dns.A{Hdr: header(name, dns.TypeA), A: address.AsSlice()}
	}
	return &dns.AAAA{Hdr: header(name, dns.TypeAAAA), AAAA: address.AsSlice()}
}
