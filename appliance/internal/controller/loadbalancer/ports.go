//go:build linux

package loadbalancer

import (
	"context"
	"errors"
	"fmt"
	"hash/fnv"
	"slices"
	"sync"

	"github.com/berth/berth/appliance/internal/records"
)

const (
	// A Service whose own port is taken gets one of these. They are below the ports of clusters, of node ports and of outgoing connections.
	firstSpare, spareCount = 12000, 4000
	// firstUnprivileged keeps tenants from the ports by which certificate authorities and mail servers judge a host.
	firstUnprivileged = 1024
)

// Records says which Service has each port.
type Records interface {
	Ports(context.Context) ([]records.Port, error)
	TakePort(context.Context, records.Port) error
	DropPort(context.Context, records.Port) error
}

// Ports allots the host's. It is safe for concurrent use.
type Ports struct {
	Records Records
	// Reserved reports whether Berth has a port or may need it.
	Reserved func(port int) bool
	// Bind returns the address to listen on, or "" for all.
	Bind func() string

	mu sync.Mutex
}

// A portKey is one port of one Service.
type portKey struct {
	service, protocol string
	wanted            int
}

func keyOf(p records.Port) portKey { return portKey{p.Service, p.Protocol, p.Wanted} }

// A ledger is the records while one cluster's ports are decided.
type ledger struct {
	*Ports
	all               []records.Port
	instance, account string
}

// with calls decide while no other cluster's ports change.
func (p *Ports) with(ctx context.Context, instance, account string, decide func(*ledger) error) (err error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	l := &ledger{Ports: p, instance: instance, account: account}
	if l.all, err = p.Records.Ports(ctx); err != nil {
		return err
	}
	return decide(l)
}

// keep frees the instance's ports that are not wanted.
func (l *ledger) keep(ctx context.Context, wanted func(records.Port) bool) (errs error) {
	l.all = slices.DeleteFunc(l.all, func(p records.Port) bool {
		if p.Instance != l.instance || wanted(p) {
			return false
		}
		err := l.Records.DropPort(ctx, p)
		errs = errors.Join(errs, err)
		return err == nil
	})
	return errs
}

// room returns how many ports the cluster may have in all.
func (l *ledger) room(t terms) int64 {
	if t.ofAccount < 0 {
		return t.ofCluster
	}
	left := t.ofAccount
	for _, p := range l.all {
		if p.Account == l.account && p.Instance != l.instance {
			left--
		}
	}
	return min(left, t.ofCluster)
}

// open listens on the port that a Service has had, or else on its own, or else on one that its name leads to.
func (l *ledger) open(ctx context.Context, key portKey, listen func(port int) error) (int, error) {
	usable := func(port int) bool { return !l.Reserved(port) && (l.account == "" || port >= firstUnprivileged) }
	if at := slices.IndexFunc(l.all, func(p records.Port) bool { return p.Instance == l.instance && keyOf(p) == key }); at >= 0 {
		if port := l.all[at].Port; usable(port) && listen(port) == nil {
			return port, nil
		}
		if err := l.keep(ctx, func(p records.Port) bool { return keyOf(p) != key }); err != nil {
			return 0, err
		}
	}
	// Without the protocol, a Service that has one number for both is likely to keep that.
	hash := fnv.New32a()
	fmt.Fprint(hash, l.instance, key.service, key.wanted)
	for try := range spareCount + 1 {
		port := key.wanted
		if try > 0 {
			port = firstSpare + int((hash.Sum32()+uint32(try))%spareCount)
		}
		taken := slices.ContainsFunc(l.all, func(p records.Port) bool { return p.Port == port && p.Protocol == key.protocol })
		if taken || !usable(port) || listen(port) != nil {
			continue
		}
		record := records.Port{Protocol: key.protocol, Port: port, Instance: l.instance, Account: l.account, Service: key.service, Wanted: key.wanted}
		l.all = append(l.all, record)
		return port, l.Records.TakePort(ctx, record)
	}
	return 0, errors.New("the appliance has no port left")
}
