//go:build linux

// Package records keeps what an appliance must remember beside its objects: subnets and ports, credentials, revoked accounts, nodes and tokens.
package records

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"sync"

	"github.com/jackc/pgerrcode"
	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"

	"github.com/berth/berth/appliance/config"
	"github.com/berth/berth/appliance/internal/safeclock"
	"github.com/berth/berth/components/postgres"
)

const schema = `
	CREATE TABLE instances (
		id text PRIMARY KEY, number integer UNIQUE NOT NULL, port integer UNIQUE NOT NULL, identity bytea,
		provisioned boolean NOT NULL DEFAULT false, bootstrapped boolean NOT NULL DEFAULT false,
		owner_erased boolean NOT NULL DEFAULT false);
	CREATE TABLE credentials (
		instance text REFERENCES instances ON DELETE CASCADE, serial text, subject text NOT NULL,
		created_at timestamptz NOT NULL, not_after timestamptz, revoked_at timestamptz, PRIMARY KEY (instance, serial));
	CREATE TABLE denies (subject text PRIMARY KEY, created_at timestamptz NOT NULL DEFAULT now())`

const instanceColumns = `id, number, port, identity, provisioned, bootstrapped, owner_erased`

// Records is the tables. It is safe for concurrent use.
type Records struct {
	// Clock says when what has expired may be forgotten.
	Clock *safeclock.Clock

	db                           *postgres.Pool
	allocating, issuing, minting sync.Mutex
}

// Open brings the tables in db to their newest format.
func Open(ctx context.Context, db *postgres.Pool) (*Records, error) {
	if err := db.Migrate(ctx, "records", schema, nodesSchema, gatewaySchema, backupsSchema, sparesSchema); err != nil {
		return nil, err
	}
	return &Records{db: db}, errors.Join(
		db.Migrate(ctx, "definitions", definitionsSchema), db.Migrate(ctx, "roles", rolesSchema), db.Migrate(ctx, "addresses", addressesSchema))
}

// Instance is a cluster's subnet and port, and the steps that are taken only once in its life.
type Instance struct {
	ID string
	// Number picks the cluster's subnet and its user id.
	Number int
	Port   int
	// Identity is the sha256 of the bundle in the vault, once there is one.
	Identity []byte
	// Provisioned is set once the database exists, Bootstrapped after the first hardening, and
	// OwnerErased once a denied owner's credentials are gone.
	Provisioned, Bootstrapped, OwnerErased bool
}

// Pool is what can be allocated.
type Pool struct {
	Subnets int
	Ports   config.PortRange
	// Usable reports whether no other program has a port.
	Usable func(port int) bool
}

// Allocate returns an instance, and gives it a subnet and a port if it is new.
func (r *Records) Allocate(ctx context.Context, id string, from Pool) (Instance, error) {
	r.allocating.Lock()
	defer r.allocating.Unlock()
	for {
		allocated, err := r.tryAllocate(ctx, id, from)
		// Another appliance of the group may have taken the same.
		if answer, ok := errors.AsType[*pgconn.PgError](err); !ok || answer.Code != pgerrcode.UniqueViolation {
			return allocated, err
		}
	}
}

func (r *Records) tryAllocate(ctx context.Context, id string, from Pool) (Instance, error) {
	all, err := r.Instances(ctx)
	if err != nil {
		return Instance{}, err
	}
	numbers, ports := map[int]bool{}, map[int]bool{}
	for _, instance := range all {
		if instance.ID == id {
			return instance, nil
		}
		numbers[instance.Number], ports[instance.Port] = true, true
	}
	next := Instance{ID: id, Port: from.Ports.First}
	for numbers[next.Number] {
		next.Number++
	}
	for next.Port <= from.Ports.Last && (ports[next.Port] || !from.Usable(next.Port)) {
		next.Port++
	}
	switch {
	case next.Number >= from.Subnets:
		return Instance{}, fmt.Errorf("all %d subnets are in use: delete a cluster, or widen network.range", from.Subnets)
	case next.Port > from.Ports.Last:
		return Instance{}, errors.New("every port is allocated or in use: delete a cluster, or widen network.ports")
	}
	return next, r.exec(ctx, "record the subnet and the port", `INSERT INTO instances (id, number, port) VALUES ($1, $2, $3)`, id, next.Number, next.Port)
}

// Instance returns one that has a subnet and a port, or else the zero value.
func (r *Records) Instance(ctx context.Context, id string) (Instance, error) {
	return queryOne[Instance](ctx, r, "read the instances", nil, `SELECT `+instanceColumns+` FROM instances WHERE id = $1`, id)
}

// Instances lists all that have a subnet and a port.
func (r *Records) Instances(ctx context.Context) ([]Instance, error) {
	return queryAll[Instance](ctx, r, "read the instances", `SELECT `+instanceColumns+` FROM instances`)
}

// Advance records a step in an instance's life. The instance changes only if that succeeded.
func (r *Records) Advance(ctx context.Context, instance *Instance, step func(*Instance)) error {
	next := *instance
	step(&next)
	err := r.exec(ctx, "update the instance's record",
		`UPDATE instances SET identity = $2, provisioned = $3, bootstrapped = $4, owner_erased = $5 WHERE id = $1`,
		next.ID, next.Identity, next.Provisioned, next.Bootstrapped, next.OwnerErased)
	if err == nil {
		*instance = next
	}
	return err
}

// Release gives back an instance's subnet and port, and forgets its credentials.
func (r *Records) Release(ctx context.Context, id string) error {
	return r.exec(ctx, "release the subnet and the port", `DELETE FROM instances WHERE id = $1`, id)
}

func (r *Records) exec(ctx context.Context, step, statement string, args ...any) error {
	if _, err := r.db.Exec(ctx, statement, args...); err != nil {
		return fmt.Errorf("%s: %w", step, err)
	}
	return nil
}

// queryAll returns a statement's rows, whose columns are T's fields in order.
func queryAll[T any](ctx context.Context, r *Records, step, statement string, args ...any) ([]T, error) {
	rows, _ := r.db.Query(ctx, statement, args...)
	all, err := pgx.CollectRows(rows, pgx.RowToStructByPos[T])
	if err != nil {
		return nil, fmt.Errorf("%s: %w", step, err)
	}
	return all, nil
}

// queryOne is queryAll for a statement that names a unique key. If there is no row, it returns the zero value and notFound.
func queryOne[T any](ctx context.Context, r *Records, step string, notFound error, statement string, args ...any) (row T, err error) {
	all, err := queryAll[T](ctx, r, step, statement, args...)
	if len(all) == 0 {
		return row, cmp.Or(err, notFound)
	}
	return all[0], nil
}
