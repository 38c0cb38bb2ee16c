//go:build linux

package agent

import (
	"context"
	"errors"
	"log/slog"
	"maps"
	"net"
	"net/netip"
	"slices"
	"sync"
	"time"

	"github.com/berth/berth/appliance/internal/nodes/wire"
	"github.com/berth/berth/components/kube"
	"github.com/berth/berth/internal/channel"
	"github.com/berth/berth/internal/retry"
	"github.com/berth/berth/internal/sleep"
)

// keepInSync trades the report for the state, again and again, which is also how both ends know that the link is up.
// It returns when the node is released or ctx ends.
func (a *agent) keepInSync(ctx context.Context, id *identity) error {
	seen, pause, down := "", time.Duration(0), false
	delays := retry.Policy{First: 100 * time.Millisecond, Max: 3 * time.Second}.Backoff()
	delays.Multiplier = 1.5
	for ; ctx.Err() == nil; sleep.For(ctx, pause) {
		state, err := a.sync(ctx, seen)
		switch {
		case released(err):
			return errReleased
		case errors.Is(err, context.Canceled):
			continue
		case errors.Is(err, context.DeadlineExceeded):
			a.link.Hangup(a.ticket.Load().Key)
		}
		if err != nil {
			if !down && (seen != "" || pause > time.Second) {
				a.log.Warn("the link to the cluster is down; retrying", "err", err)
				down = true
			}
			pause = delays.NextBackOff()
			continue
		}
		if down {
			a.log.Info("the link to the cluster is up")
		}
		if pause > 0 && seen != "" {
			a.relinked.Store(true)
		}
		delays.Reset()
		pause, down = 0, false
		if state.Digest != seen {
			seen = state.Digest
			previous := a.state.Swap(&received{State: state, replaced: make(chan struct{})})
			close(previous.replaced)
			a.learnTicket(ctx, id, state.Ticket)
		}
	}
	return context.Cause(ctx)
}

// sync breaks off, with context.Canceled, when there is a newer report to send.
func (a *agent) sync(ctx context.Context, seen string) (wire.State, error) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	report := a.report.snapshot()
	report.Seen, report.Addresses = seen, a.addresses()
	go func() {
		// Each report gets a moment to arrive, however quickly the next one follows.
		sleep.For(ctx, 300*time.Millisecond)
		select {
		case <-ctx.Done():
		case <-a.report.changed:
			channel.Notify(a.report.changed)
			cancel()
		}
	}()
	return call[wire.State](ctx, a.daemon, wire.LinkTimeout, wire.SyncPath, report)
}

// learnTicket follows the daemon to new addresses.
func (a *agent) learnTicket(ctx context.Context, id *identity, text string) {
	if text == id.Ticket {
		return
	}
	ticket, err := id.reach(ctx, text)
	if err == nil {
		a.ticket.Store(&ticket)
		id.Ticket = text
		err = id.save()
	}
	if err != nil {
		a.log.Warn("cannot store the cluster's new ticket", "err", err)
	}
}

// addresses returns where machines on this one's networks reach its link.
func (a *agent) addresses() (found []netip.AddrPort) {
	if a.link.Port() == 0 {
		return nil
	}
	all, _ := net.InterfaceAddrs() // without them, the relay serves
	for _, entry := range all {
		prefix, _ := netip.ParsePrefix(entry.String())
		if ip := prefix.Addr(); ip.Is4() && ip.IsGlobalUnicast() && !a.worker.Range.Contains(ip) && ip.String() != kube.AdvertiseAddress {
			found = append(found, netip.AddrPortFrom(ip, a.link.Port()))
		}
	}
	return found
}

// A report is what the node's parts have to say. It is safe for concurrent use.
type report struct {
	log *slog.Logger
	// changed has a value if there is news since the last snapshot.
	changed chan struct{}

	mu    sync.Mutex
	steps map[string]step
	rest  wire.Report
}

type step struct {
	text   string
	failed bool
}

func newReport(log *slog.Logger) *report {
	return &report{log: log, changed: make(chan struct{}, 1), steps: map[string]step{}}
}

// doing says what a part is busy with. An empty text says that it is done.
func (r *report) doing(part, text string) { r.note(part, step{text: text}) }

// failing logs an error too, unless it is the same as before.
func (r *report) failing(part string, err error) {
	if r.note(part, step{text: err.Error(), failed: true}) {
		r.log.Warn("trying again", "err", err)
	}
}

func (r *report) note(part string, now step) (news bool) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if news = r.steps[part] != now; news {
		r.steps[part] = now
		channel.Notify(r.changed)
	}
	return news
}

// edit changes the rest of the report. It must replace maps and slices, and not change them.
func (r *report) edit(change func(*wire.Report)) {
	r.mu.Lock()
	defer r.mu.Unlock()
	change(&r.rest)
	channel.Notify(r.changed)
}

// snapshot names one step: a failure if there is any.
func (r *report) snapshot() wire.Report {
	r.mu.Lock()
	defer r.mu.Unlock()
	select {
	case <-r.changed:
	default:
	}
	var chosen step
	for _, part := range slices.Sorted(maps.Keys(r.steps)) {
		if s := r.steps[part]; chosen.text == "" || s.failed && !chosen.failed {
			chosen = s
		}
	}
	now := r.rest
	now.Step = chosen.text
	return now
}

func (r *report) images() map[string]string {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.rest.Images
}
