package atproto

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/http"
	"net/url"
	"strings"
	"sync"
	"time"

	"golang.org/x/time/rate"
	"k8s.io/apimachinery/pkg/util/cache"
	"k8s.io/utils/lru"
)

const (
	// PutPoints is what Bluesky's PDS charges an account for writing a record.
	PutPoints = 2
	// DeletePoints is what it charges for deleting one.
	DeletePoints = 1
	// hostKept is how long a host counts as known after its last answer.
	hostKept = 5 * time.Minute
)

// A LimitError reports a request that was not sent, because too little is left of one of its server's limits.
type LimitError struct {
	Host, Limit string
	Until       time.Time
}

func (e *LimitError) Error() string {
	return fmt.Sprintf("too little is left of the limit of %s at %s, until %s", e.Limit, e.Host, e.Until.UTC().Format("15:04:05 UTC"))
}

// HeldBack returns the LimitError in an error, or nil.
func HeldBack(err error) *LimitError {
	held, _ := errors.AsType[*LimitError](err)
	return held
}

// Limits keeps requests within the rate limits that servers state. A server counts by address, so all of a machine's
// networks should share one. It is safe for concurrent use.
type Limits struct {
	now func() time.Time
	// sessions lets an app that starts again do without a login.
	sessions *cache.LRUExpireCache

	mu sync.Mutex
	// hosts and accounts have budgets. They are apart, so that strangers' hosts cannot push out our own accounts.
	hosts    *cache.LRUExpireCache
	accounts *lru.Cache
	// newHosts is the rate at which strangers lead to hosts that are not known. Each may be one more name of our own PDS.
	newHosts *rate.Limiter
}

// NewLimits knows no server yet.
func NewLimits() *Limits {
	return &Limits{
		now: time.Now, sessions: cache.NewLRUExpireCache(256),
		hosts: cache.NewLRUExpireCache(4096), accounts: lru.New(16384), newHosts: rate.NewLimiter(1, 50),
	}
}

// Share makes the network use limits in place of its own. It must be called before the first request.
func (n *Network) Share(limits *Limits) {
	if limits != nil {
		n.limits = limits
	}
}

type accountKey struct{}

// asAccount names the account whose writes or logins a request counts against.
func asAccount(ctx context.Context, account string) context.Context {
	return context.WithValue(ctx, accountKey{}, account)
}

// A charge is what one request counts against. Each is one of its address's requests, and at most one of points and login is set.
type charge struct {
	host, account string
	points        int64
	login         bool
}

func chargeOf(r *http.Request) charge {
	c := charge{host: hostOf(r.URL)}
	if c.account, _ = r.Context().Value(accountKey{}).(string); c.account != "" {
		switch r.URL.Path {
		case "/xrpc/com.atproto.repo.putRecord":
			c.points = PutPoints
		case "/xrpc/com.atproto.repo.deleteRecord":
			c.points = DeletePoints
		case "/xrpc/com.atproto.server.createSession":
			c.login = true
		}
	}
	return c
}

func hostOf(u *url.URL) string {
	// Each other spelling of a host would get a budget of its own.
	name, port := strings.TrimSuffix(strings.ToLower(u.Hostname()), "."), strings.TrimLeft(u.Port(), "0")
	if port == "" || port == "443" || port == "80" {
		return name
	}
	return net.JoinHostPort(name, port)
}

// address returns the budget of a host's requests, and whether the host has answered lately. It needs mu.
func (l *Limits) address(host string) (_ *budget, known bool) {
	if found, ok := l.hosts.Get(host); ok {
		return found.(*budget), true
	}
	return newBudget("requests"), false
}

// account returns the budget of a charge's writes or logins. For a read it is one that nothing else uses. It needs mu.
func (l *Limits) account(c charge) *budget {
	unit := "write points"
	if c.login {
		unit = "logins"
	} else if c.points == 0 {
		return new(budget)
	}
	key := [...]string{c.host, c.account, unit}
	found, ok := l.accounts.Get(key)
	if !ok {
		found = newBudget(unit)
		l.accounts.Add(key, found)
	}
	return found.(*budget)
}

