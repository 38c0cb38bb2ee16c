package config

import (
	"fmt"
	"net/netip"
	"strconv"
	"strings"
	"time"

	"k8s.io/apimachinery/pkg/api/resource"
)

// Duration is a length of time, written like 90s, 10m or 1h30m.
type Duration time.Duration

// MarshalText implements encoding.TextMarshaler.
func (d Duration) MarshalText() ([]byte, error) { return []byte(time.Duration(d).String()), nil }

// UnmarshalText implements encoding.TextUnmarshaler.
func (d *Duration) UnmarshalText(text []byte) error {
	parsed, err := time.ParseDuration(string(text))
	if err != nil || parsed < 0 {
		return fmt.Errorf("%q is not a duration: write a number with s, m or h, such as 90s, 10m or 48h", text)
	}
	*d = Duration(parsed)
	return nil
}

// Bytes is a size, written as Kubernetes does: 512Mi, 2Gi.
type Bytes int64

// MarshalText implements encoding.TextMarshaler.
func (b Bytes) MarshalText() ([]byte, error) {
	return []byte(resource.NewQuantity(int64(b), resource.BinarySI).String()), nil
}

// UnmarshalText implements encoding.TextUnmarshaler.
func (b *Bytes) UnmarshalText(text []byte) error {
	// ParseQuantity computes a huge exponent digit by digit, and no size needs one.
	if len(text) <= 24 && !strings.ContainsAny(string(text), "eE") {
		if q, err := resource.ParseQuantity(string(text)); err == nil && q.Sign() >= 0 && q.CmpInt64(1<<60) < 0 {
			*b = Bytes(q.Value())
			return nil
		}
	}
	return fmt.Errorf("%q is not a size: write it like 512Mi or 2Gi", text)
}

// Prefix is an IPv4 network. A bare address stands for itself alone.
type Prefix struct{ netip.Prefix }

// UnmarshalText implements encoding.TextUnmarshaler.
func (p *Prefix) UnmarshalText(text []byte) error {
	cidr := string(text)
	if !strings.Contains(cidr, "/") {
		cidr += "/32"
	}
	parsed, err := netip.ParsePrefix(cidr)
	if err != nil || !parsed.Addr().Is4() {
		return fmt.Errorf("%q is not an IPv4 network: write it like 10.100.0.0/16", text)
	}
	if parsed != parsed.Masked() {
		return fmt.Errorf("%q has host bits set: write %s for the network, or %s for one address", text, parsed.Masked(), parsed.Addr())
	}
	p.Prefix = parsed
	return nil
}

// PortRange is a range of TCP ports with both ends included, written like 20000-23999.
type PortRange struct{ First, Last int }

func (r PortRange) String() string { return fmt.Sprintf("%d-%d", r.First, r.Last) }

// MarshalText implements encoding.TextMarshaler.
func (r PortRange) MarshalText() ([]byte, error) { return []byte(r.String()), nil }

// UnmarshalText implements encoding.TextUnmarshaler.
func (r *PortRange) UnmarshalText(text []byte) error {
	from, to, _ := strings.Cut(string(text), "-")
	first, errFirst := strconv.ParseUint(strings.TrimSpace(from), 10, 16)
	last, errLast := strconv.ParseUint(strings.TrimSpace(to), 10, 16)
	if errFirst != nil || errLast != nil || first == 0 || first >= last {
		return fmt.Errorf("%q is not a range of two or more ports: write it like 20000-23999", text)
	}
	*r = PortRange{First: int(first), Last: int(last)}
	return nil
}
