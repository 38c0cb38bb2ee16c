//go:build linux

package ha

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/jackc/pgx/v5"
)

// settleTime is how long an appliance must have had its lease before it moves another's clusters. After an outage
// of the database every lease has passed, and each appliance gets that long to renew its own.
const settleTime = renewTimeout + 2*renewInterval

// Holder is the appliance that runs a cluster.
type Holder struct {
	Appliance, Address string
	// Epoch rises each time that a cluster changes hands.
	Epoch int64
	Alive bool
}

// Holder returns an instance's. It gives one that has none, or whose holder's lease has passed, to the appliance with the most room.
func (g *Group) Holder(ctx context.Context, instance string) (Holder, error) {
	holder, err := g.readHolder(ctx, instance)
	g.mu.Lock()
	settled := time.Since(g.since) >= settleTime
	g.mu.Unlock()
	if err != nil || holder.Alive || holder.Epoch != 0 && !settled {
		return holder, err
	}
	_, err = g.DB.Exec(ctx, `WITH placed AS (
			INSERT INTO holders SELECT $1, id, nextval('epochs') FROM (
				SELECT id FROM appliances WHERE lease_until > now() ORDER BY room DESC, id LIMIT 1) AS roomiest
			ON CONFLICT (instance) DO UPDATE SET appliance = excluded.appliance, epoch = excluded.epoch
			WHERE holders.epoch = $2 AND NOT EXISTS (SELECT FROM appliances WHERE id = holders.appliance AND lease_until > now())
			RETURNING appliance)
		UPDATE appliances SET room = room - 1 WHERE id IN (SELECT appliance FROM placed)`, instance, holder.Epoch)
	if err != nil {
		return holder, fmt.Errorf("choose an appliance for the cluster: %w", err)
	}
	return g.readHolder(ctx, instance)
}

// readHolder returns the zero value for an instance that has none.
func (g *Group) readHolder(ctx context.Context, instance string) (Holder, error) {
	rows, _ := g.DB.Query(ctx, `SELECT id, address, epoch, lease_until > now() FROM holders JOIN appliances ON id = appliance WHERE instance = $1`, instance)
	holder, err := pgx.CollectOneRow(rows, pgx.RowToStructByPos[Holder])
	if err != nil && !errors.Is(err, pgx.ErrNoRows) {
		return holder, fmt.Errorf("find the cluster's appliance: %w", err)
	}
	return holder, nil
}

// Take gives this appliance an instance that has no holder yet.
func (g *Group) Take(ctx context.Context, instance string) error {
	if _, err := g.DB.Exec(ctx, `INSERT INTO holders VALUES ($1, $2, nextval('epochs')) ON CONFLICT DO NOTHING`, instance, g.Appliance); err != nil {
		return fmt.Errorf("keep the cluster on this appliance: %w", err)
	}
	return nil
}

// Forget drops an instance that is no cluster's any more.
func (g *Group) Forget(ctx context.Context, instance string) error {
	if _, err := g.DB.Exec(ctx, `DELETE FROM holders WHERE instance = $1`, instance); err != nil {
		return fmt.Errorf("delete the record of the cluster's appliance: %w", err)
	}
	return nil
}
