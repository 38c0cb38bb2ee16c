//go:build linux

package iroh

import (
	"context"
	"encoding/hex"
	"errors"
	"fmt"
	"log/slog"
	"net/http"
	"os"
	"sync"

	"golang.org/x/sync/semaphore"

	"github.com/berth/berth/components/process"
	"github.com/berth/berth/netns"
)

// Each connection is a process. Calls and sessions have a bound each, so that neither kind can crowd out the other.
const (
	maxCalls    = 64
	maxSessions = 128
	// maxPeerSessions keeps the user of one guest from taking all the sessions.
	maxPeerSessions = 16
	// maxListeners is as many as a local market has apps, and then some.
	maxListeners = 64
)

// Options are what a Host is made from.
type Options struct {
	// Program returns the path of dumbpipe, which it may have to fetch.
	Program func(context.Context) (string, error)
	Fabric  *netns.Fabric
	// Group is for the dumbpipes alone.
	Group *process.Group
	// DialUser and ListenUser differ, so that a dumbpipe which dials cannot read a listener's key.
	DialUser, ListenUser int
	// Ports are the UDP ports of the host that listeners may take.
	Ports netns.Ports
	Log   *slog.Logger
}

// Host runs an appliance's dumbpipes. It makes their namespace when the first is needed, and is safe for concurrent use.
type Host struct {
	options   Options
	calls     *semaphore.Weighted
	transport *http.Transport

	mu        sync.Mutex
	network   *netns.Tenant
	listeners map[uint16]*Listener
	// sessions has the key of each open session's peer.
	sessions []Key
	closed   bool
}

// Open ends the dumbpipes that a crash has left behind, since their connections led to the daemon that is gone.
func Open(options Options) (*Host, error) {
	if err := options.Group.Remove(); err != nil {
		return nil, fmt.Errorf("end the previous daemon's dumbpipes: %w", err)
	}
	h := &Host{options: options, calls: semaphore.NewWeighted(maxCalls), listeners: map[uint16]*Listener{}}
	h.transport = newTransport(h)
	return h, nil
}

// Close ends every dumbpipe.
func (h *Host) Close() error {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.closed = true
	h.transport.CloseIdleConnections()
	err := h.options.Group.Remove()
	if h.network != nil {
		err = errors.Join(err, h.network.Detach())
	}
	return err
}

// namespace returns where the dumbpipes run.
func (h *Host) namespace() (*netns.Tenant, error) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.closed {
		return nil, errors.New("Berth is stopping")
	}
	if h.network != nil {
		return h.network, nil
	}
	const most = maxCalls + maxSessions + maxListeners
	if err := h.options.Group.Limit(process.Limits{Memory: most * 16 << 20, CPUs: 2, Processes: most * 16}); err != nil {
		return nil, err
	}
	network, err := h.options.Fabric.AttachPublic()
	if err != nil {
		return nil, fmt.Errorf("make a network namespace for iroh: %w", err)
	}
	h.network = network
	return network, nil
}

// run starts dumbpipe with a key, and with stream as its standard input and output.
func (h *Host) run(ctx context.Context, user int, seed []byte, stream *os.File, args ...string) (*dumbpipe, error) {
	program, err := h.options.Program(ctx)
	if err != nil {
		return nil, err
	}
	network, err := h.namespace()
	if err != nil {
		return nil, err
	}
	return startDumbpipe(stream, process.Spec{
		Args: append([]string{program}, args...), Mounts: []process.Mount{{Source: program}},
		// dumbpipe takes its key in no other way, and would write its log into the stream.
		Env:  []string{"IROH_SECRET=" + hex.EncodeToString(seed), "RUST_LOG=off", "TOKIO_WORKER_THREADS=2", "PATH=/usr/local/bin:/usr/bin:/bin"},
		User: user, Hostname: "iroh", Group: h.options.Group, Network: network.Namespace,
	})
}
