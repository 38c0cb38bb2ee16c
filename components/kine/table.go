//go:build linux

package kine

import (
	"cmp"
	"context"
	"errors"
	"strings"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/k3s-io/kine/pkg/server"

	"github.com/berth/berth/components/postgres"
	"github.com/berth/berth/internal/retry"
)

// Each row is one revision of one key, and its id is that revision. The row named compact_rev_key keeps the
// compacted revision in prev_revision. Stock kine adds its other indexes when it opens the table.
const schema = `
	CREATE TABLE IF NOT EXISTS kine (
		id bigserial PRIMARY KEY, name text COLLATE "C", created integer, deleted integer,
		create_revision bigint, prev_revision bigint, lease integer, value bytea, old_value bytea);
	CREATE INDEX IF NOT EXISTS kine_list_query_index ON kine (name, id DESC, deleted);
	INSERT INTO kine (name, created, deleted, create_revision, prev_revision, lease, value)
		SELECT 'compact_rev_key', 1, 0, 0, 0, 0, '' WHERE NOT EXISTS (SELECT FROM kine)`

// rowColumns are followed in each query by a value and an old value.
const rowColumns = `id, name, created <> 0, deleted <> 0, coalesce(create_revision, 0), coalesce(prev_revision, 0), coalesce(lease, 0)`

// latest selects the newest row of each key from $1 up to $2, as of revision $3.
const latest = ` FROM kine WHERE name >= $1 AND name < $2 AND id <= $3 ORDER BY name, id DESC`

// ofKey selects the rows of one key. With "name = key" the planner may walk the primary key backwards through the whole table.
const ofKey = ` FROM kine WHERE name >= key COLLATE "C" AND name <= key COLLATE "C"`

// table is all of the store's SQL. Its methods wait, for as long as their context lasts, for a server that is away.
type table struct {
	pool *postgres.Pool
	// condition is what every insert depends on, or empty.
	condition string
}

type row struct {
	id                           int64
	name                         string
	created, deleted             bool
	createRevision, prevRevision int64
	lease                        int64
	value, oldValue              []byte
}

func (r *row) live() bool { return r != nil && !r.deleted }

func (r *row) keyValue() *server.KeyValue {
	kv := &server.KeyValue{Key: r.name, Value: r.value, CreateRevision: r.createRevision, ModRevision: r.id, Lease: r.lease}
	if r.created {
		kv.CreateRevision = r.id
	}
	return kv
}

func (r *row) event() *server.Event {
	event := &server.Event{Create: r.created, Delete: r.deleted, KV: r.keyValue()}
	if !r.created {
		event.PrevKV = &server.KeyValue{Key: r.name, Value: r.oldValue, CreateRevision: r.createRevision, ModRevision: r.prevRevision, Lease: r.lease}
	}
	return event
}

// rowOverhead stands for a row's header and its entries in the indexes.
const rowOverhead = 200

func (r *row) size() int { return rowOverhead + len(r.name) + len(r.value) + len(r.oldValue) }

// buries returns about how much a compaction can remove because of a row: its key's last one, with the value before that.
func (r *row) buries() int64 {
	if r.created {
		return 0
	}
	return rowOverhead + 2*int64(len(r.oldValue))
}

// QueryRow returns the one row of a query, which runs when that is scanned.
func (t table) QueryRow(ctx context.Context, query string, args ...any) pgx.Row {
	return scanner(func(into ...any) error {
		return persist(ctx, func() error { return t.pool.QueryRow(ctx, query, args...).Scan(into...) })
	})
}

type scanner func(into ...any) error

func (s scanner) Scan(into ...any) error { return s(into...) }

// sizes returns that of the live values, and that of the rows which are not live.
func (t table) sizes(ctx context.Context, revision int64) (live, dead int64, err error) {
	from, to := bounds("", "")
	err = t.QueryRow(ctx, `SELECT coalesce(sum(size) FILTER (WHERE live), 0)::bigint, coalesce(sum($4 + size + old) FILTER (WHERE NOT live), 0)::bigint
			FROM (SELECT deleted = 0 AND name IS DISTINCT FROM lag(name) OVER (ORDER BY name, id DESC) AS live,
				coalesce(octet_length(value), 0) AS size, coalesce(octet_length(old_value), 0) AS old`+latest+`) AS sized`,
		from, to, revision, rowOverhead).Scan(&live, &dead)
	return live, dead, err
}

