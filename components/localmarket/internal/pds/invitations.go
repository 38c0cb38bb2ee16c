//go:build linux

package pds

import (
	"context"
	"crypto/rand"
	"fmt"
	"maps"
	"slices"
	"sync"

	"github.com/bluesky-social/indigo/atproto/syntax"
	"github.com/jackc/pgx/v5"

	"github.com/berth/berth/components/postgres"
)

// Invitations are the accounts that other machines may log in to. Each has a second password, which follows from the
// seed and its invitation's id. Replacing or deleting an invitation therefore ends that password and its sessions.
type Invitations struct {
	db *postgres.Pool

	// writing makes a change of the table and of all one step, and mu guards all.
	writing, mu sync.Mutex
	all         map[syntax.Handle]invitation
}

type invitation struct {
	Handle syntax.Handle
	ID     string
	// LinkKey is the key of the machine that last used it.
	LinkKey string
}

// OpenInvitations makes the table if need be, and reads it.
func OpenInvitations(ctx context.Context, db *postgres.Pool) (*Invitations, error) {
	if err := db.Migrate(ctx, "invitations", `CREATE TABLE invitations (handle text PRIMARY KEY, id text NOT NULL, link_key text NOT NULL)`); err != nil {
		return nil, err
	}
	rows, _ := db.Query(ctx, `SELECT handle, id, link_key FROM invitations`)
	found, err := pgx.CollectRows(rows, pgx.RowToStructByPos[invitation])
	if err != nil {
		return nil, fmt.Errorf("read the invitations: %w", err)
	}
	in := &Invitations{db: db, all: map[syntax.Handle]invitation{}}
	for _, one := range found {
		in.all[one.Handle] = one
	}
	return in, nil
}

func (in *Invitations) get(handle syntax.Handle) invitation {
	in.mu.Lock()
	defer in.mu.Unlock()
	return in.all[handle]
}

// Current reports whether id is that of a handle's invitation.
func (in *Invitations) Current(handle syntax.Handle, id string) bool {
	return id != "" && in.get(handle).ID == id
}

// Handles returns those that have an invitation.
func (in *Invitations) Handles() []syntax.Handle {
	in.mu.Lock()
	defer in.mu.Unlock()
	return slices.Sorted(maps.Keys(in.all))
}

// HasLinkKey reports whether a key is that of an invited machine.
func (in *Invitations) HasLinkKey(key string) bool {
	in.mu.Lock()
	defer in.mu.Unlock()
	return key != "" && slices.ContainsFunc(slices.Collect(maps.Values(in.all)), func(one invitation) bool { return one.LinkKey == key })
}

// put stores an invitation. The caller must hold writing.
func (in *Invitations) put(ctx context.Context, one invitation) error {
	_, err := in.db.Exec(ctx, `INSERT INTO invitations VALUES ($1, $2, $3) ON CONFLICT (handle) DO UPDATE SET id = $2, link_key = $3`, one.Handle, one.ID, one.LinkKey)
	if err != nil {
		return fmt.Errorf("store the invitation of %s: %w", one.Handle, err)
	}
	in.mu.Lock()
	defer in.mu.Unlock()
	in.all[one.Handle] = one
	return nil
}

// renew keeps the link key, so that the machine's guests stay reachable until it has the new password.
func (in *Invitations) renew(ctx context.Context, handle syntax.Handle) (id string, err error) {
	in.writing.Lock()
	defer in.writing.Unlock()
	id = rand.Text()
	return id, in.put(ctx, invitation{Handle: handle, ID: id, LinkKey: in.get(handle).LinkKey})
}

// SetLinkKey notes which machine uses an invitation, unless that has ended.
func (in *Invitations) SetLinkKey(ctx context.Context, handle syntax.Handle, id, key string) error {
	in.writing.Lock()
	defer in.writing.Unlock()
	if !in.Current(handle, id) || in.get(handle).LinkKey == key {
		return nil
	}
	return in.put(ctx, invitation{Handle: handle, ID: id, LinkKey: key})
}

// Delete ends a handle's invitation, if it has one.
func (in *Invitations) Delete(ctx context.Context, handle syntax.Handle) error {
	in.writing.Lock()
	defer in.writing.Unlock()
	if _, err := in.db.Exec(ctx, `DELETE FROM invitations WHERE handle = $1`, handle); err != nil {
		return fmt.Errorf("delete the invitation of %s: %w", handle, err)
	}
	in.mu.Lock()
	defer in.mu.Unlock()
	delete(in.all, handle)
	return nil
}
