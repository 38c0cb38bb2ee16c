package netconfig

import (
	"cmp"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"strconv"
	"strings"
)

// ip is an IP address without a zone.
type ip struct{ netip.Addr }

func (a *ip) UnmarshalText(text []byte) (err error) {
	if a.Addr, err = netip.ParseAddr(string(text)); err != nil || a.Zone() != "" {
		return fmt.Errorf("%.64q is not an IP address", text)
	}
	a.Addr = a.Unmap()
	return nil
}

// gateway is an address that may carry a mask, as cloud-init's documentation allows.
type gateway struct{ ip }

func (g *gateway) UnmarshalText(text []byte) error {
	address, _, _ := strings.Cut(string(text), "/")
	if address == "" {
		return nil
	}
	return g.ip.UnmarshalText([]byte(address))
}

// mac is a hardware address, in lower case with colons.
type mac string

func (m *mac) UnmarshalText(text []byte) error {
	if len(text) == 0 {
		return nil
	}
	parsed, err := net.ParseMAC(string(text))
	if err != nil {
		return fmt.Errorf("%.64q is not a MAC address: write it like 52:54:00:12:34:56", text)
	}
	*m = mac(parsed.String())
	return nil
}

// givenMAC is the address that a link is given. Netplan also has words for how to choose one, and then the link keeps its own.
type givenMAC struct{ mac }

func (g *givenMAC) UnmarshalText(text []byte) error {
	if slices.Contains([]string{"permanent", "preserve", "random", "stable", "stable-ssid"}, string(text)) {
		return nil
	}
	return g.mac.UnmarshalText(text)
}

// flag is true or false in any of the words that cloud-init and netplan take, with or without quotes.
type flag bool

func (f *flag) UnmarshalText(text []byte) error {
	switch strings.ToLower(string(text)) {
	case "true", "yes", "y", "on", "1":
		*f = true
	case "false", "no", "n", "off", "0":
		*f = false
	default:
		return fmt.Errorf("%.32q is not true or false", text)
	}
	return nil
}

// domain is a search domain.
type domain string

func (d *domain) UnmarshalText(text []byte) error {
	if !IsDomain(string(text)) {
		return fmt.Errorf("%.64q is not a domain: list each one by itself", text)
	}
	*d = domain(text)
	return nil
}

// IsDomain reports whether name can stand in resolv.conf as one domain.
func IsDomain(name string) bool {
	const allowed = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789.-_"
	return name != "" && len(name) <= 254 && strings.Trim(name, allowed) == ""
}

// number is a whole number that is not negative, with or without quotes.
type number int

func (n *number) UnmarshalText(text []byte) error {
	parsed, err := strconv.ParseUint(cmp.Or(string(text), "0"), 10, 31)
	if err != nil {
		return fmt.Errorf("%.32q is not a whole number", text)
	}
	*n = number(parsed)
	return nil
}

func (d *DNS) add(servers []ip, search []domain) {
	for _, server := range servers {
		d.Servers = append(d.Servers, server.Addr)
	}
	for _, name := range search {
		d.Search = append(d.Search, string(name))
	}
}

var errNoMask = errors.New("has no mask: add one, like /24")

// parsePrefix takes an address with a mask, or else with the one given. A mask is a length or an address.
func parsePrefix(text, mask string) (netip.Prefix, error) {
	written, own, ok := strings.Cut(text, "/")
	if ok {
		mask = own
	}
	var address, ones ip
	if err := address.UnmarshalText([]byte(written)); err != nil {
		return netip.Prefix{}, err
	}
	if mask == "" {
		return netip.PrefixFrom(address.Addr, address.BitLen()), fmt.Errorf("%s %w", address, errNoMask)
	}
	bits, err := strconv.Atoi(mask)
	if err != nil {
		bits = -1
		if ones.UnmarshalText([]byte(mask)) == nil {
			if length, total := net.IPMask(ones.AsSlice()).Size(); total == address.BitLen() {
				bits = length
			}
		}
	}
	prefix := netip.PrefixFrom(address.Addr, bits)
	if !prefix.IsValid() {
		return prefix, fmt.Errorf("%.48q is not a mask for %s: write it like 24 or 255.255.255.0", mask, address)
	}
	return prefix, nil
}

// usualMask is the one that cloud-init gives an address without any.
func usualMask(address string) string {
	if strings.Contains(address, ":") {
		return "64"
	}
	return "24"
}

// parseRoute takes a destination that is "default", a network, or one address.
func parseRoute(to, mask string, via netip.Addr, metric number) (Route, error) {
	route := Route{Metric: int(metric)}
	if !via.IsUnspecified() {
		route.Via = via
	}
	if strings.EqualFold(to, "default") || mask == "" && (to == "0.0.0.0" || to == "::") {
		to = "0.0.0.0/0"
		if via.Is6() {
			to = "::/0"
		}
	}
	if to == "" {
		return route, errors.New("a route needs a destination, such as 10.0.0.0/8 or default")
	}
	prefix, err := parsePrefix(to, mask)
	if err != nil && !errors.Is(err, errNoMask) {
		return route, err
	}
	if via.IsValid() && via.Is4() != prefix.Addr().Is4() {
		return route, fmt.Errorf("%s and its gateway %s must both be IPv4 or both IPv6", prefix, via)
	}
	route.To = prefix.Masked()
	return route, nil
}

// addGateway adds a default route, if via is set.
func (l *Link) addGateway(via netip.Addr, metric number) {
	if route, err := parseRoute("default", "", via, metric); err == nil && route.Via.IsValid() {
		l.Routes = append(l.Routes, route)
	}
}
