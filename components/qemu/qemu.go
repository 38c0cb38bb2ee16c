// Package qemu runs rented guests, each with a user, a cgroup, a sandbox and a fenced namespace of its own.
//
// A guest outlives a crash of the daemon, and Open adopts it again. Close, a power cut or a failure of QEMU leaves it
// Stopped, and Revive runs it again. Only Destroy, Sweep and the guest's own poweroff remove a disk.
// docs/market-reference.md says what a guest can rely on.
package qemu

import (
	"errors"
	"fmt"
	"regexp"
	"time"

	"github.com/berth/berth/components/qemu/internal/report"
	"github.com/berth/berth/components/qemu/internal/seed"
)

// Overhead is the memory that a guest's cgroup gets for QEMU itself, on top of Spec.Memory.
const Overhead = 384 << 20

// The limits of a Spec.
const (
	MaxCPUs     = 255
	MinMemory   = 256 << 20
	MaxDisk     = 2047 << 30
	MaxUserData = 1 << 20
)

// TokenPath is what `guest-login.sh token AUDIENCE` asks of the guest's handler: a GET with the query parameter
// "audience". The script prints the body of a 200, and fails with the body of any other answer.
const TokenPath = "/v1/token"

// AcceptPath is where requesters expect to find the contract in a guest.
const AcceptPath = "/root/secrets/publicdomainrelay.com/market/accept.json"

// ErrInvalid marks a Spec that no retry can start.
var ErrInvalid = errors.New("this guest cannot be made")

// Spec describes a guest.
type Spec struct {
	// ID is the caller's name for the guest: 1 to 63 lower-case letters, digits and inner hyphens.
	ID string
	// Hostname may be any text, such as a role. It is cut down to a DNS label.
	Hostname string
	CPUs     int
	// Memory and Disk are in bytes. A disk is sparse, and never smaller than the image.
	Memory, Disk int64
	// UserData reaches cloud-init byte for byte.
	UserData []byte
	// Files are in place before the user data is acted on.
	Files []File
	// CA holds PEM certificates that the guest trusts besides the public ones.
	CA []byte
	// ExpiresAt is when Sweep may destroy the guest, if it does not run then. Zero is never.
	ExpiresAt time.Time
}

func (s Spec) check() error {
	switch wellFormed, _ := regexp.MatchString(`^[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?$`, s.ID); {
	case !wellFormed:
		return fmt.Errorf("%w: the id %.80q is not 1 to 63 lower-case letters, digits and inner hyphens", ErrInvalid, s.ID)
	case s.CPUs < 1 || s.CPUs > MaxCPUs:
		return fmt.Errorf("%w: it needs 1 to %d CPUs", ErrInvalid, MaxCPUs)
	case s.Memory < MinMemory:
		return fmt.Errorf("%w: it needs at least %d MiB of memory", ErrInvalid, MinMemory>>20)
	case s.Disk > MaxDisk:
		return fmt.Errorf("%w: its disk can have at most %d GiB", ErrInvalid, MaxDisk>>30)
	case len(s.UserData) > MaxUserData:
		return fmt.Errorf("%w: its user data can have at most %d KiB", ErrInvalid, MaxUserData>>10)
	}
	return nil
}

// File is a file for the guest, owned by root: an absolute Path, a Mode and its Content.
type File = seed.File

// Status is what is known of a guest. It survives restarts, and each field but State is final once it is set.
type Status struct {
	ID        string    `json:"id"`
	CPUs      int       `json:"cpus"`
	Memory    int64     `json:"memory"`
	Disk      int64     `json:"disk"`
	StartedAt time.Time `json:"startedAt"`
	ExpiresAt time.Time `json:"expiresAt,omitzero"`
	State     State     `json:"-"`
	// Address is the first line of the guest's /run/guest-fqdn: printable ASCII, and otherwise unchecked.
	// An iroh ticket without a relay has the host's public address in place of the guest's own.
	Address string `json:"address,omitempty"`
	// HostKeys has one key of each type, at most 8, with ssh-ed25519 among them.
	HostKeys []HostKey `json:"hostKeys,omitempty"`
	// End is nil unless the guest will never run again.
	End *End `json:"end,omitempty"`
}

// State says whether a guest runs now.
type State string

// The states of a guest.
const (
	Running State = "Running"
	// Paused lasts while the host's disk is nearly full.
	Paused State = "Paused"
	// Stopped means that the guest has no QEMU.
	Stopped State = "Stopped"
)

// HostKey is a key of the guest's sshd, in the form of the market's vm.hostKeys event.
type HostKey = report.HostKey

// End says why a guest will never run again: it turned itself off, or it cannot return.
type End struct {
	Reason Reason    `json:"reason"`
	At     time.Time `json:"at"`
	// Detail is for the operator.
	Detail string `json:"detail,omitempty"`
}

// Reason is spelled as in the market's vm.terminated event.
type Reason string

// The ways in which a guest ends without being destroyed.
const (
	PoweredOff  Reason = "guest_poweroff"
	Exited      Reason = "vmm_exited"
	OutOfMemory Reason = "oom"
	HostReboot  Reason = "host_reboot"
)

// Accelerator is how QEMU runs a guest's code.
type Accelerator string

// Acceleration is what new guests run under.
type Acceleration struct {
	Accelerator Accelerator
	// NoKVM says why KVM was tried and not chosen.
	NoKVM string
}

// The accelerators. TCG is software emulation, and many times as slow.
const (
	KVM Accelerator = "kvm"
	TCG Accelerator = "tcg"
)
