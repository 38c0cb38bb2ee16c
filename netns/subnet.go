package netns

import (
	"encoding/binary"
	"fmt"
	"net/netip"
)

// subnetBits is small, so that a /16 holds 4096 tenants.
const subnetBits = 28

// Subnets returns how many subnets a range holds.
func Subnets(within netip.Prefix) int { return 1 << (subnetBits - within.Bits()) }

// Subnet returns the index-th subnet of a range.
func Subnet(within netip.Prefix, index int) (netip.Prefix, error) {
	if room := Subnets(within); index >= room {
		return netip.Prefix{}, fmt.Errorf("the range %s has room for %d clusters: delete one, or widen network.range", within, room)
	}
	address := within.Addr().As4()
	binary.BigEndian.PutUint32(address[:], binary.BigEndian.Uint32(address[:])+uint32(index)<<(32-subnetBits))
	return netip.PrefixFrom(netip.AddrFrom4(address), subnetBits), nil
}

// guestShare is the number of bits by which the guests' part of a range is narrower than the range.
const guestShare = 3

// GuestSubnets returns the subnets that are kept for guests: the last eighth of a range. Clusters have those before first.
// If that eighth has several, its last one is left out for Fabric.AttachPublic.
func GuestSubnets(within netip.Prefix) (first, count int) {
	eighth := Subnets(within) >> guestShare
	return Subnets(within) - eighth, max(eighth-1, min(eighth, 1))
}
