//go:build linux

package mesh

import (
	"errors"
	"fmt"
	"net/netip"
	"os"

	"github.com/vishvananda/netlink"
	"go4.org/netipx"
	"golang.org/x/sys/unix"

	"github.com/berth/berth/netns"
)

// openDevice makes the tun device, which lasts until the file is closed.
func openDevice(self netip.Addr, routes []netip.Prefix) (*os.File, error) {
	fd, err := unix.Open("/dev/net/tun", unix.O_RDWR|unix.O_CLOEXEC|unix.O_NONBLOCK, 0)
	if err != nil {
		return nil, fmt.Errorf("open /dev/net/tun, which needs root and the kernel module tun: %w", err)
	}
	if err = attach(fd); err == nil {
		err = configure(self, routes)
	}
	if err != nil {
		return nil, errors.Join(err, unix.Close(fd))
	}
	// Go's poller must not see the descriptor before it has a device, or it never reports a packet.
	return os.NewFile(uintptr(fd), Device), nil
}

func attach(fd int) error {
	request, _ := unix.NewIfreq(Device) // the name is short enough
	request.SetUint16(unix.IFF_TUN | unix.IFF_NO_PI | unix.IFF_VNET_HDR | unix.IFF_TUN_EXCL)
	if err := unix.IoctlIfreq(fd, unix.TUNSETIFF, request); errors.Is(err, unix.EBUSY) {
		return fmt.Errorf("the device %s exists already: stop the other `berth node` on this machine", Device)
	} else if err != nil {
		return fmt.Errorf("make the device %s: %w", Device, err)
	}
	// TCP then passes up to 64 KiB in one system call, and nobody cuts it up or sums it unless it leaves the far node.
	if err := unix.IoctlSetInt(fd, unix.TUNSETOFFLOAD, unix.TUN_F_CSUM|unix.TUN_F_TSO4); err != nil {
		return fmt.Errorf("turn on offloading for %s: %w", Device, err)
	}
	return nil
}

func configure(self netip.Addr, routes []netip.Prefix) error {
	device, err := netlink.LinkByName(Device)
	if err != nil {
		return fmt.Errorf("find the device %s: %w", Device, err)
	}
	// An MTU below IPv6's least also keeps that off the device.
	if err := netlink.LinkSetMTU(device, MTU); err != nil {
		return fmt.Errorf("set the MTU of %s: %w", Device, err)
	}
	if err := netlink.AddrAdd(device, &netlink.Addr{IPNet: netlink.NewIPNet(self.AsSlice())}); err != nil {
		return fmt.Errorf("give %s the address %s: %w", Device, self, err)
	}
	if err := netns.ForwardFrom(Device); err != nil {
		return err
	}
	if err := netlink.LinkSetUp(device); err != nil {
		return fmt.Errorf("bring up %s: %w", Device, err)
	}
	for _, prefix := range routes {
		route := &netlink.Route{LinkIndex: device.Attrs().Index, Dst: netipx.PrefixIPNet(prefix), Src: self.AsSlice(), Scope: netlink.SCOPE_LINK}
		if err := netlink.RouteAdd(route); errors.Is(err, unix.EEXIST) {
			return fmt.Errorf("this machine has a route to %s already: take it out of its other cluster or network first", prefix)
		} else if err != nil {
			return fmt.Errorf("route %s to %s: %w", prefix, Device, err)
		}
	}
	return nil
}
