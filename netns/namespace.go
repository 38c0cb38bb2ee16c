//go:build linux

// Package netns gives each tenant a network namespace, a subnet and a fence, through netlink alone.
//
// A namespace has no name on disk. It lives as long as a process is in it or Berth holds it, so a crash
// leaks none, and a new daemon finds it again through a surviving process.
package netns

import (
	"fmt"
	"os"
	"runtime"

	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netns"
	"golang.org/x/sys/unix"
)

// Namespace is a handle on a network namespace.
type Namespace struct{ handle netns.NsHandle }

// New returns a namespace with nothing in it but a loopback interface.
func New() (*Namespace, error) {
	ns := &Namespace{handle: netns.None()}
	err := onSpareThread(func() (err error) {
		if ns.handle, err = netns.New(); err != nil {
			return err
		}
		loopback, err := netlink.LinkByName("lo")
		if err != nil {
			return err
		}
		return netlink.LinkSetUp(loopback)
	})
	if err != nil {
		ns.Close()
		return nil, fmt.Errorf("make a network namespace: %w", err)
	}
	return ns, nil
}

// OfProcess returns the namespace that a process is in.
func OfProcess(pid int) (*Namespace, error) { return At(fmt.Sprintf("/proc/%d/ns/net", pid)) }

// At returns the namespace that is mounted at a path.
func At(path string) (*Namespace, error) {
	handle, err := netns.GetFromPath(path)
	if err != nil {
		return nil, fmt.Errorf("open the network namespace %s: %w", path, err)
	}
	return &Namespace{handle: handle}, nil
}

// Do runs fn inside the namespace, on a thread that ends with it, so fn may change anything else about
// the thread too. Sockets that fn opens stay in the namespace; goroutines that it starts are outside.
func (n *Namespace) Do(fn func() error) error {
	return onSpareThread(func() error {
		if err := netns.Set(n.handle); err != nil {
			return fmt.Errorf("enter the network namespace: %w", err)
		}
		return fn()
	})
}

// FD returns the descriptor by which netlink names the namespace. It is valid until Close.
func (n *Namespace) FD() int { return int(n.handle) }

// Close lets go of the namespace.
func (n *Namespace) Close() {
	if n.handle.IsOpen() {
		n.handle.Close()
	}
}

func onSpareThread(fn func() error) error {
	result := make(chan error, 1)
	go func() {
		// Go ends a thread whose goroutine returns while locked to it.
		runtime.LockOSThread()
		if unix.Gettid() != os.Getpid() {
			result <- fn()
			return
		}
		// The main thread cannot end, and /proc/self speaks for it. Holding it forces another.
		defer runtime.UnlockOSThread()
		result <- onSpareThread(fn)
	}()
	return <-result
}
