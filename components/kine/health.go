//go:build linux

package kine

import (
	"errors"
	"log/slog"
	"strings"
	"sync"
	"time"

	"github.com/jackc/pgerrcode"
	"github.com/jackc/pgx/v5/pgconn"

	"github.com/berth/berth/components/postgres"
)

// refusalMemory is how long a refused write counts if no other write follows. An apiserver writes more often than that.
const refusalMemory = 20 * time.Second

// Health is what has gone wrong with a store's database. A server that is away is not in it: requests wait for that.
type Health struct {
	// Unwritable is why the database takes no writes now, or nil.
	Unwritable error
	// LostAt is when the database was last found to have lost committed writes, or zero.
	LostAt time.Time
}

// Health needs no query.
func (s *Store) Health() Health { return s.backend.health.get() }

// health keeps a store's Health, and reports each change of it.
type health struct {
	log     *slog.Logger
	changed func()

	mu        sync.Mutex
	now       Health
	refusedAt time.Time
}

func (h *health) get() Health {
	h.mu.Lock()
	defer h.mu.Unlock()
	return h.now
}

// refusesAllWrites tells a fault of the database from a fault of what was written.
func refusesAllWrites(err error) bool {
	refusal, ok := errors.AsType[*pgconn.PgError](err)
	return postgres.IsReadOnly(err) || ok && (pgerrcode.IsInsufficientResources(refusal.Code) || pgerrcode.IsSystemError(refusal.Code) ||
		refusal.Code == pgerrcode.InsufficientPrivilege || strings.HasPrefix(refusal.Code, "28"))
}

// wrote takes the result of a write.
func (h *health) wrote(err error) {
	if postgres.IsReadOnly(err) {
		h.setUnwritable(postgres.ErrReadOnly)
	} else if refusal, ok := errors.AsType[*pgconn.PgError](err); ok && refusesAllWrites(err) {
		h.setUnwritable(refusal)
	} else if err == nil {
		h.setUnwritable(nil)
	}
}

// probed takes the result of a probe, which sees a read-only database but no other cause of refusals.
func (h *health) probed(readOnly bool) {
	h.mu.Lock()
	over := postgres.IsReadOnly(h.now.Unwritable) || time.Since(h.refusedAt) > refusalMemory
	h.mu.Unlock()
	if readOnly {
		h.setUnwritable(postgres.ErrReadOnly)
	} else if over {
		h.setUnwritable(nil)
	}
}

func (h *health) setUnwritable(cause error) {
	h.mu.Lock()
	was := h.now.Unwritable
	if h.now.Unwritable = cause; cause != nil {
		h.refusedAt = time.Now()
	}
	h.mu.Unlock()
	switch {
	case was == nil && cause != nil:
		h.log.Error("the store's database is refusing writes", "err", cause)
		h.changed()
	case was != nil && cause == nil:
		h.log.Info("the store's database accepts writes again")
		h.changed()
	}
}

func (h *health) lost(revision int64) {
	h.mu.Lock()
	h.now.LostAt = time.Now()
	h.mu.Unlock()
	h.log.Error("the store's database has lost committed writes; its clients must list again", "lastRevision", revision)
	h.changed()
}
