//go:build linux

package bidder

import (
	"context"
	"maps"
	"sync"
	"time"

	"github.com/berth/berth/appliance/api"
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