// revisions returns the newest revision and the compacted one.
func (t table) revisions(ctx context.Context) (current, compacted int64, err error) {
	err = t.QueryRow(ctx, `SELECT (SELECT max(id) FROM kine),
			(SELECT coalesce(max(prev_revision), 0) FROM kine WHERE name = 'compact_rev_key')`).Scan(&current, &compacted)
	return current, compacted, err
}

// heads returns the newest row of each key that has one, deleted or not.
func (t table) heads(ctx context.Context, keys []string, revision int64) ([]*row, error) {
	return t.rows(ctx, `SELECT head.* FROM unnest($1::text[]) AS key, LATERAL (
		SELECT `+rowColumns+`, value, NULL::bytea`+ofKey+` AND id <= $2 ORDER BY name, id DESC LIMIT 1) AS head`, keys, revision)
}

// list returns the live keys of a range in order. A limit of zero means all.
func (t table) list(ctx context.Context, key, end string, revision, limit int64, keysOnly bool) ([]*row, error) {
	from, to := bounds(key, end)
	return t.rows(ctx, `SELECT `+rowColumns+`, CASE WHEN NOT $5 THEN value END, NULL::bytea
		FROM (SELECT DISTINCT ON (name) *`+latest+`) AS head WHERE deleted = 0 ORDER BY name LIMIT nullif($4::bigint, 0)`,
		from, to, revision, limit, keysOnly)
}

// weigh returns how many keys of a list fit into a page, where the first always does, and the size of all its values.
func (t table) weigh(ctx context.Context, key, end string, revision, limit int64) (fitting, size int64, err error) {
	from, to := bounds(key, end)
	err = t.QueryRow(ctx, `SELECT count(*) FILTER (WHERE total - size < $5), coalesce(max(total), 0)
			FROM (SELECT size, sum(size) OVER (ORDER BY name ROWS UNBOUNDED PRECEDING) AS total
				FROM (SELECT DISTINCT ON (name) name, deleted, octet_length(value) AS size`+latest+`) AS head
				WHERE deleted = 0 ORDER BY name LIMIT nullif($4::bigint, 0)) AS summed`, from, to, revision, limit, maxPage).Scan(&fitting, &size)
	return fitting, size, err
}

func (t table) count(ctx context.Context, key, end string, revision int64) (count int64, err error) {
	from, to := bounds(key, end)
	err = t.QueryRow(ctx, `SELECT count(*) FROM (SELECT DISTINCT ON (name) deleted`+latest+`) AS head WHERE deleted = 0`,
		from, to, revision).Scan(&count)
	return count, err
}

// bounds turns an etcd range into text that PostgreSQL takes. No key holds a zero byte, so the next
// byte up bounds the same keys.
func bounds(key, end string) (from, to string) {
	switch {
	case key == "" || end == "\x00":
		end = "\U0010FFFF"
	case end == "":
		end = key + "\x00"
	}
	return strings.ReplaceAll(key, "\x00", "\x01"), strings.ReplaceAll(end, "\x00", "\x01")
}

// between returns up to limit rows after one revision and not after another, in order.
func (t table) between(ctx context.Context, after, upTo int64, limit int) ([]*row, error) {
	return t.rows(ctx, `SELECT `+rowColumns+`, value, old_value FROM kine WHERE id > $1 AND id <= $2 ORDER BY id LIMIT $3`, after, upTo, limit)
}

// batch is between, but stops once it has maxRecent bytes.
func (t table) batch(ctx context.Context, after, upTo int64, limit int) ([]*row, error) {
	return t.rows(ctx, `SELECT `+rowColumns+`, value, old_value FROM (
		SELECT *, sum(coalesce(octet_length(value), 0) + coalesce(octet_length(old_value), 0))
			OVER (ORDER BY id ROWS BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING) AS before
		FROM kine WHERE id > $1 AND id <= $2 ORDER BY id LIMIT $3) AS summed WHERE coalesce(before, 0) < $4 ORDER BY id`, after, upTo, limit, maxRecent)
}

func (t table) rows(ctx context.Context, query string, args ...any) (found []*row, err error) {
	err = persist(ctx, func() error {
		result, _ := t.pool.Query(ctx, query, args...)
		found, err = pgx.CollectRows(result, func(from pgx.CollectableRow) (*row, error) {
			var r row
			return &r, from.Scan(&r.id, &r.name, &r.created, &r.deleted, &r.createRevision, &r.prevRevision, &r.lease, &r.value, &r.oldValue)
		})
		return err
	})
	return found, err
}

