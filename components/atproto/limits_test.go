package atproto

import (
	"context"
	"fmt"
	"io"
	"net/http"
	"slices"
	"strings"
	"testing"
	"time"
)

// A meteredPDS counts like Bluesky's: in fixed windows, of which an answer states the one with the least left. Its clock is wrong.
type meteredPDS struct {
	now                time.Time
	address, hour, day window
	answered           int
}

func (m *meteredPDS) RoundTrip(r *http.Request) (*http.Response, error) {
	charged := map[*window]int64{&m.address: 1}
	if strings.HasSuffix(r.URL.Path, "putRecord") {
		charged[&m.hour], charged[&m.day] = PutPoints, PutPoints
	}
	tightest := &m.address
	for w, cost := range charged {
		if !w.reset.After(m.now) {
			w.left, w.reset = w.limit, m.now.Add(w.period)
		}
		w.left -= cost
	}
	for w := range charged {
		if w.left < tightest.left {
			tightest = w
		}
	}
	const wrong = 3 * time.Hour
	response := &http.Response{StatusCode: http.StatusOK, Header: http.Header{}, Body: io.NopCloser(strings.NewReader("{}"))}
	for name, value := range map[string]any{
		"Date": m.now.Add(wrong).UTC().Format(http.TimeFormat), "RateLimit-Limit": tightest.limit, "RateLimit-Remaining": max(tightest.left, 0),
		"RateLimit-Reset": tightest.reset.Add(wrong).Unix(), "RateLimit-Policy": fmt.Sprintf("%d;w=%.0f", tightest.limit, tightest.period.Seconds()),
	} {
		response.Header.Set(name, fmt.Sprint(value))
	}
	if m.answered++; tightest.left < 0 {
		response.StatusCode = http.StatusTooManyRequests
	}
	return response, nil
}

func newMeteredPDS() (*meteredPDS, *Limits) {
	m := &meteredPDS{
		now: time.Now(), address: window{limit: 3000, period: 5 * time.Minute},
		hour: window{limit: pointsAnHour, period: time.Hour}, day: window{limit: pointsADay, period: day},
	}
	limits := NewLimits()
	limits.now = func() time.Time { return m.now }
	return m, limits
}

func (m *meteredPDS) session(limits *Limits, did string) *Session {
	n := &Network{limits: limits}
	n.HTTP = &http.Client{Transport: withinLimits{m, n}}
	s := &Session{Network: n, DID: did, account: Account{PDS: "https://pds.invalid"}}
	s.client.Store(s.Server(s.account.PDS))
	return s
}

func put(ctx context.Context, s *Session) error {
	_, err := s.put(ctx, "k", nil, struct{}{})
	return err
}

func get(ctx context.Context, s *Session, origin string) error {
	return s.Server(origin).Get(ctx, "com.atproto.repo.getRecord", nil, nil)
}

func TestEachPriorityLeavesItsShareOfAnAddress(t *testing.T) {
	pds, limits := newMeteredPDS()
	for i, test := range []struct {
		mark func(context.Context) context.Context
		left int64
	}{{ForStranger, 1500}, {Optional, 900}, {Ordinary, 450}, {Essential, -1}} {
		s := pds.session(limits, fmt.Sprint("did:web:app", i))
		for get(test.mark(t.Context()), s, "https://PDS.invalid:443") == nil {
			continue
		}
		answered := pds.answered
		err := get(test.mark(t.Context()), s, s.account.PDS)
		if pds.address.left != test.left || HeldBack(err) == nil || pds.answered != answered || Final(err) || Status(err) != http.StatusTooManyRequests {
			t.Errorf("%d requests are left, want %d, and one more gives %v", pds.address.left, test.left, err)
		}
	}
	pds.now = pds.now.Add(5*time.Minute + 2*time.Second)
	if err := get(ForStranger(t.Context()), pds.session(limits, ""), "https://pds.invalid"); err != nil {
		t.Errorf("in the next window: %v", err)
	}
}

