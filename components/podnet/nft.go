//go:build linux

package podnet

import (
	"fmt"
	"net"
	"net/netip"
	"slices"

	"github.com/google/nftables"
	"github.com/google/nftables/binaryutil"
	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"
)

// A table without chains is one to remove.
type table struct {
	name   string
	sets   map[string][]nftables.SetElement // of IPv4 addresses
	chains []chain
}

// A chain without a hook is only jumped to.
type chain struct {
	name     string
	kind     nftables.ChainType
	hook     *nftables.ChainHook
	priority *nftables.ChainPriority
	rules    []rule
}

// A rule is a run of matches followed by a verdict.
type rule = []expr.Any

func inetTable(name string) *nftables.Table {
	return &nftables.Table{Name: name, Family: nftables.TableFamilyINet}
}

// replaceTables swaps the whole contents of tables, in order and in one transaction.
func replaceTables(tables ...table) error {
	conn, err := nftables.New()
	if err != nil {
		return fmt.Errorf("open nftables: %w", err)
	}
	for _, t := range tables {
		written := inetTable(t.name)
		conn.DelTable(conn.AddTable(written))
		if len(t.chains) > 0 {
			conn.AddTable(written)
		}
		for name, elements := range t.sets {
			if err := conn.AddSet(&nftables.Set{Table: written, Name: name, KeyType: nftables.TypeIPAddr}, elements); err != nil {
				return fmt.Errorf("fill the nftables set %s: %w", name, err)
			}
		}
		for _, c := range t.chains {
			added := conn.AddChain(&nftables.Chain{Name: c.name, Table: written, Type: c.kind, Hooknum: c.hook, Priority: c.priority})
			for _, r := range c.rules {
				conn.AddRule(&nftables.Rule{Table: written, Chain: added, Exprs: r})
			}
		}
	}
	if err := conn.Flush(); err != nil {
		return fmt.Errorf("write nftables table %s: %w", tables[0].name, err)
	}
	return nil
}

func when(parts ...rule) rule { return slices.Concat(parts...) }

func accept() rule          { return rule{&expr.Verdict{Kind: expr.VerdictAccept}} }
func drop() rule            { return rule{&expr.Verdict{Kind: expr.VerdictDrop}} }
func jump(name string) rule { return rule{&expr.Verdict{Kind: expr.VerdictJump, Chain: name}} }

func meta(key expr.MetaKey, value ...byte) rule {
	return rule{&expr.Meta{Key: key, Register: 1}, &expr.Cmp{Register: 1, Data: value}}
}

// masked compares some bits of what was last loaded.
func masked(mask []byte, op expr.CmpOp, value []byte) rule {
	return rule{
		&expr.Bitwise{SourceRegister: 1, DestRegister: 1, Len: uint32(len(mask)), Mask: mask, Xor: make([]byte, len(mask))},
		&expr.Cmp{Op: op, Register: 1, Data: value},
	}
}

// Offsets in the IPv4 header.
const (
	source      = 12
	destination = 16
)

func loadAddress(offset uint32) rule {
	return append(meta(expr.MetaKeyNFPROTO, unix.NFPROTO_IPV4),
		&expr.Payload{DestRegister: 1, Base: expr.PayloadBaseNetworkHeader, Offset: offset, Len: 4})
}

func address(offset uint32, prefix netip.Prefix) rule {
	return when(loadAddress(offset), masked(net.CIDRMask(prefix.Bits(), 32), expr.CmpOpEq, prefix.Addr().AsSlice()))
}

func addressIn(offset uint32, set string) rule {
	return append(loadAddress(offset), &expr.Lookup{SourceRegister: 1, SetName: set})
}

const (
	arrival   = expr.MetaKeyIIFNAME
	departure = expr.MetaKeyOIFNAME
)

func link(side expr.MetaKey, name string) rule { return meta(side, []byte(name+"\x00")...) }

// answer matches the packets of connections that were let through before.
func answer() rule {
	states := binaryutil.NativeEndian.PutUint32(expr.CtStateBitESTABLISHED | expr.CtStateBitRELATED)
	return when(rule{&expr.Ct{Key: expr.CtKeySTATE, Register: 1}}, masked(states, expr.CmpOpNeq, make([]byte, 4)))
}
