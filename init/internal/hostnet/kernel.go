package hostnet

import (
	"context"
	"encoding/binary"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"strings"
	"sync"
	"syscall"
	"time"

	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"github.com/berth/berth/appliance/config/netconfig"
)

// maxResolvers bounds what routers can make a link remember.
const maxResolvers = 8

// A kernelWatch hears of changes to links and addresses, and of the resolvers in router advertisements, which
// the kernel leaves to us.
type kernelWatch struct {
	socket  *nl.NetlinkSocket
	changed func()

	mu        sync.Mutex
	resolvers map[int]map[netip.Addr]time.Time // when each expires; there is an entry for each link that we follow
}

func watchKernel(changed func()) (*kernelWatch, error) {
	socket, err := nl.Subscribe(unix.NETLINK_ROUTE, unix.RTNLGRP_LINK, unix.RTNLGRP_IPV4_IFADDR, unix.RTNLGRP_IPV6_IFADDR, unix.RTNLGRP_ND_USEROPT)
	if err != nil {
		return nil, fmt.Errorf("watch the links: %w", err)
	}
	return &kernelWatch{socket: socket, changed: changed, resolvers: map[int]map[netip.Addr]time.Time{}}, nil
}

func (w *kernelWatch) run(ctx context.Context) {
	context.AfterFunc(ctx, w.socket.Close)
	for ctx.Err() == nil {
		messages, _, err := w.socket.Receive()
		// An error means that messages were lost.
		changed := err != nil
		for _, message := range messages {
			changed = w.handle(message) || changed
		}
		if changed {
			w.changed()
		}
		if err != nil && ctx.Err() == nil {
			time.Sleep(100 * time.Millisecond)
		}
	}
}

// handle reports whether a message matters. Those about the daemon's links, which may be thousands, do not.
func (w *kernelWatch) handle(message syscall.NetlinkMessage) bool {
	if kind := message.Header.Type; kind == unix.RTM_NEWLINK || kind == unix.RTM_DELLINK {
		link, err := netlink.LinkDeserialize(nil, message.Data)
		return err != nil || !strings.HasPrefix(link.Attrs().Name, netconfig.ReservedPrefix)
	}
	if len(message.Data) < 16 {
		return false
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	// Both struct ifaddrmsg and struct nduseroptmsg have the link's index here.
	known, followed := w.resolvers[int(binary.NativeEndian.Uint32(message.Data[4:]))]
	if !followed || message.Header.Type != unix.RTM_NEWNDUSEROPT {
		return followed
	}
	servers, lifetime := parseRDNSS(message.Data[16:])
	for _, server := range servers {
		if _, ok := known[server]; ok || len(known) < maxResolvers {
			known[server] = time.Now().Add(lifetime)
		}
	}
	return len(servers) > 0
}

// parseRDNSS reads the option of RFC 8106, section 5.1. It returns nothing for any other.
func parseRDNSS(option []byte) (servers []netip.Addr, lifetime time.Duration) {
	const rdnss = 25
	if len(option) < 8 || option[0] != rdnss || option[1] < 3 || len(option) < 8*int(option[1]) {
		return nil, 0
	}
	for raw := range slices.Chunk(option[8:8*int(option[1])], 16) {
		if server, ok := netip.AddrFromSlice(raw); ok && !server.IsUnspecified() {
			servers = append(servers, server)
		}
	}
	return servers, time.Duration(binary.BigEndian.Uint32(option[4:])) * time.Second
}

// follow starts to watch a link, and returns the resolvers that its routers announce.
func (w *kernelWatch) follow(index int, name string) (servers []netip.Addr) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.resolvers[index] == nil {
		w.resolvers[index] = map[netip.Addr]time.Time{}
	}
	maps.DeleteFunc(w.resolvers[index], func(_ netip.Addr, expires time.Time) bool { return !time.Now().Before(expires) })
	for _, server := range slices.SortedFunc(maps.Keys(w.resolvers[index]), netip.Addr.Compare) {
		if server.IsLinkLocalUnicast() {
			server = server.WithZone(name)
		}
		servers = append(servers, server)
	}
	return servers
}

func (w *kernelWatch) forget(index int) {
	w.mu.Lock()
	defer w.mu.Unlock()
	delete(w.resolvers, index)
}
