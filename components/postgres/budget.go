//go:build linux

package postgres

import (
	"context"
	"errors"
	"sync"
	"time"

	"github.com/jackc/pgerrcode"
	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgconn/ctxwatch"
	"github.com/jackc/pgx/v5/pgxpool"
	"golang.org/x/sync/semaphore"

	"github.com/berth/berth/internal/sleep"
)

const (
	// reclaimInterval is how often a pool that waits for the budget asks another to give way.
	reclaimInterval = 50 * time.Millisecond
	// cancelGrace lets a query end whose caller has left. To cut it costs the connection, and on a busy host the logins that
	// follow make more callers leave.
	cancelGrace = 3 * time.Second
)

// A budget caps the connections of many pools together. Each open connection holds a token.
type budget struct {
	tokens chan struct{}

	mu    sync.Mutex
	pools map[*pgxpool.Pool]struct{}
}

// open makes a pool that takes a token for each connection. If it is fair, its callers keep to a share.
func (b *budget) open(ctx context.Context, cfg *pgxpool.Config, fair bool) (*pgxpool.Pool, error) {
	cfg.BeforeConnect = func(ctx context.Context, _ *pgx.ConnConfig) error { return b.take(ctx) }
	cfg.BeforeClose = func(*pgx.Conn) { <-b.tokens }
	charged := tracer{budget: b, charged: true}
	if cfg.ConnConfig.Tracer = charged; fair {
		cfg.ConnConfig.Tracer = share{charged, semaphore.NewWeighted(int64(cap(b.tokens)))}
	}
	cfg.ConnConfig.BuildContextWatcherHandler = func(conn *pgconn.PgConn) ctxwatch.Handler {
		return &pgconn.DeadlineContextWatcherHandler{Conn: conn.Conn(), DeadlineDelay: cancelGrace}
	}
	pool, err := pgxpool.NewWithConfig(ctx, cfg)
	if err != nil {
		return nil, err
	}
	b.mu.Lock()
	defer b.mu.Unlock()
	b.pools[pool] = struct{}{}
	return pool, nil
}

func (b *budget) leave(pool *pgxpool.Pool) {
	b.mu.Lock()
	defer b.mu.Unlock()
	delete(b.pools, pool)
}

// take waits for a token, but not for a caller who has left: connections in use would be closed for one that nobody wants.
func (b *budget) take(ctx context.Context) error {
	caller, ok := ctx.Value(callerKey{}).(context.Context)
	if !ok {
		caller = ctx
	}
	waiting, done := context.WithCancel(ctx)
	defer done()
	// The reclaiming happens aside, so that this goroutine keeps its place in the channel's queue.
	go func() {
		for range sleep.Ticks(waiting, reclaimInterval) {
			b.reclaim()
		}
	}()
	select {
	case b.tokens <- struct{}{}:
		return nil
	case <-ctx.Done():
		return ctx.Err()
	case <-caller.Done():
		return caller.Err()
	}
}

// reclaim makes the pool with the most connections close them: idle ones now, busy ones when their query ends.
func (b *budget) reclaim() {
	b.mu.Lock()
	defer b.mu.Unlock()
	var largest *pgxpool.Pool
	most := int32(0)
	for pool := range b.pools {
		if stat := pool.Stat(); stat.IdleConns()+stat.AcquiredConns() > most {
			largest, most = pool, stat.IdleConns()+stat.AcquiredConns()
		}
	}
	if largest != nil {
		largest.Reset()
	}
}

// A tracer is the only one who is told of a connection that failed to open.
type tracer struct {
	*budget
	charged bool
}

func (t tracer) TraceConnectEnd(_ context.Context, data pgx.TraceConnectEndData) {
	if data.Err != nil && t.charged {
		<-t.tokens
	}
	// Others who use the server have left less than the budget.
	if refusal, ok := errors.AsType[*pgconn.PgError](data.Err); ok && refusal.Code == pgerrcode.TooManyConnections {
		t.reclaim()
	}
}

func (tracer) TraceConnectStart(ctx context.Context, _ pgx.TraceConnectStartData) context.Context {
	return ctx
}

func (tracer) TraceQueryStart(ctx context.Context, _ *pgx.Conn, _ pgx.TraceQueryStartData) context.Context {
	return ctx
}

func (tracer) TraceQueryEnd(context.Context, *pgx.Conn, pgx.TraceQueryEndData) {}

// A share holds the callers of one pool to an equal part of the budget, and to no fewer than two at a time.
// A caller who finds no idle connection waits for a new one, and takes none that is handed back meanwhile. So a crowd
// of them would have connections closed and opened for each query, and stand before every other pool's callers.
type share struct {
	tracer
	// turns is as large as the budget, and a caller takes as much of it as there are pools.
	turns *semaphore.Weighted
}

type (
	// turnKey finds how much a caller took: in its context while it waits for a connection, and then on that.
	turnKey struct{}
	// callerKey finds a caller's context in that of its login, which has the same values but outlasts it.
	callerKey struct{}
)

const turnData = "berth.turn"

func (s share) TraceAcquireStart(ctx context.Context, _ *pgxpool.Pool, _ pgxpool.TraceAcquireStartData) context.Context {
	s.mu.Lock()
	turn := int64(min(len(s.pools), cap(s.tokens)/2))
	s.mu.Unlock()
	if s.turns.Acquire(ctx, turn) != nil {
		turn = 0 // the pool refuses a context that has ended
	}
	return context.WithValue(context.WithValue(ctx, callerKey{}, ctx), turnKey{}, turn)
}

func (s share) TraceAcquireEnd(ctx context.Context, _ *pgxpool.Pool, data pgxpool.TraceAcquireEndData) {
	turn, _ := ctx.Value(turnKey{}).(int64)
	if data.Err != nil {
		s.turns.Release(turn)
		return
	}
	data.Conn.PgConn().CustomData()[turnData] = turn
}

func (s share) TraceRelease(_ *pgxpool.Pool, data pgxpool.TraceReleaseData) {
	turn, _ := data.Conn.PgConn().CustomData()[turnData].(int64)
	s.turns.Release(turn)
}
