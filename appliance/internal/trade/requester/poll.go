//go:build linux

package requester

import (
	"context"
	"errors"
	"time"

	"github.com/berth/berth/components/atproto"
	"github.com/berth/berth/components/atproto/market"
)

// A bidder's repo is polled, because neither its calls nor a stream may reach the requester.
const (
	// heldPoll and bootingEndPoll are how often the end of a guest is looked for, once it is held and before.
	heldPoll, bootingEndPoll = time.Minute, 30 * time.Second
	// The guests that boot share one look for their reports in each reportPoll, within these bounds for each.
	reportPoll, minReportPoll, maxReportPoll = 2 * time.Second, 4 * time.Second, 30 * time.Second
)

func (p *progress) pollEnd(ctx context.Context, every time.Duration) {
	if now := p.r.Now(); now.Sub(p.endPolledAt) >= every {
		p.endPolledAt = now
		p.poll(ctx, market.TerminatedNSID)
	}
}

// pollReports looks for the guest's address only once it has its host keys, since the contract needs both. last forces a look.
func (p *progress) pollReports(ctx context.Context, last bool) {
	every := min(max(reportPoll*time.Duration(p.r.booting()), minReportPoll), maxReportPoll)
	if now := p.r.Now(); last || now.Sub(p.polledAt) >= every {
		p.polledAt = now
		if (p.contract.HostKeys != nil || p.poll(ctx, market.HostKeysNSID)) && p.contract.VMAddress == "" {
			p.poll(ctx, market.OnNetworkNSID)
		}
	}
}

// booting counts the guests that have yet to report.
func (r *Requester) booting() (count int) {
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, w := range r.watches {
		if contract := w.contract.Status.Contract; contract.Receipt.URI != "" && contract.ReportedAt == nil {
			count++
		}
	}
	return count
}

// poll looks for the bidder's event of a kind, unless it was heard already. It reports whether the event is in the ledger.
func (p *progress) poll(ctx context.Context, nsid string) bool {
	if p.r.knows(ctx, p.c, nsid) {
		return true
	}
	heard, err := p.r.readNews(ctx, ref(p.contract.Receipt), nsid)
	if err == nil {
		err = p.r.remember(ctx, p.c, nsid, heard)
	}
	if err != nil && !errors.Is(err, atproto.ErrNotFound) {
		p.r.Log.Debug("cannot read a bidder's repo", "contract", p.c.Name, "err", err)
	}
	return err == nil
}
