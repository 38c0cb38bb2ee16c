//go:build linux

package rig

import (
	"bytes"
	"os"
	"time"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
)

// SetLink raises or lowers one of the host's links.
func (h *Host) SetLink(name string, up bool) {
	h.T.Helper()
	Check(h.T, h.Do(func() error {
		link, err := netlink.LinkByName(name)
		if err != nil {
			return err
		} else if up {
			return netlink.LinkSetUp(link)
		}
		return netlink.LinkSetDown(link)
	}))
}

// LongCable is a Cable with a round trip. The test process holds the packets back, since not every kernel has netem.
func (h *Host) LongCable(name, address string, peer *Host, peerAddress string, roundTrip time.Duration) {
	h.T.Helper()
	near, far := h.openTun(name), peer.openTun(name)
	go delay(near, far, roundTrip/2)
	go delay(far, near, roundTrip/2)
	h.AddAddress(name, address)
	peer.AddAddress(name, peerAddress)
}

// openTun makes a device that passes up to 64 KiB of TCP or UDP at a time, as a veth does.
func (h *Host) openTun(name string) (tun *os.File) {
	h.T.Helper()
	Check(h.T, h.Do(func() error {
		request, err := unix.NewIfreq(name)
		if err != nil {
			return err
		}
		fd, err := unix.Open("/dev/net/tun", unix.O_RDWR|unix.O_CLOEXEC|unix.O_NONBLOCK, 0)
		if err != nil {
			return err
		}
		request.SetUint16(unix.IFF_TUN | unix.IFF_NO_PI | unix.IFF_VNET_HDR)
		err = unix.IoctlIfreq(fd, unix.TUNSETIFF, request)
		tun = os.NewFile(uintptr(fd), name)
		h.T.Cleanup(func() { tun.Close() })
		if err != nil {
			return err
		}
		// Linux can do it for UDP since 6.2.
		const tcp, udp = unix.TUN_F_CSUM | unix.TUN_F_TSO4, unix.TUN_F_USO4 | unix.TUN_F_USO6
		if unix.IoctlSetInt(fd, unix.TUNSETOFFLOAD, tcp|udp) != nil {
			err = unix.IoctlSetInt(fd, unix.TUNSETOFFLOAD, tcp)
		}
		return err
	}))
	h.Output(h.Command("ip", "link", "set", name, "txqueuelen", "20000"))
	return tun
}

func delay(from, to *os.File, by time.Duration) {
	type packet struct {
		data []byte
		due  time.Time
	}
	underway := make(chan packet, 1<<16)
	defer close(underway)
	go func() {
		for p := range underway {
			// Go's timers round up to a millisecond.
			for wait := time.Until(p.due); wait > 0; wait = time.Until(p.due) {
				_ = unix.Nanosleep(new(unix.NsecToTimespec(int64(wait))), nil) // a signal only makes it shorter
			}
			_, _ = to.Write(p.data) // a cable may lose a packet
		}
	}()
	for buffer := make([]byte, 128<<10); ; {
		n, err := from.Read(buffer)
		if err != nil {
			return
		}
		underway <- packet{bytes.Clone(buffer[:n]), time.Now().Add(by)}
	}
}