// admit counts a request, or returns why it must not be sent.
func (l *Limits) admit(c charge, p priority) error {
	l.mu.Lock()
	defer l.mu.Unlock()
	now, account, cost := l.now(), l.account(c), max(c.points, 1)
	address, known := l.address(c.host)
	if held := account.check(c.host, p, cost, now); held != nil {
		return held
	}
	if held := address.check(c.host, p, 1, now); held != nil {
		return held
	}
	if !known && p == stranger && !l.newHosts.AllowN(now, 1) {
		return &LimitError{Host: c.host, Limit: "new hosts for strangers", Until: now.Add(time.Second)}
	}
	address.spend(1)
	account.spend(cost)
	return nil
}

func (l *Limits) observe(c charge, p priority, r *http.Request, response *http.Response) {
	l.mu.Lock()
	defer l.mu.Unlock()
	now, account := l.now(), l.account(c)
	address, _ := l.address(c.host)
	stated, ok := parseWindow(response.Header, now)
	// The headers do not say whose limit they state. Those on writes are for an hour or more, and the address's is shorter.
	subject := address
	if c.login || c.points > 0 && (!ok || stated.period >= time.Hour) {
		subject = account
	}
	if ok {
		subject.learn(stated, now)
	}
	// A peer's own methods have limits for each caller, which say nothing about other requests. Nor may a stranger cause a pause.
	if response.StatusCode == http.StatusTooManyRequests && p != stranger && strings.HasPrefix(r.URL.Path, "/xrpc/com.atproto.") {
		subject.pause(response.Header, now)
	}
	if ok && c.points > 0 {
		account.count(c.points, now)
	}
	l.hosts.Add(c.host, address, hostKept)
}

// withinLimits is the transport that applies a network's limits.
type withinLimits struct {
	http.RoundTripper
	network *Network
}

func (t withinLimits) RoundTrip(r *http.Request) (*http.Response, error) {
	c, p := chargeOf(r), priorityOf(r.Context())
	// Anyone's server can redirect a request to our own PDS.
	if r.Response != nil && hostOf(r.Response.Request.URL) != c.host {
		p = stranger
	}
	if err := t.network.limits.admit(c, p); err != nil {
		if r.Body != nil {
			_ = r.Body.Close() // a transport must, and nothing was read
		}
		return nil, err
	}
	response, err := t.RoundTripper.RoundTrip(r)
	if err == nil {
		t.network.limits.observe(c, p, r, response)
	}
	return response, err
}

func (s *Session) writeCharge() charge {
	c := charge{account: s.DID, points: PutPoints}
	if u, err := url.Parse(s.account.PDS); err == nil {
		c.host = hostOf(u)
	}
	return c
}

// CheckPoints returns the LimitError that the account's write points would give a write at the priority of ctx, or nil.
func (s *Session) CheckPoints(ctx context.Context) *LimitError {
	c, l := s.writeCharge(), s.limits
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.account(c).check(c.host, priorityOf(ctx), c.points, l.now())
}

// CheckRequests is CheckPoints for the address's requests to the account's PDS.
func (s *Session) CheckRequests(ctx context.Context) *LimitError {
	c, l := s.writeCharge(), s.limits
	l.mu.Lock()
	defer l.mu.Unlock()
	address, _ := l.address(c.host)
	return address.check(c.host, priorityOf(ctx), 1, l.now())
}

// RecallPoints counts earlier writes, each of so many points. The count is in memory, so a new process would otherwise think
// that it has a whole day's points. Minutes that have a count already are left alone.
func (s *Session) RecallPoints(points int64, times []time.Time) {
	l, recalled := s.limits, map[int64]int64{}
	for _, at := range times {
		recalled[minuteOf(at)] += points
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	account := l.account(s.writeCharge())
	for minute, sum := range recalled {
		if account.spent[minute] == 0 {
			account.spent[minute] = sum
		}
	}
}
