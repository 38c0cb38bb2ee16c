//go:build linux

package bidder

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"strings"
	"sync"
	"time"

	"github.com/bluesky-social/indigo/atproto/syntax"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/components/atproto"
	"github.com/berth/berth/components/atproto/market"
	"github.com/berth/berth/components/qemu"
)

// Guests is what a bidder needs of a *qemu.Host.
type Guests interface {
	Start(ctx context.Context, spec qemu.Spec) error
	Revive(ctx context.Context, id string) error
	Get(id string) (qemu.Status, bool)
	List() []qemu.Status
	Destroy(id string) error
	Keep(id string, until time.Time) error
	CheckSpace() error
}

// Machine is the host whose CPUs and memory are sold. All its bidders share one, so that no two sell the same.
type Machine struct {
	Guests
	// Size is all that the host has.
	Size api.Capacity

	mu       sync.Mutex
	reserved map[string]api.Capacity
}

// NewMachine returns a machine with no reservations.
func NewMachine(guests Guests, size api.Capacity) *Machine {
	return &Machine{Guests: guests, Size: size, reserved: map[string]api.Capacity{}}
}

// Check returns an error if the machine cannot carry a sale.
func (m *Machine) Check(sale api.Sale) error {
	_, err := newTerms(sale, m.Size)
	return err
}

// A load is what the guests of all bidders hold.
type load struct {
	api.Capacity
	guests int64
}

// held also counts the guests that have not ended: after a restart, their bidder may not have reserved for them yet.
func (m *Machine) held() (sum load) {
	holds := maps.Clone(m.reserved)
	for _, guest := range m.List() {
		if guest.End == nil {
			holds[guest.ID] = api.Capacity{CPUs: int64(guest.CPUs), MemoryMiB: guest.Memory >> 20}
		}
	}
	for _, hold := range holds {
		sum = load{add(sum.Capacity, hold), sum.guests + 1}
	}
	return sum
}

func (m *Machine) inUse() load {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.held()
}

// reserve holds capacity for a guest, unless check objects to what is held already.
func (m *Machine) reserve(id string, wanted api.Capacity, check func(held load) error) error {
	m.mu.Lock()
	defer m.mu.Unlock()
	if err := check(m.held()); err != nil {
		return err
	}
	m.reserved[id] = wanted
	return nil
}

func (m *Machine) release(id string) {
	m.mu.Lock()
	defer m.mu.Unlock()
	delete(m.reserved, id)
}

const (
	maxRole = 256
	// clockSlack is how far ahead a peer's clock may be.
	clockSlack = 5 * time.Minute
	// hostMiB is the memory that the host keeps, whatever is for sale.
	hostMiB     = 512
	overheadMiB = qemu.Overhead >> 20
)

// terms are a Sale with its defaults filled in.
type terms struct {
	capacity, perRequester api.Capacity
	// largest is the most that one guest may have. Overcommitting sells more guests, not wider ones.
	largest api.Capacity
	// ceilingMiB bounds the guests' memory together with that of their QEMUs, which many small guests would multiply.
	ceilingMiB  int64
	maxDiskMiB  int64
	maxGuests   int64
	maxBids     int64
	maxLifetime time.Duration
}

func newTerms(sale api.Sale, host api.Capacity) (terms, error) {
	if sale.CPUs > host.CPUs {
		return terms{}, fmt.Errorf("sell.cpus is %d and this machine has %d: lower it, and raise the overcommit to sell more", sale.CPUs, host.CPUs)
	}
	if sale.MemoryMiB > host.MemoryMiB {
		return terms{}, fmt.Errorf("%d MiB are for sale and this machine has %d: memory is never overcommitted", sale.MemoryMiB, host.MemoryMiB)
	}
	if host.CPUs > 2 {
		host.CPUs--
	}
	cpus, memory := cmp.Or(sale.CPUs, host.CPUs), cmp.Or(sale.MemoryMiB, host.MemoryMiB-max(host.MemoryMiB/4, 1024))
	ceiling := host.MemoryMiB - hostMiB
	if memory = min(memory, ceiling-overheadMiB); memory < qemu.MinMemory>>20 {
		return terms{}, fmt.Errorf("less than one guest's %d MiB is for sale: add memory, or say how much to sell", qemu.MinMemory>>20)
	}
	t := terms{
		capacity:   api.Capacity{CPUs: cpus * cmp.Or(sale.CPUOvercommitPercent, 100) / 100, MemoryMiB: memory},
		maxDiskMiB: min(cmp.Or(sale.MaxDiskMiB, 100<<10), qemu.MaxDisk>>20), maxLifetime: market.Lifetime, ceilingMiB: ceiling,
		maxGuests: sale.MaxGuests.Or(64), maxBids: sale.MaxBids.Or(20_000),
	}
	t.perRequester = api.Capacity{CPUs: cmp.Or(sale.PerRequester.CPUs, t.capacity.CPUs), MemoryMiB: cmp.Or(sale.PerRequester.MemoryMiB, memory)}
	t.largest = api.Capacity{CPUs: min(cpus, t.perRequester.CPUs, qemu.MaxCPUs), MemoryMiB: min(memory, t.perRequester.MemoryMiB)}
	if sale.MaxLifetime != nil {
		t.maxLifetime = sale.MaxLifetime.Duration
	}
	return t, nil
}

// An order is a VM as this bidder would run it.
type order struct {
	api.Capacity
	DiskMiB   int64     `json:"diskMiB"`
	Role      string    `json:"role"`
	ExpiresAt time.Time `json:"expiresAt"`
}