// insert commits rows with consecutive ids. If an attempt with an unknown outcome did commit,
// the next one fails on the primary key. With onlyNew, the rows are withheld if one of their keys has any row.
func (t table) insert(ctx context.Context, rows []*row, onlyNew bool) error {
	// Writing on in a table that has lost rows would hide the loss.
	condition := `(SELECT max(id) FROM kine) >= $1::bigint - 1 AND ` + cmp.Or(t.condition, "true")
	if onlyNew {
		condition += ` AND NOT EXISTS (SELECT FROM unnest($2::text[]) AS key, LATERAL (SELECT` + ofKey + ` LIMIT 1) AS head)`
	}
	var (
		names                                  []string
		created, deleted                       []bool
		createRevisions, prevRevisions, leases []int64
		values, oldValues                      [][]byte
	)
	for _, r := range rows {
		names, created, deleted = append(names, r.name), append(created, r.created), append(deleted, r.deleted)
		createRevisions, prevRevisions = append(createRevisions, r.createRevision), append(prevRevisions, r.prevRevision)
		leases, values, oldValues = append(leases, r.lease), append(values, r.value), append(oldValues, r.oldValue)
	}
	return persist(ctx, func() error {
		// Stock kine takes its ids from the sequence, so that has to keep up.
		var last *int64
		err := t.pool.QueryRow(ctx, `WITH inserted AS (
			INSERT INTO kine SELECT $1::bigint + n - 1, name, created::int, deleted::int, create_revision, prev_revision, lease, value, old_value
			FROM unnest($2::text[], $3::bool[], $4::bool[], $5::bigint[], $6::bigint[], $7::bigint[], $8::bytea[], $9::bytea[])
			WITH ORDINALITY AS r (name, created, deleted, create_revision, prev_revision, lease, value, old_value, n)
			WHERE `+condition+` RETURNING id) SELECT setval('kine_id_seq', max(id)) FROM inserted`,
			rows[0].id, names, created, deleted, createRevisions, prevRevisions, leases, values, oldValues).Scan(&last)
		if err == nil && last == nil {
			return errWithheld
		}
		return err
	})
}

// compaction removes the rows that no read at revision $2 or later needs, given that this was done up to $1.
const compaction = `WITH removed AS (DELETE FROM kine WHERE id = ANY (ARRAY (
		SELECT prev_revision FROM kine WHERE id > $1 AND id <= $2 AND name <> 'compact_rev_key'
		UNION ALL SELECT id FROM kine WHERE id >= $1 AND id < $2 AND deleted <> 0)))
	UPDATE kine SET prev_revision = greatest(prev_revision, $2) WHERE name = 'compact_rev_key' RETURNING prev_revision`

// compact returns the revision up to which the table is then compacted.
func (t table) compact(ctx context.Context, from, to int64) (compacted int64, err error) {
	err = t.QueryRow(ctx, compaction, from, to).Scan(&compacted)
	return compacted, err
}

func (t table) vacuum(ctx context.Context) error {
	_, err := t.pool.Exec(ctx, `VACUUM kine`)
	return err
}

// errInUse is the outcome of a rewrite that would have had to wait, as for a backup, with every request behind it.
var errInUse = errors.New("the table is in use")

// rewrite gives the table's free space back to the file system.
func (t table) rewrite(ctx context.Context) error {
	var before, after uint32
	const file = `SELECT pg_relation_filenode('kine')`
	if err := t.pool.QueryRow(ctx, file).Scan(&before); err != nil {
		return err
	}
	if _, err := t.pool.Exec(ctx, `VACUUM (FULL, SKIP_LOCKED) kine`); err != nil {
		return err
	}
	if err := t.pool.QueryRow(ctx, file).Scan(&after); err != nil || after != before {
		return err
	}
	return errInUse
}

func (t table) bytes(ctx context.Context) (size int64, err error) {
	err = t.QueryRow(ctx, `SELECT pg_total_relation_size('kine')`).Scan(&size)
	return size, err
}

// persist repeats a statement while the server is away, which turns a restart of PostgreSQL into a pause.
func persist(ctx context.Context, attempt func() error) error {
	permanent := func(err error) bool { return !postgres.Transient(err) }
	err := retry.Policy{First: 5 * time.Millisecond, Max: 500 * time.Millisecond}.Do(ctx, 0, permanent, attempt)
	if err != nil && ctx.Err() != nil {
		return ctx.Err()
	}
	return err
}
