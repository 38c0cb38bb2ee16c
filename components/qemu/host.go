//go:build linux

package qemu

import (
	"context"
	"errors"
	"io"
	"log/slog"
	"net/http"
	"net/netip"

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
	// Program is the file that guests see at ProgramPath: the running binary.
	Program string
	// Handler returns what answers a guest's requests for TokenPath. Only root in that guest reaches it.
	Handler func(id string) http.Handler
	// Changed is called when a guest's Status has changed. It must not block.
	Changed func(id string)
	Log     *slog.Logger
}

// Settings are the operator's choices.
type Settings struct {
	// ImageURL and ImageSHA256 name a qcow2 disk to use in place of Berth's own guest image.
	ImageURL, ImageSHA256 string
	// Accelerator is probed for if it is empty.
	Accelerator Accelerator
	Network     Network
}

// Host runs one appliance's guests. It is safe for concurrent use.
type Host struct{}

// Open adopts the guests in Dir, and finds out how those ended that no longer run. It needs neither QEMU nor an image.
func Open(options Options) (*Host, error) { return nil, errors.ErrUnsupported }

// Configure must succeed before Start. It applies the network settings to all guests, finds QEMU, finds or
// fetches the image, and chooses the accelerator. That may take minutes once, and is quick when repeated.
// Its error says what the operator has to do.
func (h *Host) Configure(ctx context.Context, settings Settings) (Accelerator, error) {
	return "", errors.ErrUnsupported
}

// Start returns once the guest's QEMU runs. If a guest has the id already, running or ended, it does nothing.
func (h *Host) Start(ctx context.Context, spec Spec) error { return errors.ErrUnsupported }

// Get returns a guest's status, and whether there is such a guest.
func (h *Host) Get(id string) (Status, bool) { return Status{}, false }

// List returns every guest that has not been destroyed, ordered by id.
func (h *Host) List() []Status { return nil }

// Console writes the last tail lines of a guest's serial output, or all that is kept if tail is negative.
func (h *Host) Console(ctx context.Context, id string, w io.Writer, tail int, follow bool) error {
	return errors.ErrUnsupported
}

// Destroy ends a guest and removes all that it had. An unknown id is no error.
func (h *Host) Destroy(id string) error { return errors.ErrUnsupported }

// Close ends the guests, and keeps their records for the next Open. It must come before the fabric's Close.
func (h *Host) Close() error { return errors.ErrUnsupported }
