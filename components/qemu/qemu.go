// Package qemu runs rented guests, each with a user, a cgroup, a sandbox and a fenced namespace of its own.
//
// A guest outlives the daemon, and Open adopts it again. It is never started a second time: once it has ended,
// only its Status and its serial output remain, until Destroy. docs/guests.md says what a guest can rely on.
package qemu

import (
	"errors"
	"io/fs"
	"net/netip"
	"time"
)

// Overhead is the memory that a guest's cgroup gets for QEMU itself, on top of Spec.Memory.
const Overhead = 384 << 20

// The limits of a Spec.
const (
	MaxCPUs     = 255
	MinMemory   = 256 << 20
	MaxDisk     = 2 << 40
	MaxUserData = 1 << 20
)

// TokenPath is what `guest-login.sh token AUDIENCE` asks of the guest's handler: a GET with the query parameter
// "audience". The script prints the body of a 200, and fails with the body of any other answer.
const TokenPath = "/v1/token"

// The guest's paths that the bid's configuration and a requester's user data may name.
const (
	// ProgramPath is Berth's own binary.
	ProgramPath = "/usr/local/bin/berth"
	// AcceptPath is where requesters expect the contract.
	AcceptPath = "/root/secrets/publicdomainrelay.com/market/accept.json"
)

var (
	// ErrInvalid marks a Spec that no retry can start.
	ErrInvalid = errors.New("this guest cannot be made")
	// ErrNotFound means that no guest has the id.
	ErrNotFound = errors.New("there is no such guest")
)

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
}

// File is a file for the guest, owned by root.
type File struct {
	// Path is absolute.
	Path    string
	Mode    fs.FileMode
	Content []byte
}

// Network is what guests may reach besides the public internet, and how fast.
type Network struct {
	// Openings are reachable by TCP and UDP although they are behind the fence. One on the host's loopback
	// is reached by TCP alone, on the same port of the guest's gateway.
	Openings []netip.AddrPort
	// Hosts answers guests' DNS questions for a name and for all names below it. A loopback address
	// is given out as the gateway's.
	Hosts map[string]netip.Addr
	// Bandwidth caps each guest, in bits per second and in each direction. Zero is no cap.
	Bandwidth int64
	// Mail opens TCP port 25.
	Mail bool
}

// Status is what is known of a guest. It survives restarts, and each field is final once it is set.
type Status struct {
	ID        string    `json:"id"`
	CPUs      int       `json:"cpus"`
	Memory    int64     `json:"memory"`
	Disk      int64     `json:"disk"`
	StartedAt time.Time `json:"startedAt"`
	// Address is the first line of the guest's /run/guest-fqdn: printable ASCII, and otherwise unchecked.
	Address string `json:"address,omitempty"`
	// HostKeys has one key of each type, at most 8, with ssh-ed25519 among them.
	HostKeys []HostKey `json:"hostKeys,omitempty"`
	// End is nil while the guest runs.
	End *End `json:"end,omitempty"`
}

// HostKey is a key of the guest's sshd, in the form of the market's vm.hostKeys event.
type HostKey struct {
	Type string `json:"type"`
	// PublicKey is the base64 blob alone.
	PublicKey   string `json:"publicKey"`
	Fingerprint string `json:"fingerprint"`
}

// End says how a guest ended by itself.
type End struct {
	Reason Reason    `json:"reason"`
	At     time.Time `json:"at"`
	// Detail is for the operator.
	Detail string `json:"detail,omitempty"`
}

// Reason is spelled as in the market's vm.terminated event.
type Reason string

// The ways in which a guest ends by itself.
const (
	PoweredOff  Reason = "guest_poweroff"
	Exited      Reason = "vmm_exited"
	OutOfMemory Reason = "oom"
	HostReboot  Reason = "host_reboot"
)

// Accelerator is how QEMU runs a guest's code.
type Accelerator string

// The accelerators. Under TCG, which is software emulation, a boot takes about ten times as long.
const (
	KVM Accelerator = "kvm"
	TCG Accelerator = "tcg"
)
