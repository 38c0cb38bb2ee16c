//go:build linux

package apiproxy

import (
	"context"
	"io"
	"net/http"
	"time"

	"github.com/berth/berth/components/fairshare"
)

const (
	// The processor time that the proxy takes for a request, for each piece of an answer, and for a KiB in either direction.
	requestWork = 250 * time.Microsecond
	pieceWork   = 20 * time.Microsecond
	kibWork     = 2 * time.Microsecond
	// stepWork is how much a body takes between two waits, so that a small one never waits.
	stepWork = 500 * time.Microsecond
	// A watch waits less than other bodies, since the apiserver ends one that falls behind, and its client then lists again.
	bodyPatience, watchPatience = time.Second, 50 * time.Millisecond
	// requestPatience bounds the waits of any other request's bodies, since the apiserver gives it a minute in all.
	requestPatience = 15 * time.Second
)

// charge has a request's bodies keep to the cluster's share. The caller calls settle after the answer.
// What passes through an upgraded connection is not charged.
func charge(account *fairshare.Account, w http.ResponseWriter, in *http.Request, longRunning bool) (_ http.ResponseWriter, settle func()) {
	m := meter{ctx: in.Context(), account: account, patience: watchPatience}
	if !longRunning {
		m.patience, m.waitsEnd = bodyPatience, time.Now().Add(requestPatience)
	}
	// A large body waits in steps. To wait once would stall every request on its connection, whose window it fills meanwhile.
	if in.ContentLength < 0 || bytesWork(in.ContentLength) >= stepWork {
		in.Body = &meteredBody{ReadCloser: in.Body, meter: m}
	} else {
		m.unpaid = bytesWork(in.ContentLength)
	}
	answer := &meteredAnswer{ResponseWriter: w, meter: m}
	return answer, func() { account.Charge(answer.unpaid) }
}

func bytesWork(size int64) time.Duration { return time.Duration(size>>10) * kibWork }

// A meter adds up the work for one body.
type meter struct {
	ctx      context.Context
	account  *fairshare.Account
	patience time.Duration
	// waitsEnd is when it stops waiting, or zero for never.
	waitsEnd time.Time
	unpaid   time.Duration
}

func (m *meter) add(work time.Duration) {
	if m.unpaid += work; m.unpaid < stepWork {
		return
	}
	if m.waitsEnd.IsZero() || time.Now().Before(m.waitsEnd) {
		m.account.Wait(m.ctx, m.unpaid, m.patience)
	} else {
		m.account.Charge(m.unpaid)
	}
	m.unpaid = 0
}

type meteredBody struct {
	io.ReadCloser
	meter
}

func (b *meteredBody) Read(into []byte) (int, error) {
	n, err := b.ReadCloser.Read(into)
	b.add(bytesWork(int64(n)))
	return n, err
}

type meteredAnswer struct {
	http.ResponseWriter
	meter
}

func (a *meteredAnswer) Write(piece []byte) (int, error) {
	a.add(pieceWork + bytesWork(int64(len(piece))))
	return a.ResponseWriter.Write(piece)
}

// Unwrap lets the reverse proxy flush and upgrade.
func (a *meteredAnswer) Unwrap() http.ResponseWriter { return a.ResponseWriter }
