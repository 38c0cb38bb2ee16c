//go:build linux

package postgres

import (
	"context"

	"github.com/jackc/pgx/v5/pgxpool"
	"golang.org/x/sync/semaphore"
)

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
