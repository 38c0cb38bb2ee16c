//go:build linux

// Package ha lets the appliances of a group share clusters.
//
// Each keeps a lease in the group's database, by that server's clock. A cluster is held by one appliance for as long as
// its lease runs, and then goes to the one with the most room.
package ha

import (
	"context"
	"fmt"
	"log/slog"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/berth/berth/components/postgres"
	"github.com/berth/berth/internal/sleep"
)

const (
	// leaseTime outlasts a restart of the daemon.
	leaseTime = 15 * time.Second
	// margin is how much sooner a lease ends for its holder than for the others.
	margin        = time.Second
	renewInterval = 2 * time.Second
	renewTimeout  = 5 * time.Second
)

const schema = `
	CREATE TABLE appliances (id text PRIMARY KEY, address text NOT NULL, names text[] NOT NULL, room bigint NOT NULL, lease_until timestamptz NOT NULL);
	CREATE TABLE holders (instance text PRIMARY KEY, appliance text NOT NULL REFERENCES appliances, epoch bigint NOT NULL);
	CREATE SEQUENCE epochs`

// Self is what an appliance tells the others.
type Self struct {
	// Address is where they reach its clusters' ports, and Names are those by which clients know it.
	Address string
	Names   []string
	// Room is how many more clusters it could run, and Most how many it may run in all.
	Room, Most int64
}

// Peer is one appliance of the group.
type Peer struct {
	ID, Address string
	Names       []string
	Alive       bool
	// Room is how many more clusters it takes.
	Room int64
}

// Options describe an appliance's part in its group.
type Options struct {
	DB        *postgres.Pool
	Appliance string
	Self      func() Self
	// Changed is told of a new lease, and when a peer comes or goes.
	Changed func()
	Log     *slog.Logger
}

// Group is safe for concurrent use.
type Group struct {
	Options

	mu    sync.Mutex
	lease *lease
	lapse *time.Timer
	// since is when the lease began.
	since time.Time
	peers []Peer
}

// Join takes a first lease. Keep renews it.
func Join(ctx context.Context, o Options) (*Group, error) {
	if err := o.DB.Migrate(ctx, "peers", schema); err != nil {
		return nil, err
	}
	g := &Group{Options: o}
	_, err := g.renew(ctx)
	return g, err
}

// Keep renews the lease until ctx ends. It is then left to run out, so that a quick restart moves no cluster.
func (g *Group) Keep(ctx context.Context) {
	for range sleep.Ticks(ctx, renewInterval) {
		if changed, err := g.renew(ctx); changed {
			g.Changed()
		} else if err != nil && ctx.Err() == nil && g.Lease().Err() == nil {
			g.Log.Warn("the lease was not renewed", "err", err)
		}
	}
}

func (g *Group) renew(ctx context.Context) (changed bool, err error) {
	ctx, cancel := context.WithTimeout(ctx, renewTimeout)
	defer cancel()
	self, asked := g.Self(), time.Now()
	_, err = g.DB.Exec(ctx, `INSERT INTO appliances
		VALUES ($1, $2, $3, least($4, $5 - (SELECT count(*) FROM holders WHERE appliance = $1)), now() + $6)
		ON CONFLICT (id) DO UPDATE SET address = $2, names = $3, room = excluded.room, lease_until = excluded.lease_until`,
		g.Appliance, self.Address, self.Names, self.Room, self.Most, leaseTime)
	if err != nil {
		return false, fmt.Errorf("renew this appliance's lease: %w", err)
	}
	changed = g.extend(asked.Add(leaseTime - margin))
	// One that has been gone for a week is taken to be gone for good.
	rows, _ := g.DB.Query(ctx, `SELECT id, address, names, lease_until > now(), room FROM appliances WHERE lease_until > now() - interval '7 days' ORDER BY id`)
	found, err := pgx.CollectRows(rows, pgx.RowToStructByPos[Peer])
	if err != nil {
		return changed, fmt.Errorf("list the group's appliances: %w", err)
	}
	g.mu.Lock()
	defer g.mu.Unlock()
	same := slices.EqualFunc(found, g.peers, func(a, b Peer) bool { return a.ID == b.ID && a.Address == b.Address && a.Alive == b.Alive })
	g.peers = found
	return changed || !same, nil
}

// extend reports whether the lease is a new one.
func (g *Group) extend(until time.Time) bool {
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.lease != nil && g.lease.Err() == nil && g.lapse.Stop() {
		g.lease.until.Store(&until)
		g.lapse.Reset(time.Until(until))
		return false
	}
	ctx, end := context.WithCancel(context.Background())
	next := &lease{Context: ctx, end: end}
	next.until.Store(&until)
	g.lease, g.since, g.lapse = next, time.Now(), time.AfterFunc(time.Until(until), func() {
		end()
		g.Log.Error("this appliance's lease has expired, so it serves no cluster until it reaches the database again")
	})
	return true
}

// A lease looks at the clock itself. In a daemon that was frozen, a write could otherwise come before the timer that ends it.
type lease struct {
	context.Context
	end   context.CancelFunc
	until atomic.Pointer[time.Time]
}

func (l *lease) Err() error {
	if time.Until(*l.until.Load()) <= 0 {
		l.end()
	}
	return l.Context.Err()
}

// Lease returns a context that ends when the lease passes. What was known under one lease must be read again under the next.
func (g *Group) Lease() context.Context {
	g.mu.Lock()
	defer g.mu.Unlock()
	return g.lease
}

// Peers lists the group as it was last seen, with this appliance. No one may change the result.
func (g *Group) Peers() []Peer {
	g.mu.Lock()
	defer g.mu.Unlock()
	return g.peers
}

// Alive reports whether an appliance had its lease when the group was last seen.
func (g *Group) Alive(appliance string) bool {
	return slices.ContainsFunc(g.Peers(), func(peer Peer) bool { return peer.ID == appliance && peer.Alive })
}

// Room returns how many more clusters the living appliances take together.
func (g *Group) Room() (room int64) {
	for _, peer := range g.Peers() {
		if peer.Alive {
			room += max(peer.Room, 0)
		}
	}
	return room
}

// Names returns those of every appliance, since a client may reach a cluster through any.
func (g *Group) Names() (names []string) {
	for _, peer := range g.Peers() {
		names = append(names, peer.Names...)
	}
	slices.Sort(names)
	return slices.Compact(names)
}
