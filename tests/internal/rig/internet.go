//go:build linux

package rig

import (
	"fmt"
	"os"
	"testing"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"
)

// An Internet is a router that joins test hosts and leads nowhere else. Its addresses look public, as libp2p requires.
type Internet struct {
	*Host
	cables int
}

// NewInternet returns one that has no hosts yet.
func NewInternet(t testing.TB) *Internet { return &Internet{Host: newRouter(t)} }

func newRouter(t testing.TB) *Host {
	h := NewHost(t)
	Check(t, h.Do(func() error { return os.WriteFile("/proc/sys/net/ipv4/ip_forward", []byte("1"), 0) }))
	return h
}

// Connect gives a host the address 11.0.N.2, where N counts from 1.
func (i *Internet) Connect(h *Host) *Host {
	i.cables++
	i.Cable(fmt.Sprint("wan", i.cables), fmt.Sprintf("11.0.%d.1/24", i.cables), h, fmt.Sprintf("11.0.%d.2/24", i.cables))
	h.RouteVia(fmt.Sprintf("11.0.%d.1", i.cables))
	return h
}

// BehindNAT returns a host behind a home router, which masquerades and answers nobody.
func (i *Internet) BehindNAT() *Host {
	t := i.T
	router, h := i.Connect(newRouter(t)), NewHost(t)
	router.Cable("lan", "192.168.1.1/24", h, "192.168.1.2/24")
	h.RouteVia("192.168.1.1")
	rules, err := nftables.New(nftables.WithNetNSFd(router.FD()))
	Check(t, err)
	table := rules.AddTable(&nftables.Table{Family: nftables.TableFamilyIPv4, Name: "home"})
	rules.AddChain(&nftables.Chain{
		Table: table, Name: "in", Type: nftables.ChainTypeFilter, Hooknum: nftables.ChainHookInput, Priority: nftables.ChainPriorityFilter,
		Policy: new(nftables.ChainPolicyDrop),
	})
	out := rules.AddChain(&nftables.Chain{
		Table: table, Name: "out", Type: nftables.ChainTypeNAT, Hooknum: nftables.ChainHookPostrouting, Priority: nftables.ChainPriorityNATSource,
	})
	rules.AddRule(&nftables.Rule{Table: table, Chain: out, Exprs: []expr.Any{&expr.Masq{}}})
	Check(t, rules.Flush())
	return h
}
