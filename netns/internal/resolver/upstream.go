package resolver

import (
	"net"
	"slices"
	"sync"
	"time"

	"github.com/miekg/dns"
)

const (
	// headStart is how long a server has before the next is asked as well.
	headStart       = 400 * time.Millisecond
	exchangeTimeout = 3 * time.Second
	// penalty is how long a server that did not answer is asked last.
	penalty = 30 * time.Second
)

// Upstream is the host's name servers. All tenants share it.
type Upstream struct {
	resolvConf string

	mu       sync.Mutex
	config   hostConfig
	readAt   time.Time
	silentAt map[string]time.Time
}

type hostConfig struct{ servers, search []string }

// NewUpstream returns the servers that a file such as /etc/resolv.conf names.
func NewUpstream(resolvConf string) *Upstream {
	return &Upstream{resolvConf: resolvConf, silentAt: map[string]time.Time{}}
}

// read returns the servers in the order to ask them. It reads the file once a second, because DHCP may rewrite it.
func (u *Upstream) read() hostConfig {
	u.mu.Lock()
	defer u.mu.Unlock()
	if time.Since(u.readAt) > time.Second {
		u.readAt = time.Now()
		// While the file is missing, what it last said holds.
		if file, err := dns.ClientConfigFromFile(u.resolvConf); err == nil {
			u.config = hostConfig{servers: file.Servers, search: file.Search}
		}
	}
	var answering, silent []string
	for _, server := range u.config.servers {
		if time.Since(u.silentAt[server]) < penalty {
			silent = append(silent, server)
		} else {
			answering = append(answering, server)
		}
	}
	return hostConfig{servers: slices.Concat(answering, silent), search: u.config.search}
}

// exchange returns the first reply that says whether the name exists, or nil. It calls done when all of its sockets are closed,
// which may be later.
func (u *Upstream) exchange(config hostConfig, question dns.Question, done func()) *dns.Msg {
	var asking sync.WaitGroup
	defer func() {
		go func() {
			asking.Wait()
			done()
		}()
	}()
	replies := make(chan *dns.Msg, len(config.servers))
	for left, waiting := config.servers, 0; len(left) > 0 || waiting > 0; {
		var next <-chan time.Time
		if len(left) > 0 {
			server := left[0]
			asking.Go(func() { replies <- u.askOne(server, question) })
			left, waiting, next = left[1:], waiting+1, time.After(headStart)
		}
		select {
		case <-next:
		case reply := <-replies:
			if waiting--; reply != nil && (reply.Rcode == dns.RcodeSuccess || reply.Rcode == dns.RcodeNameError) {
				return reply
			}
		}
	}
	return nil
}

// askOne makes a query of its own, so that no flag, option or record of the tenant's reaches the server.
func (u *Upstream) askOne(server string, question dns.Question) *dns.Msg {
	query, address := new(dns.Msg).SetQuestion(question.Name, question.Qtype).SetEdns0(maxUDP, false), net.JoinHostPort(server, "53")
	reply, _, err := (&dns.Client{Timeout: exchangeTimeout}).Exchange(query, address)
	if reply != nil && reply.Truncated {
		reply, _, err = (&dns.Client{Net: "tcp", Timeout: exchangeTimeout}).Exchange(query, address)
	}
	u.mu.Lock()
	defer u.mu.Unlock()
	if err != nil {
		u.silentAt[server] = time.Now()
		return nil
	}
	delete(u.silentAt, server)
	return reply
}
