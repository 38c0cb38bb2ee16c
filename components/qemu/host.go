//go:build linux

package qemu

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"net/http"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/berth/berth/components/process"
	"github.com/berth/berth/components/programs"
	"github.com/berth/berth/netns"
)

// Options are what a Host is made from.
type Options struct {
	// Dir holds a directory for each guest.
	Dir   string
	Cache programs.Cache
	// Group is the parent of the guests' cgroups, and of no others.
	Group  *process.Group
	Fabric *netns.Fabric
	// Range and FirstUser are the same as the clusters'. Guests take the last subnets, and the user ids that go with them.
	Range     netip.Prefix
	FirstUser int
	// Ports are the UDP ports of the host that may lead to guests, one for each.
	Ports netns.Ports
	// Program is the file that guests see as /usr/local/bin/berth: the running binary.
	Program string
	// Handler returns what answers a guest's requests for TokenPath. Only root in that guest reaches it.
	Handler func(id string) http.Handler
	// Changed is called when a guest's Status has changed. It must not block.
	Changed func(id string)
	Log     *slog.Logger
}

// Network is what guests may reach besides the public internet, and how fast.
type Network = netns.GuestRules

// Settings are the operator's choices.
type Settings struct {
	// ImageURL and ImageSHA256 name a qcow2 disk to use in place of Berth's own guest image.
	ImageURL, ImageSHA256 string
	// Accelerator is probed for if it is empty.
	Accelerator Accelerator
	Network     Network
}

// Host runs one appliance's guests. It is safe for concurrent use.
type Host struct {
	options Options
	// boot is the kernel's id for this boot of the host.
	boot        string
	configuring sync.Mutex
	machine     atomic.Pointer[machine]
	disk        hostDisk
	bases       baseFiles
	// saveTime and stopTime bound Close.
	saveTime, stopTime time.Duration

	mu     sync.Mutex
	guests map[string]*guest
	closed bool
}

// Open adopts the guests in Dir, and starts none: one that no longer runs is Stopped or has ended. It needs neither QEMU nor an image.
func Open(options Options) (*Host, error) {
	boot, err := bootID()
	if err := errors.Join(err, os.MkdirAll(options.Dir, 0o700)); err != nil {
		return nil, fmt.Errorf("open the guests' directory: %w", err)
	}
	h := &Host{options: options, boot: boot, guests: map[string]*guest{}, saveTime: saveTime, stopTime: stopTime}
	h.disk, h.bases.disk = hostDisk(options.Dir), hostDisk(options.Dir)
	// All is read before anything is touched, so that a newer format is refused whole.
	var network savedNetwork
	if err := load(h.networkFile(), settingsFormat, &network); err != nil {
		return nil, err
	}
	found, err := h.loadGuests()
	if err != nil {
		return nil, err
	}
	if err := options.Fabric.SetGuestRules(network.Network); err != nil {
		return nil, err
	}
	for _, g := range found {
		h.guests[g.id] = g
	}
	for _, g := range found {
		if err := g.adopt(); err != nil {
			return nil, fmt.Errorf("adopt guest %s: %w", g.id, err)
		}
	}
	return h, nil
}

func bootID() (string, error) {
	id, err := os.ReadFile("/proc/sys/kernel/random/boot_id")
	return strings.TrimSpace(string(id)), err
}

func (h *Host) networkFile() string { return filepath.Join(h.options.Dir, "network.json") }

func (h *Host) loadGuests() (found []*guest, err error) {
	entries, err := os.ReadDir(h.options.Dir)
	if err != nil {
		return nil, fmt.Errorf("list the guests: %w", err)
	}
	for _, entry := range entries {
		if !entry.IsDir() {
			continue
		}
		g := h.newGuest(entry.Name())
		if err := load(g.file(recordFile), format, &g.record); err != nil {
			return nil, err
		}
		found = append(found, g)
	}
	return found, nil
}

// Configure must succeed before Start. It applies the network settings to all guests, finds QEMU, finds or
// fetches the image, and chooses the accelerator. That may take minutes once, and is quick when repeated.
// Its error says what the operator has to do.
func (h *Host) Configure(ctx context.Context, settings Settings) (Acceleration, error) {
	h.configuring.Lock()
	defer h.configuring.Unlock()
	chosen := Acceleration{Accelerator: settings.Accelerator}
	if err := h.options.Fabric.SetGuestRules(settings.Network); err != nil {
		return chosen, err
	}
	// Guests that are adopted keep their rules until they are configured again.
	if err := save(h.networkFile(), savedNetwork{Format: settingsFormat, Network: settings.Network}); err != nil {
		return chosen, err
	}
	m, err := findMachine(ctx, programs.GuestImage{Cache: h.options.Cache, URL: settings.ImageURL, SHA256: settings.ImageSHA256}, h.options.Program)
	if err != nil {
		return chosen, err
	}
	switch chosen.Accelerator {
	case KVM, TCG:
	case "":
		if chosen, err = h.chooseAccelerator(ctx, m); err != nil {
			return chosen, err
		}
	default:
		return chosen, fmt.Errorf("there is no accelerator %q: name %s or %s, or none to let Berth choose", chosen.Accelerator, KVM, TCG)
	}
	m.accelerator = chosen.Accelerator
	h.machine.Store(&m)
	return chosen, nil
}

