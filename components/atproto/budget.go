package atproto

import (
	"fmt"
	"maps"
	"net/http"
	"strconv"
	"strings"
	"time"
)

const (
	day = 24 * time.Hour
	// Bluesky's PDS allows an account so many points of writes.
	pointsAnHour, pointsADay = 5000, 35000
	// maxPause is how long even essential requests wait after a 429.
	maxPause = time.Minute
	// resetSlack covers the rounding of the headers to seconds.
	resetSlack = 3 * time.Second
	maxWindows = 8
)

// A window is one limit of a server, as its headers state it.
type window struct {
	limit, left int64
	period      time.Duration
	reset       time.Time
}

// parseWindow reads an answer's RateLimit headers. The server's own Date makes the result independent of its clock.
func parseWindow(header http.Header, now time.Time) (w window, ok bool) {
	number := func(text string) int64 {
		n, err := strconv.ParseInt(strings.TrimSpace(text), 10, 40)
		if err != nil {
			return -1
		}
		return n
	}
	w.limit, w.left = number(header.Get("RateLimit-Limit")), number(header.Get("RateLimit-Remaining"))
	_, policy, _ := strings.Cut(header.Get("RateLimit-Policy"), ";w=")
	period, wait := number(policy), number(header.Get("RateLimit-Reset"))
	if w.limit < 1 || w.left < 0 || period < 1 || wait < 0 {
		return window{}, false
	}
	// Bluesky's PDS sends a time, and the IETF's draft a number of seconds.
	if wait > period {
		theirs, err := http.ParseTime(header.Get("Date"))
		if err != nil {
			theirs = now
		}
		wait -= theirs.Unix()
	}
	period = min(period, int64(day/time.Second))
	w.period, w.reset = time.Duration(period)*time.Second, now.Add(time.Duration(min(max(wait, 0), period)+1)*time.Second)
	return w, true
}

// A budget is what is known of the limits on one kind of use: an address's requests, an account's writes, or its logins.
type budget struct {
	// unit names what is counted, for messages.
	unit    string
	windows map[time.Duration]window
	// pausedUntil is set by a 429.
	pausedUntil time.Time

	// An answer states only the limit that is nearest to its end, so the one for a day shows when little of it is left. The
	// points of each minute are therefore counted too. They hold writes back once the server has shown that it has limits.
	spent   map[int64]int64
	limited bool
}

func newBudget(unit string) *budget {
	return &budget{unit: unit, windows: map[time.Duration]window{}, spent: map[int64]int64{}}
}

// check returns the limit that holds a request back for longest, or nil.
func (b *budget) check(host string, p priority, cost int64, now time.Time) (held *LimitError) {
	hold := func(limit string, until time.Time) {
		if until.After(now) && (held == nil || until.After(held.Until)) {
			held = &LimitError{Host: host, Limit: limit, Until: until}
		}
	}
	hold(b.unit, b.pausedUntil)
	// Only the server itself stops an essential request, since our count may be too high.
	if p == essential {
		return held
	}
	for _, w := range b.windows {
		if !p.allows(w.left-cost, w.limit) {
			hold(b.describe(w.limit, w.period), w.reset)
		}
	}
	if b.limited {
		hold(b.describe(pointsAnHour, time.Hour), b.countedUntil(p, cost, pointsAnHour, time.Hour, now))
		hold(b.describe(pointsADay, day), b.countedUntil(p, cost, pointsADay, day, now))
	}
	return held
}

func (b *budget) describe(limit int64, period time.Duration) string {
	switch period {
	case time.Hour:
		return fmt.Sprintf("%d %s an hour", limit, b.unit)
	case day:
		return fmt.Sprintf("%d %s a day", limit, b.unit)
	}
	return fmt.Sprintf("%d %s in %.0f s", limit, b.unit, period.Seconds())
}

func minuteOf(t time.Time) int64 { return t.Unix() / 60 }

// countedUntil returns when enough of the counted points are older than a period, or the zero time if they are now. The period slides,
// because the start of the server's own is not known.
func (b *budget) countedUntil(p priority, cost, limit int64, period time.Duration, now time.Time) time.Time {
	left := limit - cost
	for minute := minuteOf(now); minute >= minuteOf(now.Add(-period)); minute-- {
		if left -= b.spent[minute]; !p.allows(left, limit) {
			return time.Unix((minute+1)*60, 0).Add(period)
		}
	}
	return time.Time{}
}

// spend is called before a request is sent, so that concurrent ones see each other.
func (b *budget) spend(cost int64) {
	for period, w := range b.windows {
		w.left -= cost
		b.windows[period] = w
	}
}

// count notes the points of a write to a server that has limits.
func (b *budget) count(points int64, now time.Time) {
	b.limited = true
	if _, ok := b.spent[minuteOf(now)]; !ok {
		oldest := minuteOf(now.Add(-day))
		maps.DeleteFunc(b.spent, func(minute, _ int64) bool { return minute < oldest })
	}
	b.spent[minuteOf(now)] += points
}

// learn takes what an answer states. Answers overtake each other, so within one window the lowest figure counts.
func (b *budget) learn(stated window, now time.Time) {
	maps.DeleteFunc(b.windows, func(_ time.Duration, w window) bool { return !w.reset.After(now) })
	known, ok := b.windows[stated.period]
	switch later := stated.reset.Sub(known.reset); {
	case !ok && len(b.windows) >= maxWindows:
	case !ok || known.limit != stated.limit || later > resetSlack:
		b.windows[stated.period] = stated
	case later >= -resetSlack:
		known.left = min(known.left, stated.left)
		b.windows[stated.period] = known
	}
}

// pause follows a 429.
func (b *budget) pause(header http.Header, now time.Time) {
	wait := maxPause / 4
	if seconds, err := strconv.ParseUint(header.Get("Retry-After"), 10, 32); err == nil {
		wait = time.Duration(seconds) * time.Second
	}
	b.pausedUntil = now.Add(min(wait, maxPause))
}
