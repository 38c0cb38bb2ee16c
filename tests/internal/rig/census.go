//go:build linux

package rig

import (
	"fmt"
	"net"
	"os"
	"path/filepath"
	"strings"
	"time"

	"github.com/google/nftables"
	"github.com/vishvananda/netlink"

	"github.com/berth/berth/netns"
)

// Census counts all that a cluster takes of the host.
func (d *Daemon) Census() map[string]int {
	d.T.Helper()
	counts := map[string]int{}
	Check(d.T, d.Do(func() error {
		links, err := netlink.LinkList()
		if counts["links"] = len(links); err != nil {
			return err
		}
		conn := new(nftables.Conn)
		chains, err := conn.ListChains()
		for _, chain := range chains {
			rules, err := conn.GetRules(chain.Table, chain)
			if counts["rules"] += len(rules); err != nil {
				return err
			}
		}
		return err
	}))
	descriptors, _ := filepath.Glob(fmt.Sprintf("/proc/%d/fd/*", d.Status.PID))
	for _, path := range descriptors {
		if target, _ := os.Readlink(path); strings.HasPrefix(target, "net:") {
			counts["namespaces"]++
		}
	}
	groups, err := d.Group().Children()
	Check(d.T, err)
	counts["cgroups"] = len(groups)
	for name, dir := range map[string]string{"directories": filepath.Join(d.State, "clusters"), "sockets": "/run/berth/" + d.Status.Appliance} {
		entries, _ := os.ReadDir(dir)
		counts[name] = len(entries)
	}
	own := "berth_" + d.Status.Appliance
	for _, table := range []struct{ database, name string }{
		{"postgres", "pg_database"}, {"postgres", "pg_roles"}, {own, "instances"}, {own, "credentials"}, {own, "secrets"},
	} {
		counts[table.name] = d.Count(table.database, "SELECT count(*) FROM "+table.name)
	}
	return counts
}

// Reaches reports whether a TCP connection can be opened from a namespace.
func Reaches(from *netns.Namespace, address string) bool {
	return from.Do(func() error {
		conn, err := net.DialTimeout("tcp", address, 3*time.Second)
		if err == nil {
			conn.Close()
		}
		return err
	}) == nil
}