// Start returns once the guest's QEMU runs. If a guest has the id already, in whatever state, it does nothing.
func (h *Host) Start(ctx context.Context, spec Spec) error {
	if err := spec.check(); err != nil {
		return err
	}
	m := h.machine.Load()
	if m == nil {
		return errors.New("no guest can start before QEMU and the image are found")
	}
	_, err := h.start(ctx, *m, spec)
	return err
}

func (h *Host) start(ctx context.Context, m machine, spec Spec) (*guest, error) {
	for {
		g, err := h.reserve(spec.ID)
		if err != nil {
			return nil, err
		}
		// The guest is gone if it failed to start, or was destroyed, while this call waited for it.
		if err := g.start(ctx, m, spec); !errors.Is(err, errGone) {
			return g, err
		}
	}
}

// reserve returns the guest with the id, or a new one that holds the first free subnet.
func (h *Host) reserve(id string) (*guest, error) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.closed {
		return nil, errors.New("Berth is stopping")
	}
	if g := h.guests[id]; g != nil {
		return g, nil
	}
	subnet, err := h.freeSubnet()
	if err != nil {
		return nil, err
	}
	g := h.newGuest(id)
	g.record.Subnet, h.guests[id] = subnet, g
	return g, nil
}

// freeSubnet needs mu.
func (h *Host) freeSubnet() (int, error) {
	taken := map[int]bool{}
	for _, g := range h.guests {
		r := g.snapshot()
		taken[r.Subnet] = taken[r.Subnet] || r.Status.End == nil
	}
	first, count := netns.GuestSubnets(h.options.Range)
	for subnet := first; subnet < first+count; subnet++ {
		if !taken[subnet] {
			return subnet, nil
		}
	}
	return 0, fmt.Errorf("the range %s has room for %d guests: widen network.range", h.options.Range, count)
}

func (h *Host) find(id string) *guest {
	h.mu.Lock()
	defer h.mu.Unlock()
	return h.guests[id]
}

func (h *Host) all() []*guest {
	h.mu.Lock()
	defer h.mu.Unlock()
	return slices.SortedFunc(maps.Values(h.guests), func(a, b *guest) int { return strings.Compare(a.id, b.id) })
}

// Get returns a guest's status, and whether there is such a guest.
func (h *Host) Get(id string) (Status, bool) {
	if g := h.find(id); g != nil {
		return g.status()
	}
	return Status{}, false
}

// List returns every guest that has not been destroyed, ordered by id.
func (h *Host) List() (list []Status) {
	for _, g := range h.all() {
		if status, ok := g.status(); ok {
			list = append(list, status)
		}
	}
	return list
}

// ConsoleFile returns the file with a guest's serial output. The id is one from List.
func (h *Host) ConsoleFile(id string) string { return filepath.Join(h.options.Dir, id, consoleFile) }

// Destroy ends a guest and removes all that it had. An unknown id is no error.
func (h *Host) Destroy(id string) error {
	g := h.find(id)
	if g == nil {
		return nil
	}
	g.changing.Lock()
	defer g.changing.Unlock()
	if err := g.remove(); err != nil {
		return fmt.Errorf("destroy guest %s: %w", id, err)
	}
	return nil
}

// Keep has Sweep leave a guest that has ended, with its disk, until a time. An unknown id is no error.
func (h *Host) Keep(id string, until time.Time) error {
	if g := h.find(id); g != nil && !g.snapshot().Status.ExpiresAt.Equal(until) {
		return g.update(func(r *record) { r.Status.ExpiresAt = until })
	}
	return nil
}

// Sweep destroys the guests that do not run and have expired, and removes the copies of images and binaries that no guest needs.
func (h *Host) Sweep(now time.Time) (err error) {
	var needed []string
	for _, g := range h.all() {
		r := g.snapshot()
		if status := r.Status; status.State == Stopped && !status.ExpiresAt.IsZero() && now.After(status.ExpiresAt) {
			err = errors.Join(err, h.Destroy(g.id))
		}
		needed = append(needed, r.Image, r.Program)
	}
	return errors.Join(err, h.bases.prune(needed))
}