func TestDaysOfBidsCostNoHeartbeat(t *testing.T) {
	pds, limits := newMeteredPDS()
	s, bids := pds.session(limits, "did:web:bidder"), 0
	for minute := range 30 * 60 {
		for put(Optional(t.Context()), s) == nil {
			bids++
		}
		if err := put(Essential(t.Context()), s); err != nil || !ordinary.allows(pds.day.left, pointsADay) || !ordinary.allows(pds.hour.left, pointsAnHour) {
			t.Fatalf("minute %d: %v, with %d points left for the hour and %d for the day", minute, err, pds.hour.left, pds.day.left)
		}
		pds.now = pds.now.Add(time.Minute)
	}
	if bids*PutPoints < pointsADay*2/3 {
		t.Errorf("only %d writes were let through", bids)
	}
	if err := put(Optional(t.Context()), pds.session(limits, "did:web:other")); err != nil {
		t.Errorf("another account is held back too: %v", err)
	}
}

func TestPointsThatWereSpentElsewhereCount(t *testing.T) {
	pds, limits := newMeteredPDS()
	pds.hour.left, pds.hour.reset = 1600, pds.now.Add(time.Hour)
	s := pds.session(limits, "did:web:bidder")
	for put(Optional(t.Context()), s) == nil {
		continue
	}
	if held := s.CheckPoints(Optional(t.Context())); pds.hour.left != 1500 || held == nil || held.Limit != "5000 write points an hour" {
		t.Errorf("%d points are left, and the limit is %v", pds.hour.left, held)
	}

	pds, limits = newMeteredPDS()
	s = pds.session(limits, "did:web:bidder")
	s.RecallPoints(10, slices.Repeat([]time.Time{pds.now.Add(-2 * time.Hour)}, 2500))
	if err := put(Essential(t.Context()), s); err != nil || !strings.Contains(fmt.Sprint(put(Optional(t.Context()), s)), "35000 write points a day") {
		t.Errorf("the points from before a restart do not count: %v", err)
	}
}

func TestStrangersCannotGetRoundALimitByOtherNames(t *testing.T) {
	pds, limits := newMeteredPDS()
	s := pds.session(limits, "")
	for i := range 3000 {
		_ = get(ForStranger(t.Context()), s, fmt.Sprintf("https://alias%d.pds.invalid", i))
	}
	if pds.answered != 50 {
		t.Errorf("%d requests were sent", pds.answered)
	}
}

func FuzzParseWindow(f *testing.F) {
	f.Add("3000", "2999", "1798770300", "3000;w=300")
	f.Add("1", "0", "30", "1;w=99999999999")
	f.Fuzz(func(t *testing.T, limit, left, reset, policy string) {
		now := time.Unix(1798770000, 0)
		w, ok := parseWindow(http.Header{"Ratelimit-Limit": {limit}, "Ratelimit-Remaining": {left}, "Ratelimit-Reset": {reset}, "Ratelimit-Policy": {policy}}, now)
		if ok && (w.limit < 1 || w.left < 0 || !w.reset.After(now) || w.reset.Sub(now) > day+time.Second) {
			t.Errorf("got %+v", w)
		}
	})
}

// A detour is a stranger's server that redirects to the PDS.
type detour struct {
	pds *meteredPDS
	to  string
}

func (d detour) RoundTrip(r *http.Request) (*http.Response, error) {
	if r.URL.Host != "stranger.invalid" {
		return d.pds.RoundTrip(r)
	}
	return &http.Response{StatusCode: http.StatusFound, Header: http.Header{"Location": {d.to}}, Body: http.NoBody, Request: r}, nil
}

func TestAStrangersRedirectGetsAStrangersShare(t *testing.T) {
	pds, limits := newMeteredPDS()
	s := pds.session(limits, "did:web:app")
	s.HTTP.CheckRedirect = checkRedirect
	for _, to := range []string{"https://pds.invalid/", "https://pds.invalid:0443/", "https://PDS.invalid./", "iroh://endpoint/"} {
		s.HTTP.Transport = withinLimits{detour{pds, to}, s.Network}
		for get(Essential(t.Context()), s, "https://stranger.invalid") == nil {
			continue
		}
		if pds.address.left != 1500 {
			t.Errorf("after redirects to %s, %d requests are left, want 1500", to, pds.address.left)
		}
	}
}
