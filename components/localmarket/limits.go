//go:build linux

package localmarket

import (
	"net"
	"net/http"
	"net/netip"
	"slices"
	"strconv"
	"sync"
	"sync/atomic"

	"golang.org/x/time/rate"

	"github.com/berth/berth/components/atproto/xrpc"
)

// Limits bound what one address of another machine may ask of a service. Each is at least 1.
type Limits struct {
	// CallsPerSecond holds after a burst of five seconds' calls.
	CallsPerSecond int `json:"callsPerSecond"`
	// LoginsPerMinute holds after a burst of a minute's. Opening a tunnel is a login, and an export of a repo counts as one.
	LoginsPerMinute int `json:"loginsPerMinute"`
	// OpenCalls counts firehoses and tunnels too.
	OpenCalls int `json:"openCalls"`
}

// DefaultLimits leave a machine room for a hundred booting guests, and for logging in every five seconds.
func DefaultLimits() Limits { return Limits{CallsPerSecond: 100, LoginsPerMinute: 30, OpenCalls: 64} }

// A limiter puts one service's Limits in force.
type limiter struct {
	rates atomic.Pointer[rates]

	mu   sync.Mutex
	open map[string]int
}

type rates struct {
	Limits
	calls, logins *xrpc.Limiter
}

func newLimiter() *limiter {
	l := &limiter{open: map[string]int{}}
	l.set(DefaultLimits())
	return l
}

// set keeps what has been counted, unless the limits change.
func (l *limiter) set(limits Limits) {
	if now := l.rates.Load(); now == nil || now.Limits != limits {
		l.rates.Store(&rates{
			Limits: limits, calls: xrpc.NewLimiter(rate.Limit(limits.CallsPerSecond), 5*limits.CallsPerSecond),
			logins: xrpc.NewLimiter(rate.Limit(limits.LoginsPerMinute)/60, limits.LoginsPerMinute),
		})
	}
}

// SetLimits replaces those of a service.
func (m *Market) SetLimits(service string, limits Limits) { m.limiters[service].set(limits) }

// stranger returns the name under which a request is counted, or "" if it comes from this machine.
func stranger(r *http.Request) string {
	remote, _ := netip.ParseAddrPort(r.RemoteAddr)
	address := remote.Addr().Unmap().WithZone("")
	local, _ := r.Context().Value(http.LocalAddrContextKey).(*net.TCPAddr)
	if address.IsLoopback() || local != nil && local.AddrPort().Addr().Unmap() == address {
		return ""
	}
	if address.Is6() {
		// One subscriber has a whole /64.
		return netip.PrefixFrom(address, 64).Masked().String()
	}
	return address.String()
}

// count changes the number of an address's open calls, and returns it.
func (l *limiter) count(from string, by int) int {
	l.mu.Lock()
	defer l.mu.Unlock()
	open := l.open[from] + by
	if l.open[from] = open; open == 0 {
		delete(l.open, from)
	}
	return open
}

func (l *limiter) guard(service http.Handler) http.Handler {
	logins := []string{"/xrpc/com.atproto.server.createSession", "/xrpc/com.atproto.sync.getRepo", tunnelPath}
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		from, now := stranger(r), l.rates.Load()
		if from == "" {
			service.ServeHTTP(w, r)
			return
		}
		tooMany := func(seconds, most int, of string) {
			w.Header().Set("Retry-After", strconv.Itoa(seconds))
			xrpc.WriteError(w, http.StatusTooManyRequests, "RateLimitExceeded", "one address may have "+strconv.Itoa(most)+" "+of)
		}
		defer l.count(from, -1)
		switch {
		case l.count(from, 1) > now.OpenCalls:
			tooMany(1, now.OpenCalls, "open calls")
		case now.calls.Admit(from) != nil:
			tooMany(1, now.CallsPerSecond, "calls a second")
		case slices.Contains(logins, r.URL.Path) && now.logins.Admit(from) != nil:
			tooMany(1+60/now.LoginsPerMinute, now.LoginsPerMinute, "logins and exports a minute")
		default:
			service.ServeHTTP(w, r)
		}
	})
}
