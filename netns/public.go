package netns

import (
	"net/netip"
	"slices"
)

// notPublic returns the IPv4 ranges that are not the public internet.
func notPublic() (ranges []netip.Prefix) {
	for _, cidr := range []string{
		"0.0.0.0/8", "10.0.0.0/8", "100.64.0.0/10", "127.0.0.0/8", "169.254.0.0/16", "172.16.0.0/12",
		"192.0.0.0/24", "192.168.0.0/16", "198.18.0.0/15", "224.0.0.0/3",
		"168.63.129.16/32", // Azure's platform services, which have a public address
	} {
		ranges = append(ranges, netip.MustParsePrefix(cidr))
	}
	return ranges
}

// IsPublic reports whether an address is on the public IPv4 internet.
func IsPublic(address netip.Addr) bool {
	return address.Is4() && !slices.ContainsFunc(notPublic(), func(p netip.Prefix) bool { return p.Contains(address) })
}
