//go:build linux

package podnet

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"

	"github.com/google/nftables"
	"github.com/google/nftables/binaryutil"
	"github.com/google/nftables/expr"
	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"
)

// A table without chains is one to remove.
type table struct {
	name   string
	sets   map[string][]nftables.SetElement // of ranges of IPv4 addresses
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

// openNftables returns a connection that has room for the largest table, which goes to the kernel as one message.
func openNftables() (*nftables.Conn, error) {
	const bufferSize = 256 << 20
	conn, err := nftables.New(nftables.WithSockOptions(func(socket *netlink.Conn) error {
		return errors.Join(socket.SetWriteBuffer(bufferSize), socket.SetReadBuffer(bufferSize))
	}))
	if err != nil {
		return nil, fmt.Errorf("open nftables: %w", err)
	}
	return conn, nil
}

// replaceTables swaps the whole contents of tables, in order and in one transaction.
func replaceTables(tables ...table) error {
	conn, err := openNftables()
	if err != nil {
		return err
	}
	for _, t := range tables {
		conn.DelTable(conn.AddTable(inetTable(t.name)))
		if len(t.chains) == 0 {
			continue
		}
		if err := t.add(conn); err != nil {
			return err
		}
	}
	if err := conn.Flush(); err != nil {
		return fmt.Errorf("write nftables table %s: %w", tables[0].name, err)
	}
	return nil
}

// refill swaps a table's rules and sets in one transaction, and keeps its chains. If those were replaced too, a packet could
// pass the new chain before the swap and the old one after it, and meet no rule.
func (t table) refill() error {
	conn, err := openNftables()
	if err != nil {
		return err
	}
	target := conn.AddTable(inetTable(t.name))
	if err := conn.Flush(); err != nil {
		return fmt.Errorf("make nftables table %s: %w", t.name, err)
	}
	old, err := conn.GetSets(target)
	if err != nil {
		return fmt.Errorf("read nftables table %s: %w", t.name, err)
	}
	conn.FlushTable(target)
	for _, set := range old {
		conn.DelSet(set)
	}
	if err := t.add(conn); err != nil {
		return err
	}
	if err := conn.Flush(); err != nil {
		return fmt.Errorf("write nftables table %s: %w", t.name, err)
	}
	return nil
}

func (t table) add(conn *nftables.Conn) error {
	// One netlink attribute holds up to 64 KiB.
	const elementsPerMessage = 1000
	target := conn.AddTable(inetTable(t.name))
	for name, elements := range t.sets {
		set := &nftables.Set{Table: target, Name: name, KeyType: nftables.TypeIPAddr, Interval: true}
		err := conn.AddSet(set, nil)
		for some := range slices.Chunk(elements, elementsPerMessage) {
			err = errors.Join(err, conn.SetAddElements(set, some))
		}
		if err != nil {
			return fmt.Errorf("fill the nftables set %s: %w", name, err)
		}
	}
	for _, c := range t.chains {
		added := conn.AddChain(&nftables.Chain{Name: c.name, Table: target, Type: c.kind, Hooknum: c.hook, Priority: c.priority})
		for _, r := range c.rules {
			conn.AddRule(&nftables.Rule{Table: target, Chain: added, Exprs: r})
		}
	}
	return nil
}

// intact reports whether the kernel has the table, with the rules of its hooks.
func (t table) intact() bool {
	target := inetTable(t.name)
	return len(t.chains) > 0 && !slices.ContainsFunc(t.chains, func(c chain) bool {
		if c.hook == nil {
			return false
		}
		rules, err := new(nftables.Conn).GetRules(target, &nftables.Chain{Name: c.name, Table: target})
		return err != nil || len(rules) != len(c.rules)
	})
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

// within compares what was last loaded with two bounds, which count as inside.
func within(first, last []byte) rule {
	return rule{&expr.Range{Op: expr.CmpOpEq, Register: 1, FromData: first, ToData: last}}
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
