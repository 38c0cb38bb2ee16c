//go:build linux

package nft

import (
	"net"
	"net/netip"
	"slices"

	"github.com/google/nftables/binaryutil"
	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"
)

// Rule is a run of matches followed by a verdict, or a part of one.
type Rule = []expr.Any

// Offsets in the IPv4 header.
const (
	Source      = 12
	Destination = 16
)

// The links by which a packet arrives and leaves.
const (
	In  = expr.MetaKeyIIFNAME
	Out = expr.MetaKeyOIFNAME
)

// Accept lets the packets through that match.
func Accept(matches ...Rule) Rule {
	return append(slices.Concat(matches...), &expr.Verdict{Kind: expr.VerdictAccept})
}

// Drop discards the packets that match.
func Drop(matches ...Rule) Rule {
	return append(slices.Concat(matches...), &expr.Verdict{Kind: expr.VerdictDrop})
}

// Masquerade gives the packets that match the address of the link that they leave by.
func Masquerade(matches ...Rule) Rule { return append(slices.Concat(matches...), &expr.Masq{}) }

// DestinationNAT sends the packets that match to an IPv4 address and a port.
func DestinationNAT(to netip.AddrPort, matches ...Rule) Rule {
	return append(slices.Concat(matches...),
		&expr.Immediate{Register: 1, Data: to.Addr().AsSlice()},
		&expr.Immediate{Register: 2, Data: binaryutil.BigEndian.PutUint16(to.Port())},
		&expr.NAT{Type: expr.NATTypeDestNAT, Family: unix.NFPROTO_IPV4, RegAddrMin: 1, RegProtoMin: 2})
}

// Jump has another chain look at the packets that match.
func Jump(chain string, matches ...Rule) Rule {
	return append(slices.Concat(matches...), &expr.Verdict{Kind: expr.VerdictJump, Chain: chain})
}

// Meta matches the start of one of a packet's properties.
func Meta(key expr.MetaKey, value ...byte) Rule {
	return Rule{&expr.Meta{Key: key, Register: 1}, &expr.Cmp{Register: 1, Data: value}}
}

// Link matches the whole name of the link on one side, which is In or Out.
func Link(side expr.MetaKey, name string) Rule { return Meta(side, []byte(name+"\x00")...) }

// Masked compares some bits of what load has loaded.
func Masked(load Rule, mask []byte, op expr.CmpOp, value []byte) Rule {
	bits := &expr.Bitwise{SourceRegister: 1, DestRegister: 1, Len: uint32(len(mask)), Mask: mask, Xor: make([]byte, len(mask))}
	return slices.Concat(load, Rule{bits, &expr.Cmp{Op: op, Register: 1, Data: value}})
}

// LoadAddress matches IPv4 packets, and loads their Source or Destination.
func LoadAddress(offset uint32) Rule {
	return append(Meta(expr.MetaKeyNFPROTO, unix.NFPROTO_IPV4), &expr.Payload{DestRegister: 1, Base: expr.PayloadBaseNetworkHeader, Offset: offset, Len: 4})
}

// LoadPort matches the packets of TCP, UDP or SCTP, and loads their destination port, which all three have in the same place.
func LoadPort(protocol byte) Rule {
	return append(Meta(expr.MetaKeyL4PROTO, protocol), &expr.Payload{DestRegister: 1, Base: expr.PayloadBaseTransportHeader, Offset: 2, Len: 2})
}

// Address matches the IPv4 packets whose Source or Destination is in a range.
func Address(offset uint32, prefix netip.Prefix) Rule {
	return Masked(LoadAddress(offset), net.CIDRMask(prefix.Bits(), 32), expr.CmpOpEq, prefix.Masked().Addr().AsSlice())
}

// Established matches the packets of connections that were let through before.
func Established() Rule {
	states := binaryutil.NativeEndian.PutUint32(expr.CtStateBitESTABLISHED | expr.CtStateBitRELATED)
	return Masked(Rule{&expr.Ct{Key: expr.CtKeySTATE, Register: 1}}, states, expr.CmpOpNeq, make([]byte, 4))
}
