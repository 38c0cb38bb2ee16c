//go:build linux

package agent

import (
	"log/slog"
	"maps"
	"slices"
	"sync"

	"github.com/berth/berth/appliance/internal/nodes/wire"
)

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

func (r *report) notify() {
	select {
	case r.changed <- struct{}{}:
	default:
	}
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
		r.notify()
	}
	return news
}

// edit changes the rest of the report. It must replace maps and slices, and not change them.
func (r *report) edit(change func(*wire.Report)) {
	r.mu.Lock()
	defer r.mu.Unlock()
	change(&r.rest)
	r.notify()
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
