package atproto

import "context"

// A priority is the percentage of each of a server's limits that a request must leave to more important ones.
type priority int64

const (
	essential priority = 0
	ordinary  priority = 15
	optional  priority = 30
	stranger  priority = 50
)

type priorityKey struct{}

// Essential marks requests that keep a promise, such as a heartbeat or a receipt. They may use all of a server's limits.
func Essential(ctx context.Context) context.Context {
	return context.WithValue(ctx, priorityKey{}, essential)
}

// Ordinary marks requests that make a new promise. A request without a mark is one of these.
func Ordinary(ctx context.Context) context.Context {
	return context.WithValue(ctx, priorityKey{}, ordinary)
}

// Optional marks requests that nobody relies on, such as those for a bid.
func Optional(ctx context.Context) context.Context {
	return context.WithValue(ctx, priorityKey{}, optional)
}

// ForStranger marks requests that anyone can cause. They are the first to be held back.
func ForStranger(ctx context.Context) context.Context {
	return context.WithValue(ctx, priorityKey{}, stranger)
}

func priorityOf(ctx context.Context) priority {
	if p, ok := ctx.Value(priorityKey{}).(priority); ok {
		return p
	}
	return ordinary
}

// allows reports whether a request may leave so much of a limit.
func (p priority) allows(left, limit int64) bool { return left*100 >= limit*int64(p) }
