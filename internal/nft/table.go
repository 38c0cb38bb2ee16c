//go:build linux

// Package nft writes nftables tables of the inet family, in the network namespace of the calling thread.
package nft

import (
	"cmp"
	"errors"
	"fmt"
	"slices"

	"github.com/google/nftables"
	"github.com/mdlayher/netlink"
)

// Table is the whole contents of a table. One without chains is one to remove.
type Table struct {
	Name string
	// Sets hold ranges of IPv4 addresses.
	Sets   map[string][]nftables.SetElement
	Chains []Chain
}

// Chain is a list of rules. One without a hook is only jumped to.
type Chain struct {
	Name string
	Hook *nftables.ChainHook
	// Type and Priority default to source NAT at the postrouting hook, and to filtering at the others.
	Type     nftables.ChainType
	Priority *nftables.ChainPriority
	Rules    []Rule
}

// Handle returns the library's name for the table.
func (t Table) Handle() *nftables.Table {
	return &nftables.Table{Name: t.Name, Family: nftables.TableFamilyINet}
}

// open returns a connection that has room for the largest table, which goes to the kernel as one message.
func open() (*nftables.Conn, error) {
	const bufferSize = 256 << 20
	conn, err := nftables.New(nftables.WithSockOptions(func(socket *netlink.Conn) error {
		return errors.Join(socket.SetWriteBuffer(bufferSize), socket.SetReadBuffer(bufferSize))
	}))
	if err != nil {
		return nil, fmt.Errorf("open nftables: %w", err)
	}
	return conn, nil
}

// Replace swaps the whole contents of tables, in order and in one transaction.
func Replace(tables ...Table) error {
	conn, err := open()
	if err != nil {
		return err
	}
	for _, t := range tables {
		conn.DelTable(conn.AddTable(t.Handle()))
		if len(t.Chains) == 0 {
			continue
		}
		if err := t.add(conn); err != nil {
			return err
		}
	}
	if err := conn.Flush(); err != nil {
		return fmt.Errorf("write nftables table %s: %w", tables[0].Name, err)
	}
	return nil
}

// Refill swaps a table's rules and sets in one transaction, and keeps its chains. If those were replaced too, a packet could
// pass the new chain before the swap and the old one after it, and meet no rule.
func (t Table) Refill() error {
	conn, err := open()
	if err != nil {
		return err
	}
	target := conn.AddTable(t.Handle())
	if err := conn.Flush(); err != nil {
		return fmt.Errorf("make nftables table %s: %w", t.Name, err)
	}
	old, err := conn.GetSets(target)
	if err != nil {
		return fmt.Errorf("read nftables table %s: %w", t.Name, err)
	}
	conn.FlushTable(target)
	for _, set := range old {
		conn.DelSet(set)
	}
	if err := t.add(conn); err != nil {
		return err
	}
	if err := conn.Flush(); err != nil {
		return fmt.Errorf("write nftables table %s: %w", t.Name, err)
	}
	return nil
}

func (t Table) add(conn *nftables.Conn) error {
	// One netlink attribute holds up to 64 KiB.
	const elementsPerMessage = 1000
	target := conn.AddTable(t.Handle())
	for name, elements := range t.Sets {
		set := &nftables.Set{Table: target, Name: name, KeyType: nftables.TypeIPAddr, Interval: true}
		err := conn.AddSet(set, nil)
		for some := range slices.Chunk(elements, elementsPerMessage) {
			err = errors.Join(err, conn.SetAddElements(set, some))
		}
		if err != nil {
			return fmt.Errorf("fill the nftables set %s: %w", name, err)
		}
	}
	for _, c := range t.Chains {
		if c.Hook == nftables.ChainHookPostrouting {
			c.Type, c.Priority = cmp.Or(c.Type, nftables.ChainTypeNAT), cmp.Or(c.Priority, nftables.ChainPriorityNATSource)
		} else if c.Hook != nil {
			c.Type, c.Priority = cmp.Or(c.Type, nftables.ChainTypeFilter), cmp.Or(c.Priority, nftables.ChainPriorityFilter)
		}
		added := conn.AddChain(&nftables.Chain{Name: c.Name, Table: target, Type: c.Type, Hooknum: c.Hook, Priority: c.Priority})
		for _, r := range c.Rules {
			conn.AddRule(&nftables.Rule{Table: target, Chain: added, Exprs: r})
		}
	}
	return nil
}
