//go:build linux

package netns

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"net/netip"
	"os"
	"slices"
	"strings"
	"time"

	"github.com/gofrs/flock"
	"github.com/vishvananda/netlink"
)

const (
	globalForwarding = "ipv4/ip_forward"
	// forwardingLock orders the appliances and the node of one machine, which share its links.
	forwardingLock = "/run/berth-forwarding.lock"
	lockTimeout    = 10 * time.Second

	// These are the values of a link's forwarding setting. The kernel takes any number but zero for "on", so Berth marks the
	// links that it switched on with one of its own. That outlasts a crash, and whoever sets ip_forward later overwrites it.
	forwardingOff      = "0"
	forwardingOn       = "1"
	forwardingForBerth = "2"
)

// Forwarding makes the machine route for one range of Berth's, and for nothing else that it did not route for before.
//
// It leaves ip_forward alone. Linux forwards a packet if the link that it arrives by has forwarding on, so Berth's own links
// get that, and the machine's other links get it behind a guard that lets only packets for Berth's ranges through.
// All of the state is in the kernel. It is not safe for concurrent use.
type Forwarding struct {
	// Range holds the addresses behind Berth's links.
	Range netip.Prefix
	// Owns reports whether a link is Berth's.
	Owns func(link string) bool

	written guard
}

// Refresh follows the machine's links and settings, and repairs what another program has removed. It acts on the calling
// thread's network namespace.
func (f *Forwarding) Refresh() error {
	return withForwardingLock(func(links map[string]string, present guard) error {
		global, err := readSysctl(globalForwarding)
		if err != nil {
			return err
		}
		var wanted guard
		changes := map[string]string{}
		for link, value := range links {
			switch {
			case f.Owns(link), global != forwardingOff && value == forwardingForBerth:
				changes[link] = forwardingOn
			case global == forwardingOff && (value == forwardingOff || value == forwardingForBerth):
				changes[link] = forwardingForBerth
				wanted.links = append(wanted.links, link)
			}
		}
		if wanted.links != nil {
			wanted.ranges = append(slices.Clone(present.ranges), f.Range)
		}
		// The guard comes first, so that no link is open in between.
		if wanted = wanted.sorted(); !wanted.equal(f.written) || !wanted.equal(present) || !wanted.tableIntact() {
			if err := wanted.replace(present); err != nil {
				return err
			}
			f.written = wanted
		}
		return setForwarding(links, changes)
	})
}

// Close gives the machine's links their settings back, unless another appliance or a node still routes through them.
func (f *Forwarding) Close() error {
	return withForwardingLock(func(links map[string]string, present guard) error {
		routes, err := netlink.RouteList(nil, netlink.FAMILY_V4)
		if err != nil && !errors.Is(err, netlink.ErrDumpInterrupted) {
			return fmt.Errorf("list the routes: %w", err)
		}
		// A range without a route may be left from a crash. If its owner runs, the next Refresh puts it back.
		wanted := guard{ranges: slices.DeleteFunc(slices.Clone(present.ranges), func(other netip.Prefix) bool {
			return other == f.Range || !slices.ContainsFunc(routes, func(route netlink.Route) bool {
				to := prefixOf(route.Dst)
				return to.Bits() >= other.Bits() && other.Overlaps(to)
			})
		})}
		changes := map[string]string{}
		for link, value := range links {
			if value == forwardingForBerth && len(wanted.ranges) > 0 {
				wanted.links = append(wanted.links, link)
			} else if value == forwardingForBerth {
				changes[link] = forwardingOff
			}
		}
		if err := setForwarding(links, changes); err != nil {
			return err
		}
		return wanted.sorted().replace(present)
	})
}

// withForwardingLock calls change with each link's forwarding setting, and with the guard as the routing rules have it.
func withForwardingLock(change func(links map[string]string, present guard) error) error {
	ctx, cancel := context.WithTimeout(context.Background(), lockTimeout)
	defer cancel()
	lock := flock.New(forwardingLock)
	if _, err := lock.TryLockContext(ctx, 5*time.Millisecond); err != nil {
		return fmt.Errorf("lock %s: %w", forwardingLock, err)
	}
	defer lock.Close()
	entries, err := os.ReadDir("/proc/sys/net/ipv4/conf")
	if err != nil {
		return fmt.Errorf("list the links' settings: %w", err)
	}
	links := map[string]string{}
	for _, entry := range entries {
		if name := entry.Name(); name != "all" && name != "default" && name != "lo" {
			// A link may go at any moment.
			if links[name], err = readSysctl(linkForwarding(name)); errors.Is(err, fs.ErrNotExist) {
				delete(links, name)
			} else if err != nil {
				return err
			}
		}
	}
	present, err := readGuard()
	if err != nil {
		return err
	}
	return change(links, present)
}

func setForwarding(links, changes map[string]string) error {
	for link, value := range changes {
		if links[link] == value {
			continue
		}
		if err := sysctl(linkForwarding(link), value); err != nil && !errors.Is(err, fs.ErrNotExist) {
			return err
		}
	}
	return nil
}

// ForwardFrom lets the packets that arrive by a new link of Berth's be forwarded, without waiting for a Refresh.
func ForwardFrom(link string) error { return sysctl(linkForwarding(link), forwardingOn) }

func linkForwarding(link string) string { return "ipv4/conf/" + link + "/forwarding" }

// sysctl changes a setting of the calling thread's network namespace.
func sysctl(name, value string) error {
	if err := os.WriteFile("/proc/sys/net/"+name, []byte(value), 0o644); err != nil {
		return fmt.Errorf("change a kernel setting: %w", err)
	}
	return nil
}

func readSysctl(name string) (string, error) {
	value, err := os.ReadFile("/proc/sys/net/" + name)
	if err != nil {
		return "", fmt.Errorf("read a kernel setting: %w", err)
	}
	return strings.TrimSpace(string(value)), nil
}