func cpusOf(vm market.VM) int64 { return *cmp.Or(vm.CPUs, new(int64(2))) }

// read returns the order, or why it can never be served here.
func (t terms) read(vm market.VM, now time.Time) (o order, err error) {
	o = order{Role: vm.Role, ExpiresAt: now.Add(min(market.Lifetime, t.maxLifetime))}
	o.CPUs = cpusOf(vm)
	if o.MemoryMiB, err = market.ParseSize(cmp.Or(vm.Mem, "4G")); err != nil {
		return o, fmt.Errorf("mem: %w", err)
	}
	if o.DiskMiB, err = market.ParseSize(cmp.Or(vm.Disk, fmt.Sprint(min(10<<10, t.maxDiskMiB)))); err != nil {
		return o, fmt.Errorf("disk: %w", err)
	}
	if vm.ExpiresAt != "" {
		o.ExpiresAt = atproto.ParseTime(vm.ExpiresAt)
	}
	switch {
	case vm.Kind != "" && vm.Kind != "vm":
		err = fmt.Errorf("only VMs are sold, not the kind %.40q", vm.Kind)
	case vm.Image != nil || vm.NestedVirt:
		err = errors.New("neither a requester's own image nor nested virtualisation is offered")
	case vm.Role == "" || len(vm.Role) > maxRole:
		err = fmt.Errorf("role must have 1 to %d bytes", maxRole)
	case strings.TrimSpace(vm.UserData) == "" || len(vm.UserData) > qemu.MaxUserData:
		err = fmt.Errorf("user_data must have 1 to %d bytes", qemu.MaxUserData)
	case strings.Contains(vm.UserData, "/etc/socialweb-guest-agent/") || strings.Contains(vm.UserData, "guest-tunnel-"):
		err = errors.New("user_data needs the socialweb guest agent, which is not offered")
	case strings.Contains(vm.UserData, "/etc/socialweb-computer/guest-tools/"):
		err = errors.New("user_data asks for guest-tools, which are not offered")
	case o.CPUs < 1 || o.CPUs > t.largest.CPUs:
		err = fmt.Errorf("a guest has 1 to %d CPUs, not %d", t.largest.CPUs, o.CPUs)
	case o.MemoryMiB < qemu.MinMemory>>20 || o.MemoryMiB > t.largest.MemoryMiB:
		err = fmt.Errorf("a guest has %d to %d MiB of memory, not %d", qemu.MinMemory>>20, t.largest.MemoryMiB, o.MemoryMiB)
	case o.DiskMiB < 1 || o.DiskMiB > t.maxDiskMiB:
		err = fmt.Errorf("a guest has 1 to %d MiB of disk, not %d", t.maxDiskMiB, o.DiskMiB)
	case !o.ExpiresAt.After(now) || o.ExpiresAt.After(now.Add(t.maxLifetime+clockSlack)):
		err = fmt.Errorf("expiresAt must be a time within the next %s", t.maxLifetime)
	}
	return o, err
}

// room returns why an order does not fit beside what all, and its own requester, hold already.
func (t terms) room(wanted api.Capacity, all load, own api.Capacity) error {
	if free := subtract(t.capacity, all.Capacity); !within(wanted, free) {
		return fmt.Errorf("%d CPUs and %d MiB are free, and %d and %d are asked for", free.CPUs, free.MemoryMiB, wanted.CPUs, wanted.MemoryMiB)
	}
	if left := t.ceilingMiB - all.MemoryMiB - (all.guests+1)*overheadMiB; wanted.MemoryMiB > left {
		return fmt.Errorf("with %d MiB for each guest's QEMU, %d MiB are left, and %d are asked for", overheadMiB, max(left, 0), wanted.MemoryMiB)
	}
	if all.guests >= t.maxGuests {
		return fmt.Errorf("this machine runs at most %d guests", t.maxGuests)
	}
	if !within(add(own, wanted), t.perRequester) {
		return fmt.Errorf("one requester may rent %d CPUs and %d MiB at a time", t.perRequester.CPUs, t.perRequester.MemoryMiB)
	}
	return nil
}

func add(a, b api.Capacity) api.Capacity {
	return api.Capacity{CPUs: a.CPUs + b.CPUs, MemoryMiB: a.MemoryMiB + b.MemoryMiB}
}

func subtract(a, b api.Capacity) api.Capacity {
	return api.Capacity{CPUs: max(a.CPUs-b.CPUs, 0), MemoryMiB: max(a.MemoryMiB-b.MemoryMiB, 0)}
}

func within(a, limit api.Capacity) bool {
	return a.CPUs <= limit.CPUs && a.MemoryMiB <= limit.MemoryMiB
}

// recent reports whether a record is still within its window. Without createdAt, its key may tell its age.
func recent(createdAt, key string, window time.Duration, now time.Time) bool {
	at := atproto.ParseTime(createdAt)
	if tid, err := syntax.ParseTID(key); createdAt == "" && err == nil {
		at = tid.Time()
	}
	return now.Sub(at) <= window && at.Sub(now) <= clockSlack
}

// Refresh brings the guests in the last status of a bidder that does not run up to date. It leaves out those that have ended.
func (m *Machine) Refresh(last []api.SoldGuest) (now []api.SoldGuest) {
	for _, sold := range last {
		guest, found := m.Get(sold.ID)
		if waitsForStart := sold.State == "" && !found; waitsForStart || found && guest.End == nil {
			sold.State = string(guest.State)
			now = append(now, sold)
		}
	}
	return now
}
