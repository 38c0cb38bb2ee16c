//go:build linux

package app

import (
	"context"
	"fmt"
	"log/slog"
	"testing"
	"testing/synctest"
	"time"

	"github.com/berth/berth/components/atproto"
	"github.com/berth/berth/components/atproto/market"
)

func TestAFloodOfRecordsIsDroppedAndKeepsNoAcceptWaiting(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		a := New(Options{Log: slog.New(slog.DiscardHandler)})
		defer a.Close()
		heard, offered := make(chan atproto.URI, 1), 0
		in := newInbox(a, Listener{Concerns: func(atproto.Record) bool { return true }, Hear: func(ctx context.Context, record atproto.Record) error {
			if a.Peers.Familiar(record.URI.Repo()) {
				heard <- record.URI
			} else {
				<-ctx.Done()
			}
			return nil
		}})
		taken := func(uri atproto.URI, written time.Time) (ok bool) {
			in.offer(atproto.Record{URI: uri}, written, func() func() { ok = true; return func() {} })
			return ok
		}
		flood := func(author func(int) string) (count int) {
			for range 1000 {
				if offered++; taken(atproto.NewURI(author(offered), market.RFPNSID, fmt.Sprint(offered)), time.Now()) {
					count++
				}
			}
			return count
		}
		one := func(int) string { return "did:web:loud" }
		first := flood(one)
		time.Sleep(2 * time.Second)
		if got := [...]int{first, flood(one), flood(func(i int) string { return fmt.Sprint("did:web:", i) })}; got != [...]int{100, 10, 16 + 256 - 110} {
			t.Errorf("one author at once, the same two seconds later, and many authors got %v records through", got)
		}

		a.Peers.Welcome("did:web:friend")
		for _, collection := range []string{market.RFPNSID, market.AcceptNSID} {
			uri := atproto.NewURI("did:web:friend", collection, "k")
			if taken(uri, time.Now().Add(-time.Hour)) || !taken(uri, time.Now()) || <-heard != uri || taken(uri, time.Now()) {
				t.Errorf("%s is not heard exactly once, while it is fresh", uri)
			}
		}
	})
}
